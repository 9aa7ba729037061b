"""The commands that need no server."""

import json
import sys
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from layaway.cli.flags import LAYA, POLICY, SCORING, read_settings, with_settings
from layaway.cli.terminal import printable
from layaway.shared.errors import InvalidArgument
from layaway.shared.extras import needs_extra
from layaway.shared.runtime.logs import configure_logs
from layaway.shared.settings.server import ServerSettings
from layaway.shared.text import replace_surrogates


def pull(
    model: Annotated[
        str, typer.Argument(help="A hub GGUF (owner/repo:Q4_K_M), or a safetensors folder or id.")
    ],
    quant: Annotated[
        str | None,
        typer.Option(
            metavar="TYPE",
            help="What safetensors are converted to (q8_0), or which GGUF is taken (Q4_K_M).",
        ),
    ] = None,
) -> None:
    """Download and convert a model ahead of time, and print its GGUF's path.

    For a model that Layaway can't convert itself, this installs llama.cpp's converter and torch.
    """
    with needs_extra("worker"):
        from layaway.worker.models import fetch, fetch_projector
    configure_logs("pull", ServerSettings())
    file = fetch(model, quant, may_install=True)
    fetch_projector(None, file, quant, may_install=True)
    print(file.path)


@with_settings(LAYA, POLICY, SCORING)
def route(
    state: Annotated[
        str,
        typer.Option(
            metavar="TEXT", help="The request's text; - reads one JSON string a line from stdin."
        ),
    ],
    devices: Annotated[
        str, typer.Option(metavar="A,B", help="The devices to choose among.")
    ] = "cpu",
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object a line.")] = False,
    **flags: Any,
) -> None:
    """Show what kind of request a text is, and which device it would get, with no server."""
    names = [name.strip() for name in devices.split(",") if name.strip()]
    if not names:
        raise InvalidArgument("--devices names none; write them as cuda0,cpu")
    settings = read_settings(flags)
    configure_logs("route", settings)
    with needs_extra("scorer"):
        from layaway.scorer.offline_router import OfflineRouter
    router = OfflineRouter(settings)
    for text in _read_texts() if state == "-" else [state]:
        decision = router.route(replace_surrogates(text), names)
        answer = {
            "device": decision.device,
            "class": decision.request_class,
            "confidence": decision.confidence,
            "source": decision.source,
        }
        line = "{device}: {class}, confidence {confidence:.2f}, by {source}".format_map(answer)
        print(json.dumps(answer) if as_json else printable(line), flush=True)


def _read_texts() -> Iterator[str]:
    for number, line in enumerate(sys.stdin.buffer, start=1):
        if not line.strip():
            continue
        try:
            text = json.loads(line)
        except (ValueError, RecursionError):
            text = None
        if not isinstance(text, str):
            raise InvalidArgument(f'line {number} of the input isn\'t a JSON string such as "Hi"')
        yield text
