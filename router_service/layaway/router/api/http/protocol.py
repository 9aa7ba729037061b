"""What a protocol gives to the HTTP layer, and what its handlers take and return."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any, TypeVar
from urllib.parse import quote

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import ASGIApp

from layaway.router.api.http.errors import ErrorEncoder
from layaway.router.requests.gateway import Gateway
from layaway.shared.runtime.auth import Caller
from layaway.shared.runtime.offload import offload_if_large

Json = dict[str, Any]
T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Call:
    gateway: Gateway
    caller: Caller
    headers: Mapping[str, str]
    path: Mapping[str, str]
    query: Mapping[str, str]
    body: bytes
    resources: AsyncExitStack
    """Closed once the response has been sent, or given up."""

    async def convert(self, work: Callable[[], T]) -> T:
        """Runs work that grows with the body: off the event loop, if the body is large."""
        return await offload_if_large(len(self.body), work)


Handler = Callable[[Call], Awaitable[ASGIApp]]


@dataclass(frozen=True, slots=True)
class HttpProtocol:
    routes: Sequence[tuple[str, str, Handler]]
    """The method, path and handler of each."""
    encode_error: ErrorEncoder
    prefixes: Sequence[str] = ()
    """Errors take its shape under these paths, as they do under those of its routes."""
    public_paths: Sequence[str] = ()
    """These need no key, and answer even when the server is full."""


def protocol_at(path: str, protocols: Sequence[HttpProtocol]) -> HttpProtocol:
    """The one that claims the longest prefix of the path; in a tie, the first."""

    def claimed(protocol: HttpProtocol) -> int:
        prefixes = [*protocol.prefixes, *(each.partition("{")[0] for _, each, _ in protocol.routes)]
        return max((len(prefix) for prefix in prefixes if path.startswith(prefix)), default=0)

    return max(protocols, key=claimed)


def json_response(content: Any, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(content, inf_nan_mode="null"), 200, headers, "application/json")


def worker_header(*workers: str) -> dict[str, str]:
    names = (quote(name, safe="@+:/[]") for name in dict.fromkeys(workers))
    return {"x-layaway-worker": ", ".join(names)}
