"""A router's status and models as tables. Cells are `Text`, so that no name is read as markup."""

from collections.abc import Iterable
from datetime import datetime
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from layaway.cli.terminal import printable
from layaway.shared.errors import LayawayError
from layaway.shared.sizes import human_size

JsonObject = dict[str, Any]

_DECISIONS = 6
_UNLIMITED_WIDTH = 1000
_COLOURS = {
    **dict.fromkeys(("ready", "active", "ok"), "green"),
    **dict.fromkeys(("starting", "draining", "warm", "loading", "moved"), "yellow"),
    **dict.fromkeys(("standby", "cold"), "dim"),
    "down": "red",
}


def print_status(status: JsonObject) -> None:
    _console().print(_status(status))


def watch_status(updates: Iterable[JsonObject | LayawayError]) -> None:
    console = _console()
    with Live(console=console, auto_refresh=False) as live:
        for update in updates:
            view = _cell(update, "red") if isinstance(update, LayawayError) else _status(update)
            if console.is_terminal:
                live.update(view, refresh=True)
            else:
                console.print(view, "")


def print_models(models: list[JsonObject]) -> None:
    table = _table("MODEL", "STATE", "CONTEXT", "WORKERS", "CHAT FORMAT")
    for model in models:
        table.add_row(
            _cell(model["name"]),
            _state(model["state"]),
            _cell(model["context"] or "-"),
            _cell(", ".join(model["workers"])),
            _cell(model["chat_format"] or "-"),
        )
    aliased = (model for model in models if model["aliases"])
    notes = (f"{it['name']} also answers to {', '.join(it['aliases'])}" for it in aliased)
    _console().print(Group(table, *(_cell(note, "dim") for note in notes)))


def print_cache(models: list[JsonObject], other: dict[str, int]) -> None:
    table = _table("MODEL", "TYPE", "SIZE", "LAST USED")
    for model in models:
        used = f"{datetime.fromisoformat(model['last_used']):%Y-%m-%d %H:%M}"
        table.add_row(
            *map(_cell, (model["source"], model["quantization"], human_size(model["bytes"]), used))
        )
    for what, size in other.items():
        if size:
            table.add_row(_cell(what, "dim"), Text(), _cell(human_size(size), "dim"))
    _console().print(table)


def _status(status: JsonObject) -> RenderableType:
    summary = "policy {policy}, {in_flight} in flight, {waiting} waiting; scorer: {scorer}"
    parts = [_cell(summary.format_map(status)), Text(), _workers(status["workers"])]
    for worker in status["workers"]:
        for each in (worker, *worker["models"]):
            if each["last_error"]:
                parts.append(_cell(f"{each['name']}: {each['last_error']}", "red"))
    if any(model["fit"] for worker in status["workers"] for model in worker["models"]):
        parts += [Text(), _fits(status["workers"])]
    if keys := [key for key in status["keys"] if key["name"]]:
        parts += [Text(), _keys(keys)]
    for machine in status["machines"]:
        if not machine["address"]:
            parts.append(_cell(f"the machine {machine['name']} isn't connected", "yellow"))
    if status["decisions"]:
        parts += [Text(), _decisions(status["decisions"][:_DECISIONS])]
    return Group(*parts)


def _workers(workers: list[JsonObject]) -> RenderableType:
    table = _table("WORKER", "HEALTH", "BUSY", "MEMORY", "MODEL", "STATE", "TOK/S")
    for worker in workers:
        used = worker["memory_used_bytes"]
        own = [
            _cell(worker["name"], "bold"),
            # A worker that starts when it is needed isn't at fault, as "stopped" would suggest.
            _state("standby" if worker["health"] == "stopped" else worker["health"]),
            _cell(worker["in_flight"]),
            _cell(human_size(used) if used else "-"),
        ]
        if not worker["models"]:
            table.add_row(*own)
        for model in worker["models"]:
            state = "loading" if model["loading"] else model["state"]
            table.add_row(*own, _cell(model["name"]), _state(state), _cell(_speed(model["speed"])))
            own = [Text()] * len(own)
    return table


def _fits(workers: list[JsonObject]) -> RenderableType:
    """What each ACTIVE model holds on each of its worker's cards, and in host memory."""
    table = _table("WORKER", "MODEL", "ON", "LAYERS", "WEIGHTS", "CACHE", "COMPUTE", "SIZES")
    for worker in workers:
        for model in worker["models"]:
            fit, names = model["fit"], [worker["name"], model["name"]]
            for row, use in enumerate(fit["memory"] if fit else ()):
                sizes = (use[f"{part}_bytes"] for part in ("weight", "cache", "compute"))
                cells = [
                    *(["", ""] if row else names),
                    use["device"],
                    _cpu_layers(fit)
                    if use["device"] == "cpu"
                    else ""
                    if row
                    else fit["gpu_layers"],
                    *(human_size(size) if size else "-" for size in sizes),
                    "measured" if fit["measured"] else "estimated",
                ]
                table.add_row(*map(_cell, cells))
    return table


def _cpu_layers(fit: JsonObject) -> str:
    whole, experts = fit["layers"] - fit["gpu_layers"], fit["cpu_expert_layers"]
    return f"{whole}, and the experts of {experts}" if experts else str(whole)


def _keys(keys: list[JsonObject]) -> RenderableType:
    counts = ["running", "waiting", "requests", "refused", "pauses"]
    counts += ["prompt_tokens", "reused_tokens", "completion_tokens"]
    table = _table("KEY", "WEIGHT", *(name.removesuffix("_tokens").upper() for name in counts))
    for key in keys:
        weight = f"{key['weight']:g}" + (", background" if key["background"] else "")
        table.add_row(_cell(key["name"], "bold"), _cell(weight), *(_cell(key[it]) for it in counts))
    return table


def _decisions(decisions: list[JsonObject]) -> RenderableType:
    table = _table("TIME", "WORKER", "OUTCOME", "TOKENS", "TOOK", "WHY")
    for decision in decisions:
        # An older router reports only the last worker's time, and only a whole reply's tokens.
        seconds = decision["total_seconds"] or decision["elapsed_seconds"]
        tokens = decision["generated_tokens"] or decision["completion_tokens"]
        table.add_row(
            _cell(f"{datetime.fromtimestamp(decision['unix_seconds']):%H:%M:%S}"),
            _cell(decision["route"]["worker"]),
            _state(decision["outcome"] or "running"),
            _cell(tokens or "-"),
            _cell(f"{seconds:.1f} s" if decision["outcome"] else "-"),
            _cell(decision["route"]["reason"]),
        )
    return table


def _speed(speed: JsonObject | None) -> str:
    """Tokens a second for a single request."""
    seconds = speed and speed["step_seconds"] + speed["sequence_seconds"]
    return f"{1 / seconds:.0f}" if seconds else "-"


def _console() -> Console:
    """Rows are wrapped only on a terminal."""
    console = Console()
    return console if console.is_terminal else Console(width=_UNLIMITED_WIDTH)


def _table(*headers: str) -> Table:
    columns = (Column(header, overflow="fold") for header in headers)
    return Table(*columns, box=None, pad_edge=False, header_style="dim")


def _state(word: str) -> Text:
    return _cell(word, _COLOURS.get(word, ""))


def _cell(value: object, style: str = "") -> Text:
    return Text(printable(str(value)), style)
