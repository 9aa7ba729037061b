"""The flags that stand for settings. Their values stay text until the settings check them."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from layaway.shared.settings import Settings
from layaway.shared.settings.loading import load_settings

_FIELDS = {field.alias or name: field for name, field in Settings.model_fields.items()}


Flag = tuple[str, str | None, str]
"""A setting's key, the name of its value (None for a switch), and its help."""


def panel(title: str, *flags: Flag) -> dict[str, Any]:
    """Typer's annotations, by key, for flags that the help shows under one title."""
    return {key: _annotation(key, metavar, help, title) for key, metavar, help in flags}


def _annotation(key: str, metavar: str | None, help: str, title: str) -> Any:
    default = _FIELDS[key].default
    kind: Any = str if metavar else bool
    if isinstance(default, list):
        kind = list[str]
    if hasattr(default, "human_readable"):
        default = default.human_readable()
    option = typer.Option(
        "--" + key.replace("_", "-"),
        metavar=metavar,
        help=f"{help} Default: {default}." if default else help,
        rich_help_panel=title,
    )
    return Annotated[kind | None, option]


MODELS = panel(
    "Models and devices",
    ("device", "SPEC", "cuda0, vulkan1, cuda0+cuda1, cpu or cpu@0-3. See layaway devices."),
    ("upstream", "URL", "Another server to use, such as Ollama or vLLM. Repeatable on serve."),
    ("ctx", "N", "The longest conversation, in tokens. As long as fits unless set."),
    ("slots", "N", "The replies that a worker writes at once; 4 unless set."),
    ("threads", "N", "Compute threads; one for each physical core unless set."),
    ("preload", None, "Activate the models before turning ready."),
    ("memory_budget", "SIZE", "What models may take of a device, such as 6GiB."),
    ("idle_shrink", "SECONDS", "Shrink a grown KV pool after this long idle; 0 is never."),
    ("idle_deactivate", "SECONDS", "Free the device after this long idle; 0 is never."),
    ("idle_unload", "SECONDS", "Unload a model after this long idle; 0 is never."),
)
STATE = panel(
    "Cached conversations",
    ("state_dir", "DIR", "Where they are kept on disk; your cache folder unless set."),
    ("state_memory", "SIZE", "What they may take of host memory; a quarter unless set."),
    ("state_disk", "SIZE", "What they may take of the disk; a quarter unless set."),
)
NAME = panel("Server", ("name", "NAME", "The worker's name; host and device unless set."))
JOINED = panel(
    "Security",
    ("join_port", "PORT", "Where machines present their tokens; 50052 if that is free."),
    ("fleet_port", "PORT", "Where joined machines connect; 50053 if that is free."),
)
MACHINE = panel(
    "Server",
    ("name", "NAME", "This machine's name in the fleet; its host name unless set."),
    ("fleet_port", "PORT", "Use this port, and one after it for each device; any unless set."),
    ("log_level", "LEVEL", "debug, info, warning or error."),
    ("log_format", "FORMAT", "text or json."),
)
_POLICY = ("policy", "NAME", "fastest, laya, least-loaded or round-robin.")
POLICY = panel("Routing", _POLICY)
ROUTING = panel(
    "Routing",
    ("worker", "HOST:PORT", "Another machine's worker, or dns:NAME:PORT. Repeatable."),
    _POLICY,
    ("scorer", "HOST:PORT", "A running scorer, or dns:NAME:PORT for several."),
    ("max_queue", "N", "Waiting requests, beyond which new ones are refused."),
    ("stall_timeout", "SECONDS", "Give up on a worker that makes no progress this long."),
)
LAYA = panel(
    "Routing",
    ("laya", "SOURCE|off", "Laya's folder or hub id; off leaves the built-in classifier."),
)
SCORING = panel(
    "Routing",
    ("laya_threads", "N", "Laya's compute threads."),
    ("classifier", "FILE", "A classifier from layaway scorer train."),
    ("classifier_confidence", "P", "Below this probability it defers to Laya."),
)
SERVER = panel(
    "Server",
    ("host", "HOST", "The address to listen on; 0.0.0.0 opens it to other machines."),
    ("grpc_port", "PORT", "The gRPC port."),
    ("http_port", "PORT", "The HTTP port."),
    ("max_streams", "N", "Open calls, beyond which new ones are refused."),
    ("drain_delay", "SECONDS", "How long to take new calls after SIGTERM."),
    ("drain_timeout", "SECONDS", "How long replies may take to finish after that."),
    ("reload_interval", "SECONDS", "Reload when a configuration file changes; look this often."),
    ("log_level", "LEVEL", "debug, info, warning or error."),
    ("log_format", "FORMAT", "text or json."),
)
SECURITY = panel(
    "Security",
    ("api_key", "KEY", "A key that callers must show. Repeatable."),
    ("operator_key", "KEY", "A key that may also manage models, workers and machines."),
    ("service_key", "KEY", "The key that a router shows to workers and the scorer."),
    ("keys_dir", "DIR", "A folder with the files api-keys, operator-key and service-key."),
    ("tls_cert", "FILE", "This server's certificate, as PEM."),
    ("tls_key", "FILE", "Its private key."),
    ("tls_ca", "FILE", "The authority for mutual TLS between the services."),
    ("tls_server_name", "NAME", "The name to expect in workers' certificates."),
)
WEB = panel(
    "Security",
    ("allow_origin", "ORIGIN", "A web origin whose pages may call the server. Repeatable."),
)

Models = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[NAME=]MODEL",
        help="A GGUF file, a hub GGUF (owner/repo:Q4_K_M), or a safetensors folder or hub id.",
        show_default=False,
    ),
]
_Config = Annotated[
    Path | None,
    typer.Option(
        "--config",
        metavar="FILE",
        help="A TOML file of settings. Flags come first, then LAYAWAY_* variables, then the file.",
    ),
]


def with_settings(*panels: dict[str, Any]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Gives a command these flags in place of its `**flags`, which it hands to `read_settings`."""
    options = {key: annotation for each in panels for key, annotation in each.items()}
    return lambda command: add_options(command, {"config": _Config, **options})


def add_options(command: Callable[..., None], options: dict[str, Any]) -> Callable[..., None]:
    """Typer reads a command's signature, so shared options replace its `**keywords` there."""
    signature = inspect.signature(command)
    own = [each for each in signature.parameters.values() if each.kind != each.VAR_KEYWORD]
    added = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in options.items()
    ]
    command.__signature__ = signature.replace(parameters=own + added)  # type: ignore[attr-defined]
    return command


def read_settings(flags: dict[str, Any], models: list[str] | None = None) -> Settings:
    given = {key: value for key, value in flags.items() if key != "config"}
    return load_settings(given, models or (), flags["config"])
