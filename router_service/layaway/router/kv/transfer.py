"""Copies a conversation's KV state from one worker to another: directly, or through the router."""

import logging
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing
from time import monotonic

from layaway.router import metrics
from layaway.router.fleet.link import Link
from layaway.router.scheduling.cost_model import PlannedTransfer
from layaway.shared.errors import DeadlineExceeded, PeerUnreachable, Unavailable, Unimplemented
from layaway.shared.runtime.auth import Caller
from layaway.shared.runtime.channels import write_all
from layaway.v1 import generation_pb2 as pb
from layaway.v1 import worker_pb2

log = logging.getLogger(__name__)

# A transfer that is both shorter and smaller shows mostly the latency of its calls.
_SECONDS_TO_MEASURE = 0.25
_BYTES_TO_MEASURE = 64 << 20


class TransferMeter:
    """Measures one transfer, and ends it once computing the prompt has become the faster way."""

    def __init__(self, plan: PlannedTransfer) -> None:
        self._plan = plan
        self.start()

    def start(self) -> None:
        self.bytes_per_second: float | None = None
        self._began = monotonic()
        self._bytes = 0

    def count(self, size: int) -> None:
        if not self._bytes:
            # The wait for the first chunk is mostly the source's own work, so it doesn't count.
            self._began, self._bytes = monotonic(), size
            return
        self._bytes += size
        self.measure()
        left = self._plan.bytes - self._bytes
        if (rate := self.bytes_per_second) and left / rate > self._plan.prefill_seconds:
            raise DeadlineExceeded(f"at {rate / 1e6:.2g} MB/s, computing the prompt is faster")

    def measure(self) -> None:
        seconds = monotonic() - self._began
        if seconds >= _SECONDS_TO_MEASURE or self._bytes >= _BYTES_TO_MEASURE:
            self.bytes_per_second = max(1, self._bytes) / seconds


async def transfer(
    model: str,
    conversation: int,
    source: Link,
    target: Link,
    cause: str,
    meter: TransferMeter | None = None,
    call_id: str = "",
) -> None:
    """Returns once the target holds the conversation. The source keeps its own copy.

    With a request's `call_id`, the target's status shows the restore as that request's work.
    """
    caller = Caller(call_id=call_id)
    wanted = pb.SaveStateRequest(model=model, conversation=conversation)
    if direct := target.can_pull_from(source):
        try:
            await _pull(wanted, source, target, caller, _counter("direct", meter))
        except (PeerUnreachable, Unimplemented) as error:
            log.info("relaying state from %s to %s: %s", source.address, target.address, error)
            target.failed_to_pull_from(source)
            direct = False
    if not direct:
        await _relay(wanted, source, target, caller, _counter("relayed", meter))
    metrics.MIGRATIONS.labels(cause).inc()


async def upload(
    link: Link, parts: AsyncIterator[pb.RestoreStateRequest], caller: Caller
) -> pb.RestoreStateResponse:
    with link.call(link.bulk.RestoreState, None, caller) as call:
        await write_all(call, parts)
        return await call


async def _pull(
    wanted: pb.SaveStateRequest,
    source: Link,
    target: Link,
    caller: Caller,
    count: Callable[[int], None],
) -> None:
    """The ticket lasts no longer than the offer's call, so every way out of here revokes it."""
    with source.call(source.worker.OfferState, wanted) as offers:
        offer = await offers.read()
        if not isinstance(offer, worker_pb2.StateOffer):
            raise Unavailable(f"the worker at {source.address} offered no state")
        request = worker_pb2.PullStateRequest(
            model=wanted.model,
            address=source.address,
            tls_server_name=source.tls_server_name,
            ticket=offer.ticket,
        )
        with target.call(target.worker.PullState, request, caller) as progress:
            async for event in progress:
                if event.received_bytes:
                    count(event.received_bytes)


async def _relay(
    wanted: pb.SaveStateRequest,
    source: Link,
    target: Link,
    caller: Caller,
    count: Callable[[int], None],
) -> None:
    async def parts() -> AsyncGenerator[pb.RestoreStateRequest, None]:
        with source.call(source.bulk.SaveState, wanted) as chunks:
            async for chunk in chunks:
                yield pb.RestoreStateRequest(
                    model=wanted.model, data=chunk.data, keep_identity=True, activate=True
                )
                count(len(chunk.data))

    async with aclosing(parts()) as stream:
        await upload(target, stream, caller)


def _counter(path: str, meter: TransferMeter | None) -> Callable[[int], None]:
    """Each path is measured afresh."""
    if meter:
        meter.start()

    def count(size: int) -> None:
        metrics.TRANSFER_BYTES.labels(path).inc(size)
        if meter:
            meter.count(size)

    return count
