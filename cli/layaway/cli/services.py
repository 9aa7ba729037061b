"""The commands that run a server."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from typing import Annotated, Any

import typer

from layaway.cli import prefetch
from layaway.cli.flags import (
    JOINED,
    LAYA,
    MACHINE,
    MODELS,
    NAME,
    ROUTING,
    SCORING,
    SECURITY,
    SERVER,
    STATE,
    WEB,
    Models,
    read_settings,
    with_settings,
)
from layaway.cli.terminal import note
from layaway.router.fleet.devices import LocalDevice
from layaway.router.fleet.spawning import SpareProcess
from layaway.router.joining.tokens import JoinToken
from layaway.shared.errors import ConfigurationError
from layaway.shared.extras import needs_extra
from layaway.shared.runtime.importing import without_collections
from layaway.shared.runtime.logs import configure_logs
from layaway.shared.settings import Settings
from layaway.shared.settings.source import SettingsSource

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

# Other processes list devices and convert models, so that the router never loads llama.cpp.
_PYTHON = (sys.executable, "-P", "-m")


@with_settings(MODELS, ROUTING, LAYA, SCORING, STATE, SERVER, SECURITY, WEB, JOINED)
def serve(context: typer.Context, models: Models = None, **flags: Any) -> None:
    """Serve models on all of this machine's devices, behind one address.

    Each device's worker, and the scorer, start when first needed.
    """
    settings, default = read_settings(flags, models), None
    if not (settings.models or settings.workers or settings.upstreams):
        note(f"No model was named, so serving {DEFAULT_MODEL}. See layaway serve --help.")
        settings = read_settings(flags, [DEFAULT_MODEL])
        default = [DEFAULT_MODEL]

    def read_again() -> Settings:
        again = read_settings(flags, models)
        return again if again.models else read_settings(flags, default)

    source = _reloadable(read_again)
    if settings.devices and not settings.models:
        raise ConfigurationError("--device needs a MODEL to run; --worker alone brings none here")
    configure_logs("router", settings)
    spare = context.ensure_object(SpareProcess)
    if not settings.models:
        spare.discard()
    # Another process lists the devices, so the router is imported meanwhile.
    with needs_extra("all"), without_collections(), ThreadPoolExecutor(1) as thread:
        importing = thread.submit(import_module, "layaway.router.server")
        local = find_devices(settings.devices) if settings.models else []
        importing.result()
    from layaway.router import server

    has_a_model = _fetch_models(settings) or bool(settings.workers or settings.upstreams)
    server.serve(settings, local, has_a_model=has_a_model, source=source, spare=spare)


@with_settings(MODELS, STATE, NAME, SERVER, SECURITY)
def worker(models: Models = None, **flags: Any) -> None:
    """Run models on one device, or stand for one upstream, for a router to use."""
    settings = read_settings(flags, models)
    if models and settings.upstreams:
        raise ConfigurationError("a worker has a MODEL or an --upstream; `layaway serve` has both")
    if not (settings.models or settings.upstreams):
        raise ConfigurationError(f"name a model to run, as in: layaway worker {DEFAULT_MODEL}")
    configure_logs("worker", settings)
    with needs_extra("worker"), without_collections():
        from layaway.worker import server
    server.serve(settings, source=_reloadable(lambda: read_settings(flags, models)))


@with_settings(
    {key: flag for key, flag in MODELS.items() if key not in ("preload", "upstream")},
    STATE,
    MACHINE,
)
def join(
    token: Annotated[
        str | None,
        typer.Argument(help="From layaway invite. Later starts need none.", show_default=False),
    ] = None,
    **flags: Any,
) -> None:
    """Lend this machine's devices to a server. The models come from there."""
    settings = read_settings(flags)
    configure_logs("join", settings)
    # gRPC would log each failed attempt to reach the server.
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    with needs_extra("all"):
        from layaway.router.joining.machine import agent
    decoded = None if token is None else JoinToken.decode(token)
    agent.join(decoded, settings, find_devices(settings.devices))


@with_settings(ROUTING, SERVER, SECURITY, WEB)
def router(**flags: Any) -> None:
    """Route requests among workers that are already running."""
    settings = read_settings(flags)
    configure_logs("router", settings)
    with needs_extra("router"), without_collections():
        from layaway.router import server
    server.serve(settings, source=_reloadable(lambda: read_settings(flags)))


@with_settings(LAYA, SCORING, SERVER, SECURITY)
def scorer(context: typer.Context, **flags: Any) -> None:
    """Tell routers what kind of request each is. With no subcommand, runs the service."""
    if context.invoked_subcommand:
        return
    settings = read_settings(flags)
    configure_logs("scorer", settings)
    with needs_extra("scorer"), without_collections():
        from layaway.scorer import server
    server.serve(settings, source=_reloadable(lambda: read_settings(flags)))


def find_devices(specs: list[str]) -> list[LocalDevice]:
    command = [*_PYTHON, "layaway.worker.devices", *specs]
    answer = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if answer.returncode == 0:
        return [LocalDevice(**each) for each in json.loads(answer.stdout.splitlines()[-1])]
    cause = answer.stderr.strip().rpartition("\n")[2]
    if cause.startswith("ModuleNotFoundError"):
        with needs_extra("all"):
            raise ModuleNotFoundError(name=cause.rpartition(" ")[2].strip("'"))
    raise ConfigurationError(cause or f"listing the devices failed with code {answer.returncode}")


def _reloadable(read: Callable[[], Settings]) -> SettingsSource:
    # Until the server listens, there is nothing to reload, and the signal would end the process.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    return SettingsSource(read)


def _fetch_models(settings: Settings) -> bool:
    """Downloads and converts at start-up, with progress bars, so no request waits for it.

    Returns False if no model could be had.
    """
    if all(os.path.isfile(source) for source in prefetch.sources(settings)):  # noqa: PTH113
        return True
    command = [*_PYTHON, prefetch.__name__]
    with subprocess.Popen(command, stdin=subprocess.PIPE, text=True) as child:
        print(settings.model_dump_json(), file=child.stdin, flush=True)
        return child.wait() == 0
