"""The commands that show and manage a router's workers."""

import json
import sys
import time
from collections.abc import Iterator
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from layaway.cli import administration
from layaway.cli.remote import connect, with_connection
from layaway.cli.terminal import complain, printable
from layaway.shared.errors import DeadlineExceeded, InvalidArgument, LayawayError, Unavailable
from layaway.shared.proto_json import to_plain

if TYPE_CHECKING:
    from layaway.client import Client

_TIMEOUT_SECONDS = 10
_WATCH_SECONDS = 0.5
_ACTIONS_HELP = (
    "add [NAME=]MODEL, update or remove changes what is served. load maps a model into memory, "
    "activate puts it on the device, and unload and deactivate undo those."
)

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


class Action(StrEnum):
    LIST = "list"
    ADD = "add"
    UPDATE = "update"
    REMOVE = "remove"
    LOAD = "load"
    ACTIVATE = "activate"
    DEACTIVATE = "deactivate"
    UNLOAD = "unload"


_CHANGES = {
    Action.ADD: administration.add_model,
    Action.UPDATE: administration.update_model,
    Action.REMOVE: administration.remove_model,
}


@with_connection
def status(
    as_json: AsJson = False,
    watch: Annotated[
        bool, typer.Option("--watch", help="Keep it up to date; with --json, a line each time.")
    ] = False,
    **connection: Any,
) -> None:
    """Show the workers, their models, usage by key and the latest routing decisions."""
    from layaway.cli import tables

    with connect(connection, _TIMEOUT_SECONDS) as client:
        first = to_plain(client.status())
        if as_json and watch:
            for update in _updates(client, first):
                if isinstance(update, LayawayError):
                    complain(str(update), "warning")
                else:
                    print(json.dumps(update), flush=True)
        elif as_json:
            print(json.dumps(first, indent=2 if sys.stdout.isatty() else None))
        elif watch:
            tables.watch_status(_updates(client, first))
        else:
            tables.print_status(first)


@with_connection
def models(
    action: Annotated[
        Action, typer.Argument(metavar="ACTION", help=_ACTIONS_HELP, show_default=False)
    ] = Action.LIST,
    model: Annotated[
        str, typer.Argument(help="Its name; the first model unless given.", show_default=False)
    ] = "",
    worker: Annotated[
        str,
        typer.Option(
            metavar="NAME",
            help="Where. Without it, deactivate and unload apply to every worker.",
            show_default=False,
        ),
    ] = "",
    as_json: AsJson = False,
    **connection: Any,
) -> None:
    """List the models, or add, update, remove, load, activate, deactivate or unload one."""
    from layaway.cli import tables

    if action in _CHANGES and (worker or not model):
        raise InvalidArgument(f"models {action} takes a model, and no --worker")
    with connect(connection, _TIMEOUT_SECONDS if action is Action.LIST else None) as client:
        if action is Action.LIST:
            summaries = [to_plain(summary) for summary in client.models()]
            if as_json:
                print(json.dumps({"models": summaries}))
            else:
                tables.print_models(summaries)
            return
        if change := _CHANGES.get(action):
            change(client, model, as_json)
            return
        everywhere = not worker and action in (Action.DEACTIVATE, Action.UNLOAD)
        for name in _workers_of(client, model) if everywhere else [worker]:
            after = to_plain(getattr(client, action)(model, worker=name))
            line = f"{after['name']} is {after['state']}" + (f" on {name}" if name else "")
            print(json.dumps({"worker": name, **after}) if as_json else printable(line))


@with_connection
def drain(
    worker: Annotated[str, typer.Argument(help="Its name in layaway status.")],
    undo: Annotated[bool, typer.Option("--undo", help="Put it back in rotation.")] = False,
    **connection: Any,
) -> None:
    """Take a worker out of rotation, and move its conversations to the others."""
    with connect(connection) as client:
        moved = client.drain(worker, undo=undo)
    outcome = "is back in rotation" if undo else f"is drained; {moved} moved"
    print(printable(f"{worker} {outcome}"))


def _workers_of(client: "Client", model: str) -> list[str]:
    """The model's workers. An unknown model gets one empty name, so that the router refuses it."""
    workers = (
        list(each.workers) for each in client.models() if model in ("", each.name, *each.aliases)
    )
    return next(workers, [""])


def _updates(client: "Client", first: dict[str, Any]) -> Iterator[dict[str, Any] | LayawayError]:
    """Polls the status. Outages are yielded, so that watching survives a router's restart."""
    yield first
    while True:
        time.sleep(_WATCH_SECONDS)
        try:
            yield to_plain(client.status())
        except (Unavailable, DeadlineExceeded) as error:
            yield error
