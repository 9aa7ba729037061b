"""The commands, and errors as one line and an exit code."""

import io
import sys
from typing import Annotated

import typer

from layaway.cli import (
    administration,
    agents,
    cache,
    chat,
    fleet,
    llama_build,
    offline,
    scorer_tools,
    services,
)
from layaway.cli.terminal import complain
from layaway.router.fleet.spawning import SpareProcess
from layaway.shared.errors import (
    ConfigurationError,
    InvalidArgument,
    LayawayError,
    ModelUnavailable,
    PermissionDenied,
    Unauthenticated,
    Unavailable,
)

_EXIT_CODES: dict[type[Exception], int] = {
    ConfigurationError: 2,
    InvalidArgument: 2,
    ModelUnavailable: 1,  # As for any other model that can't be loaded.
    Unavailable: 3,
    Unauthenticated: 4,
    PermissionDenied: 4,
}

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="Start with: layaway serve. Then, in another terminal: layaway chat",
)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"layaway {version('layaway')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print it and exit."
        ),
    ] = False,
) -> None:
    """One address in front of all your devices: LLM serving over gRPC and HTTP."""


_scorer = typer.Typer()
_scorer.callback(invoke_without_command=True)(services.scorer)
_scorer.command("train")(scorer_tools.train)
_scorer.command("eval")(scorer_tools.evaluate)

for _command in (services.serve, services.join, services.router, services.worker):
    app.command(rich_help_panel="Run a server")(_command)
app.add_typer(_scorer, name="scorer", rich_help_panel="Run a server")
for _command in (chat.chat, agents.connect, fleet.status, fleet.models, fleet.drain):
    app.command(rich_help_panel="Use a server")(_command)
for _command in (administration.reload, administration.invite, administration.revoke):
    app.command(rich_help_panel="Change a server")(_command)
for _command in (offline.pull, llama_build.build, llama_build.devices, offline.route):
    app.command(rich_help_panel="Without a server")(_command)
app.add_typer(cache.app, name="cache", rich_help_panel="Without a server")


def run(spare: SpareProcess) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A model may write characters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="replace")
    try:
        sys.exit(app(prog_name="layaway", standalone_mode=False, obj=spare))
    except LayawayError as error:
        advice = "; see --api-key or LAYAWAY_API_KEY" if isinstance(error, Unauthenticated) else ""
        complain(f"{error}{advice}")
        sys.exit(next((code for kind, code in _EXIT_CODES.items() if isinstance(error, kind)), 1))
    except typer.TyperException as error:
        if message := error.format_message():
            context = getattr(error, "ctx", None)
            command = context.command_path if context else "layaway"
            complain(f"{message.rstrip('.')}; see {command} --help")
        sys.exit(error.exit_code)
    except typer.Abort:
        sys.exit(130)
