"""One connection to one run of a worker, the scorer, or another process of the fleet."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

import grpc
from cachetools import TTLCache

from layaway.shared.errors import Unavailable
from layaway.shared.runtime.auth import Caller
from layaway.shared.runtime.channels import error_from_rpc, key_metadata, open_channel
from layaway.shared.runtime.listeners import is_loopback
from layaway.shared.settings.server import ServerSettings
from layaway.v1 import fleet_pb2_grpc, scorer_pb2_grpc, worker_pb2_grpc
from layaway.v1.generation_pb2 import TokenizeRequest

if TYPE_CHECKING:
    from layaway.v1.fleet_pb2_grpc import FleetServiceAsyncStub, WeightsServiceAsyncStub
    from layaway.v1.scorer_pb2_grpc import ScorerServiceAsyncStub
    from layaway.v1.worker_pb2_grpc import WorkerServiceAsyncStub

ROUTER = Caller()
"""The caller of what the router does on its own account."""

_MAX_PEERS = 256
_PULL_RETRY_SECONDS = 600

Call = TypeVar("Call", bound=grpc.aio.Call)
Request = TypeVar("Request")
Response = TypeVar("Response")


class Link:
    """Calls raise `LayawayError`. Once the link is cut, open and new ones raise Unavailable."""

    def __init__(self, address: str, key: str | None, tls: ServerSettings | None = None) -> None:
        self.address = address
        self.tls_server_name = (tls.tls_server_name or "") if tls else ""
        self.authority = tls.tls_ca if tls else None
        self.cut_reason = ""
        self.fatal_load = ""
        """The model whose load is blamed for the loss of this link."""
        self.draining = False
        """The other side has said that it is shutting down, so losing it is no death."""
        self._key = key_metadata(key)
        self._channel = open_channel(address, tls)
        self._bulk_channel = open_channel(address, tls)  # It connects when first used.
        self._calls: set[grpc.aio.Call] = set()
        self._failed_pulls: TTLCache[Link, None] = TTLCache(_MAX_PEERS, _PULL_RETRY_SECONDS)

    @cached_property
    def worker(self) -> "WorkerServiceAsyncStub":
        return worker_pb2_grpc.WorkerServiceStub(self._channel)

    @cached_property
    def bulk(self) -> "WorkerServiceAsyncStub":
        """For saved state, which on a slow link would hold up the statuses and tokens behind it."""
        return worker_pb2_grpc.WorkerServiceStub(self._bulk_channel)

    @cached_property
    def tokenize_unparsed(self) -> "grpc.aio.UnaryUnaryMultiCallable[TokenizeRequest, bytes]":
        """A stub would parse the answer on the event loop, and it may have millions of pieces."""
        path = "/layaway.v1.WorkerService/Tokenize"
        return self._channel.unary_unary(path, TokenizeRequest.SerializeToString)

    @cached_property
    def scorer(self) -> "ScorerServiceAsyncStub":
        return scorer_pb2_grpc.ScorerServiceStub(self._channel)

    @cached_property
    def fleet(self) -> "FleetServiceAsyncStub":
        return fleet_pb2_grpc.FleetServiceStub(self._channel)

    @cached_property
    def weights(self) -> "WeightsServiceAsyncStub":
        return fleet_pb2_grpc.WeightsServiceStub(self._bulk_channel)

    @property
    def open_calls(self) -> int:
        return len(self._calls)

    @property
    def on_loopback(self) -> bool:
        return is_loopback(self.address.rpartition(":")[0].strip("[]"))

    def can_pull_from(self, source: "Link") -> bool:
        """Whether to name that worker to this one. Another machine has a loopback of its own."""
        means_the_same = self.on_loopback or not source.on_loopback
        trusted = self.authority == source.authority
        return means_the_same and trusted and source not in self._failed_pulls

    def failed_to_pull_from(self, source: "Link") -> None:
        self._failed_pulls[source] = None

    def dial(self) -> bool:
        """Starts to connect unless it has. True if a call would go out at once."""
        return self._channel.get_state(try_to_connect=True) is grpc.ChannelConnectivity.READY

    async def ask(
        self,
        method: "grpc.aio.UnaryUnaryMultiCallable[Request, Response]",
        request: Request,
        caller: Caller = ROUTER,
        timeout: float | None = None,
    ) -> Response:
        with self.call(method, request, caller, timeout) as call:
            return await call

    @contextmanager
    def call(
        self,
        method: Callable[..., Call],
        request: Any,
        caller: Caller = ROUTER,
        timeout: float | None = None,
    ) -> Iterator[Call]:
        """Leaving the block cancels the call. `request` is None for one that is written to."""
        if self.cut_reason:
            raise Unavailable(self.cut_reason)
        call = method(request, metadata=caller.metadata() + self._key, timeout=timeout)
        self._calls.add(call)
        try:
            yield call
        except grpc.RpcError as error:
            raise error_from_rpc(error) from None
        except asyncio.CancelledError:
            # gRPC reports a cancelled call as if the task that awaits it had been cancelled.
            task = asyncio.current_task()
            if task is None or task.cancelling() or not call.cancelled():
                raise
            raise Unavailable(self.cut_reason or "the call was cancelled") from None
        finally:
            self._calls.discard(call)
            call.cancel()

    def cut(self, reason: str) -> None:
        self.cut_reason = self.cut_reason or reason
        for call in list(self._calls):
            call.cancel()

    async def close(self) -> None:
        self.cut("the connection was closed")
        await self._channel.close()
        await self._bulk_channel.close()
