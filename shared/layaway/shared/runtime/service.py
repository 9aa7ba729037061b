"""What a service gives to `server.run`, and what the services' metrics share."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager

import grpc
from prometheus_client import Counter, generate_latest
from starlette.routing import BaseRoute
from starlette.types import ASGIApp

from layaway.shared.errors import LayawayError
from layaway.shared.runtime.auth import Gate
from layaway.shared.runtime.reloading import Reloader
from layaway.shared.settings import Settings

SECONDS_BUCKETS = (
    *(0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5),
    *(1, 2.5, 5, 10, 25, 60, 150, 600),
)
"""For every histogram of time, from a cached classification to a download."""


def outcome_of(error: BaseException) -> str:
    """The gRPC status that a call ends with, in lower case."""
    if isinstance(error, asyncio.CancelledError):
        return "cancelled"
    return error.code.name.lower() if isinstance(error, LayawayError) else "internal"


@contextmanager
def count_outcome(requests: Counter, label: str) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        requests.labels(label, outcome_of(error)).inc()
        raise
    requests.labels(label, "ok").inc()


class Service(ABC):
    """The server binds its ports, then calls `start`; on a signal, `drain` and then `close`."""

    grpc_name: str
    """The full name of its gRPC service."""
    gate: Gate
    rpc_gates: Mapping[str, Gate] = {}
    """The RPCs, by name, that another gate admits to."""
    internal: bool = True
    """Only routers call it, so with `tls_ca` it demands their certificate."""
    why_unready = ""
    """What `start` is waiting for, if that may take long. /health shows it."""
    reloadable: Collection[str] = ()
    """The fields of the settings that `reconfigure` can change."""
    reloads: Counter | None = None
    """Counts reloads by `outcome`."""
    reloader: Reloader | None = None
    """The server sets it, if it knows where its settings came from."""

    @abstractmethod
    def register(self, server: grpc.aio.Server) -> None: ...

    def routes(self) -> Sequence[BaseRoute]:
        """HTTP routes beside /health and /metrics."""
        return ()

    def wrap(self, app: ASGIApp) -> ASGIApp:
        """Middleware around all HTTP routes."""
        return app

    async def metrics(self) -> bytes:
        return generate_latest()

    def alive(self) -> bool:
        """False fails the liveness probe, so that the process gets restarted."""
        return True

    async def start(self) -> None:  # noqa: B027
        """The server is unready until this returns."""

    async def reconfigure(self, settings: Settings) -> Collection[str]:
        """Applies all of `reloadable`, or raises and applies none.

        Returns any further settings that the change affects only after a restart.
        """
        return ()

    async def drain(self) -> None:  # noqa: B027
        """The server is unready, but takes calls until this returns or `drain_timeout` passes."""

    async def close(self) -> None:  # noqa: B027
        """Called after the last call has ended."""
