"""What the commands print. Control characters from a model or a server are removed."""

import re
import sys

import typer

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    return _CONTROLS.sub("", text)


def note(text: str) -> None:
    """A remark, on standard error so that a pipe gets only the answer."""
    typer.secho(printable(text), err=True, dim=True)


def complain(text: str, level: str = "error") -> None:
    sys.stdout.flush()
    label = typer.style(f"{level}:", fg="red" if level == "error" else "yellow", bold=True)
    typer.echo(f"{label} {printable(' '.join(text.splitlines()))}", err=True)
