"""The commands that change a running server."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from layaway.cli.remote import connect, with_connection
from layaway.cli.terminal import complain, note, printable
from layaway.shared.limits import MAX_INVITATION_SECONDS
from layaway.shared.proto_json import to_plain
from layaway.shared.settings.models import split_model

if TYPE_CHECKING:
    from layaway.client import Client
    from layaway.client.replies import OnProgress
    from layaway.v1.router_pb2 import ModelProgress


@with_connection
def reload(**connection: Any) -> None:
    """Have the server read its configuration again, as SIGHUP does."""
    with connect(connection) as client:
        outcome = client.reload()
    print(printable(f"Applied: {', '.join(outcome.applied) or 'nothing'}"))
    if outcome.need_restart:
        print(printable(f"These need a restart: {', '.join(outcome.need_restart)}"))


@with_connection
def invite(
    seconds: Annotated[
        int, typer.Option(min=1, max=MAX_INVITATION_SECONDS, help="How long the token lasts.")
    ] = 600,
    **connection: Any,
) -> None:
    """Print a token with which one other machine can join this server."""
    with connect(connection) as client:
        invitation = client.invite(seconds)
    if invitation.loopback:
        complain(
            "the server listens on loopback, so this token works on its own machine only; "
            "start it with --host 0.0.0.0 and keys",
            "warning",
        )
    expiry = datetime.fromtimestamp(invitation.expires_unix_seconds)
    note(f"Run this on the other machine. It works once, until {expiry:%a %H:%M:%S}.")
    print(printable(f"layaway join {invitation.token}"))


@with_connection
def revoke(
    machine: Annotated[str, typer.Argument(help="Its name in layaway status, before the slash.")],
    **connection: Any,
) -> None:
    """Put a joined machine out of the fleet. Its replies go on elsewhere."""
    with connect(connection) as client:
        client.revoke(machine)
    print(printable(f"{machine} is revoked"))


def add_model(client: "Client", argument: str, as_json: bool) -> None:
    name, source = split_model(argument)
    # The server has another working directory.
    if os.path.exists(path := os.path.expanduser(source)):  # noqa: PTH110, PTH111
        source = str(Path(path).absolute())
    with _showing_progress(as_json) as on_progress:
        name = client.add_model(source, name=name, on_progress=on_progress)
    if not as_json:
        print(printable(f"{name} is being served"))


def update_model(client: "Client", model: str, as_json: bool) -> None:
    with _showing_progress(as_json) as on_progress:
        name = client.update_model(model, on_progress=on_progress)
    if not as_json:
        print(printable(f"{name} is up to date"))


def remove_model(client: "Client", model: str, as_json: bool) -> None:
    removed = client.remove_model(model)
    print(json.dumps(to_plain(removed)) if as_json else printable(f"{removed.model} is removed"))
    if removed.configured:
        complain("the server's configuration names it, so it returns at the next start", "warning")


@contextmanager
def _showing_progress(as_json: bool) -> Iterator["OnProgress"]:
    """A line of JSON for each message, or else a bar on standard error for each step."""
    from tqdm import tqdm

    bars: dict[str, tqdm] = {}

    def show(step: "ModelProgress") -> None:
        if as_json:
            print(json.dumps(to_plain(step)), flush=True)
        elif step.total_bytes:
            if step.step not in bars:
                close()
                bars[step.step] = tqdm(desc=printable(step.step), unit="B", unit_scale=True)
            bar = bars[step.step]
            bar.total = step.total_bytes
            bar.update(step.completed_bytes - bar.n)

    def close() -> None:
        while bars:
            bars.popitem()[1].close()

    try:
        yield show
    finally:
        close()
