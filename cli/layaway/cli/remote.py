"""The options of the commands that call a router."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from layaway.cli.flags import add_options

if TYPE_CHECKING:
    from layaway.client import Client


def _option(name: str, metavar: str | None, help: str) -> Any:
    # The client reads the variables itself.
    variable = "LAYAWAY_" + name.removeprefix("--").replace("-", "_").upper()
    return typer.Option(
        name, metavar=metavar, help=f"{help} Or {variable}.", rich_help_panel="Connection"
    )


_OPTIONS = {
    "address": Annotated[
        str | None,
        _option(
            "--address",
            "HOST:PORT",
            "The router, or several with commas; 127.0.0.1:50051 unless set.",
        ),
    ],
    "api_key": Annotated[str | None, _option("--api-key", "KEY", "Your key, or the operator's.")],
    "tls": Annotated[
        bool | None, _option("--tls", None, "Use TLS, with the system's authorities.")
    ],
    "tls_ca": Annotated[Path | None, _option("--tls-ca", "FILE", "Use TLS, with this authority.")],
    "tls_server_name": Annotated[
        str | None, _option("--tls-server-name", "NAME", "The name in the router's certificate.")
    ],
}


def with_connection(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command these options in place of its `**connection`, which it hands to `connect`."""
    return add_options(command, _OPTIONS)


def connect(connection: dict[str, Any], timeout: float | None = None) -> "Client":
    # gRPC would log a failed handshake beside our own line about it.
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    # Loading gRPC would slow every other command.
    from layaway.client import Client

    return Client(**connection, timeout=timeout)
