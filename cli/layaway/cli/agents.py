"""`layaway connect`: the settings with which a coding agent uses a server."""

import json
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from layaway.cli import remote
from layaway.cli.terminal import complain, note, printable
from layaway.shared.errors import InvalidArgument

if TYPE_CHECKING:
    from layaway.client import Client
    from layaway.client.connection import Connection

_KEY = "LAYAWAY_API_KEY"
_ROOMY_CONTEXT = 32768
_LONGEST_REPLY = 32000
_URL_HELP = "The server's HTTP address as the tool reaches it, such as https://llm.example.com."


class Agent(StrEnum):
    CODEX = "codex"
    CLAUDE = "claude"
    OPENCODE = "opencode"
    AIDER = "aider"


@dataclass(frozen=True)
class Target:
    url: str
    model: str
    context: int
    keyed: bool
    """The settings then name the variable that holds the key. They never hold the key itself."""

    @property
    def reply_tokens(self) -> int:
        """What an agent sets aside for a reply. Its own default may exceed the whole context."""
        return min(self.context // 4, _LONGEST_REPLY)


@remote.with_connection
def connect(
    tool: Annotated[Agent, typer.Argument(metavar="TOOL", help=f"One of {', '.join(Agent)}.")],
    model: Annotated[
        str, typer.Argument(help="Its name; the first model unless given.", show_default=False)
    ] = "",
    url: Annotated[str, typer.Option("--url", metavar="URL", help=_URL_HELP)] = "",
    **connection: Any,
) -> None:
    """Print the settings with which a coding agent uses this server."""
    if url and not url.startswith(("http://", "https://")):
        raise InvalidArgument(f"--url is {url!r}; it must start with http:// or https://")
    with remote.connect(connection) as client:
        from layaway.client.connection import Connection

        router = Connection(**connection, timeout=None)
        name, context = _read_model(client, model)
        url = url.rstrip("/").removesuffix("/v1") or _http_url(router, client.status().http_port)
    target = Target(url, name, context, keyed=bool(router.arguments["metadata"]))
    write, where = _SETTINGS[tool]
    note(where + (f" Keep your key in {_KEY}." if target.keyed else ""))
    print(printable(write(target)))
    if context < _ROOMY_CONTEXT:
        complain(
            f"{name} has a context of {context} tokens, and an agent's first prompt can take "
            f"10000; serve a model that was trained for {_ROOMY_CONTEXT} or more, and if you "
            "set --ctx, set it as high",
            "warning",
        )


def _read_model(client: "Client", wanted: str) -> tuple[str, int]:
    """A model's name and context."""
    from layaway.shared.matching import find_model  # Protobuf would slow every other command.

    models = client.models()
    model = models[0] if models and not wanted else find_model(wanted, models)
    return model.name, model.context or client.context(model.name)


def _http_url(router: "Connection", port: int) -> str:
    if not port:
        raise InvalidArgument("the server doesn't say which port has HTTP; give --url")
    scheme = "https" if router.credentials else "http"
    return f"{scheme}://{router.addresses[0].removeprefix('dns:').rpartition(':')[0]}:{port}"


def _codex(target: Target) -> str:
    return "\n".join(
        [
            f"model = {json.dumps(target.model, ensure_ascii=False)}",
            'model_provider = "layaway"',
            f"model_context_window = {target.context}",
            f"model_auto_compact_token_limit = {target.context - target.reply_tokens}",
            "",
            "[model_providers.layaway]",
            'name = "Layaway"',
            f"base_url = {json.dumps(f'{target.url}/v1', ensure_ascii=False)}",
            'wire_api = "responses"',
            *([f'env_key = "{_KEY}"'] if target.keyed else []),
        ]
    )


def _opencode(target: Target) -> str:
    key = {"apiKey": f"{{env:{_KEY}}}"} if target.keyed else {}
    limit = {"context": target.context, "output": target.reply_tokens}
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "name": "Layaway",
        "options": {"baseURL": f"{target.url}/v1", **key},
        "models": {target.model: {"limit": limit}},
    }
    settings = {"model": f"layaway/{target.model}", "provider": {"layaway": provider}}
    return json.dumps(settings, indent=2)


def _claude(target: Target) -> str:
    tiers = (f"ANTHROPIC_DEFAULT_{tier}_MODEL" for tier in ("OPUS", "SONNET", "HAIKU"))
    variables = {
        "ANTHROPIC_BASE_URL": target.url,
        **dict.fromkeys(("ANTHROPIC_MODEL", *tiers), target.model),
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(target.context),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(target.reply_tokens),
    }
    return _exports(variables, "ANTHROPIC_AUTH_TOKEN", target)


def _aider(target: Target) -> str:
    variables = {
        "AIDER_OPENAI_API_BASE": f"{target.url}/v1",
        "AIDER_MODEL": f"openai/{target.model}",
    }
    return _exports(variables, "AIDER_OPENAI_API_KEY", target)


def _exports(variables: dict[str, str], key_variable: str, target: Target) -> str:
    """These tools insist on a key, even for a server that has none."""
    values = {name: shlex.quote(value) for name, value in variables.items()}
    values[key_variable] = f'"${_KEY}"' if target.keyed else "unused"
    return "\n".join(f"export {name}={value}" for name, value in values.items())


_SETTINGS: dict[Agent, tuple[Callable[[Target], str], str]] = {
    Agent.CODEX: (_codex, "Put this in ~/.codex/config.toml, before the file's first [table]."),
    Agent.CLAUDE: (_claude, "Run this in your shell, and then claude."),
    Agent.OPENCODE: (_opencode, "Put this in ~/.config/opencode/opencode.json."),
    Agent.AIDER: (_aider, "Run this in your shell, and then aider."),
}
