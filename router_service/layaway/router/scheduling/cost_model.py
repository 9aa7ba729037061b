"""When a request would finish on each worker, and what it would cost the replies already there."""

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from layaway.router.scheduling.request import Load, Request
from layaway.router.scheduling.view import StepCosts, WorkerView

_UNKNOWN_COSTS = StepCosts(step=0.02, sequence=0.005, prefill_token=0.002, load=5)
# A KV transfer costs two calls and a copy. Until a link is measured, it is taken for a gigabit one.
_TRANSFER_SECONDS = 0.02
_UNMEASURED_BANDWIDTH = 100e6


class CacheHit(NamedTuple):
    """How much of a request's prompt one worker has cached."""

    worker: WorkerView
    tokens: int = 0
    continues: bool = False
    """The request is the next turn of a conversation there, and doesn't only share its start."""
    conversation_id: int | None = None
    """Known once the worker has reported that conversation. A KV transfer needs it."""
    conversation_tokens: int = 0
    conversation_bytes: int = 0
    """With its checkpoints. 0 from a worker that doesn't report it."""


class PlannedTransfer(NamedTuple):
    """A conversation on another worker that is to be copied here before the request runs."""

    source: WorkerView
    conversation_id: int
    bytes: int
    prefill_seconds: float
    """What computing the same tokens would take."""


@dataclass(slots=True)
class Estimate:
    """A request on one worker. Times are in seconds."""

    worker: WorkerView
    in_flight: int
    measured: bool
    cached_tokens: int
    continues: bool
    """This worker holds the conversation that the request continues."""
    transfer: PlannedTransfer | None
    start: float
    wait: float
    prefill: float
    decode: float
    delay: float

    @property
    def finish(self) -> float:
        return self.start + self.wait + self.prefill + self.decode

    @property
    def cost(self) -> float:
        """What the request adds to the total of everyone's latency."""
        return self.finish + self.delay


@dataclass(frozen=True, slots=True)
class Placement:
    """Where a request goes, why, and what else was considered."""

    chosen: Estimate
    policy: str
    reason: str
    options: Sequence[Estimate]
    excluded: Mapping[WorkerView, str]

    @property
    def worker(self) -> WorkerView:
        return self.chosen.worker


def estimates(
    request: Request,
    workers: Sequence[WorkerView],
    hits: Mapping[WorkerView, CacheHit],
    backlog: Mapping[WorkerView, float],
    length: int,
) -> list[Estimate]:
    """For a reply of `length` tokens.

    `backlog` is the seconds of each worker that requests further up the queue are counting on.
    """
    measured = [worker.replicas[request.model].costs for worker in workers]
    guess = _guess([each for each in measured if each]) if None in measured else _UNKNOWN_COSTS
    copyable = (h for h in hits.values() if h.worker.reachable and h.conversation_id is not None)
    source = max(copyable, key=lambda hit: hit.tokens, default=None)
    return [
        _estimate(request, length, worker, costs or guess, hits.get(worker), source, backlog)
        for worker, costs in zip(workers, measured, strict=True)
    ]


def _guess(known: Sequence[StepCosts]) -> StepCosts:
    """Cautious, so that one request tries an unknown device and the rest wait for the result."""
    slowest = max(known, key=lambda costs: costs.step_with(1), default=_UNKNOWN_COSTS)
    return replace(slowest, load=max(slowest.load, _UNKNOWN_COSTS.load))


def _estimate(
    request: Request,
    length: int,
    worker: WorkerView,
    costs: StepCosts,
    hit: CacheHit | None,
    source: CacheHit | None,
    backlog: Mapping[WorkerView, float],
) -> Estimate:
    replica = worker.replicas[request.model]

    cached, transfer, copying = hit.tokens if hit else 0, None, 0.0
    if source and source.tokens > cached and _same_weights(request.model, source.worker, worker):
        assert source.conversation_id is not None
        size = source.conversation_bytes or source.conversation_tokens * costs.state_token_bytes
        bandwidth = worker.bandwidth_from.get(source.worker.name, _UNMEASURED_BANDWIDTH)
        seconds = _TRANSFER_SECONDS + size / bandwidth
        if seconds < (saved := (source.tokens - cached) * costs.prefill_token):
            transfer = PlannedTransfer(source.worker, source.conversation_id, size, saved)
            cached, copying = source.tokens, seconds
    prefill = max(1, request.prompt_tokens - cached) * costs.prefill_token

    wait, decode, delay = backlog.get(worker, 0.0), length * costs.step_with(1), 0.0
    if loads := worker.loads(request.model):
        steps, beside = _next_slot(loads, replica.slots)
        wait += steps * costs.step_with(replica.slots)
        wait += sum(load.prefill for load in loads) * costs.prefill_token
        # Sharing a step slows both replies alike; a prefill stops them all.
        shared = sum(min(left, length) for left in beside) * costs.sequence
        decode += shared
        delay += shared + len(beside) * prefill
    if len(worker.replicas) > 1:
        suffered, caused = _between_models(request.model, length, worker, costs)
        decode += suffered
        delay += caused

    return Estimate(
        worker=worker,
        in_flight=len(loads),
        measured=replica.costs is not None,
        cached_tokens=cached,
        continues=hit is not None and hit.continues,
        transfer=transfer,
        start=0.0 if replica.active else worker.start_seconds + costs.load,
        wait=wait,
        prefill=copying + prefill,
        decode=decode,
        delay=delay,
    )


def _next_slot(loads: Sequence[Load], slots: int) -> tuple[int, list[int]]:
    """The steps until a slot is free, and the steps that the other replies then have left."""
    ends = [load.decode for load in loads[:slots]]
    if len(loads) < slots:
        return 0, ends
    heapq.heapify(ends)
    for load in loads[slots:]:
        heapq.heapreplace(ends, ends[0] + load.decode)
    free = heapq.heappop(ends)
    return free, [end - free for end in ends if end > free]


def _between_models(
    model: str, length: int, worker: WorkerView, costs: StepCosts
) -> tuple[float, float]:
    """Models on one device take turns, a whole step each: the delay suffered, and that caused."""
    suffered = caused = 0.0
    for other, replica in worker.replicas.items():
        if other != model and (loads := worker.loads(other)[: replica.slots]):
            overlaps = [min(load.decode, length) for load in loads]
            suffered += max(overlaps) * (replica.costs or costs).step_with(len(loads))
            caused += sum(overlaps) * costs.step_with(1)
    return suffered, caused


def _same_weights(model: str, one: WorkerView, other: WorkerView) -> bool:
    fingerprint = one.replicas[model].fingerprint
    return bool(fingerprint) and fingerprint == other.replicas[model].fingerprint
