"""When a request would finish on each worker, and what it would cost the replies already there."""

import heapq
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from random import Random
from statistics import fmean
from typing import NamedTuple

from layaway.router.scheduling.request import Load, Request
from layaway.router.scheduling.view import StepCosts, WorkerView

_UNKNOWN_COSTS = StepCosts(step=0.02, sequence=0.005, prefill_token=0.002, load=5)
# A KV transfer costs two calls and a copy. Until a link is measured, it is taken for a gigabit one.
_TRANSFER_SECONDS = 0.02
_UNMEASURED_BANDWIDTH = 100e6
_JITTER = 0.1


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
    prefill_delay: float = 0
    """The part of `delay` that its prefill causes."""
    then_on: WorkerView | None = None
    """The worker that the reply is expected to move to. `decode` and `delay` count on that."""
    leaves_after: int = 0
    """The tokens that it would write here first."""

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
    guess = guess_costs(measured) if None in measured else _UNKNOWN_COSTS
    copyable = (h for h in hits.values() if h.worker.reachable and h.conversation_id is not None)
    source = max(copyable, key=lambda hit: hit.tokens, default=None)
    options, awaited = [], _awaited_replies(workers)
    for worker, costs in zip(workers, (each or guess for each in measured), strict=True):
        hit = hits.get(worker) or CacheHit(worker)
        transfer = _plan_transfer(request.model, source, hit, costs) if source else None
        cached = source.tokens if source and transfer else hit.tokens
        option = estimate(request, worker, costs, length, cached)
        option.continues, option.transfer = hit.continues, transfer
        option.wait += backlog.get(worker, 0.0)
        held_up = awaited[worker] * option.prefill
        option.delay += held_up
        option.prefill_delay += held_up
        if transfer:
            option.prefill += transfer_seconds(transfer.source, worker, transfer.bytes)
        options.append(option)
    return options


def estimate(
    request: Request, worker: WorkerView, costs: StepCosts, length: int, cached: int
) -> Estimate:
    """For `length` more tokens, if the worker has `cached` of the request's context."""
    replica, context = worker.replicas[request.model], request.context_tokens
    prefill = costs.prefill(max(1, context - cached), context)
    own = costs.reply(context + length / 2)
    wait, decode, delay, prefill_delay = 0.0, length * (costs.step + own), 0.0, 0.0
    if loads := worker.loads(request.model, without=request):
        has_slot = request.placement and request.placement.worker is worker
        steps, beside = _next_slot(loads[: replica.slots - 1] if has_slot else loads, replica.slots)
        if steps:
            wait = steps * costs.step_with(replica.slots, fmean(load.context for load in loads))
        wait += sum(costs.prefill(load.prefill, load.context) for load in loads if load.prefill)
        # Replies that share a step slow each other; a prefill stops them all.
        for left, theirs in beside:
            overlap = min(left, length)
            decode += overlap * costs.reply(theirs + overlap / 2)
            delay += overlap * own
        prefill_delay = len(beside) * prefill
    if len(worker.replicas) > 1:
        suffered, caused = _between_models(request.model, length, worker, costs)
        decode += suffered
        delay += caused

    return Estimate(
        worker=worker,
        in_flight=len(loads),
        measured=replica.costs is not None,
        cached_tokens=cached,
        continues=False,
        transfer=None,
        start=0.0 if replica.active else worker.start_seconds + costs.load,
        wait=wait,
        prefill=prefill,
        decode=decode,
        delay=delay + prefill_delay,
        prefill_delay=prefill_delay,
    )


def guess_costs(known: Iterable[StepCosts | None]) -> StepCosts:
    """Cautious, so that one request tries an unknown device and the rest wait for the result."""
    slowest = max(filter(None, known), key=lambda it: it.step_with(1), default=_UNKNOWN_COSTS)
    return replace(slowest, load=max(slowest.load, _UNKNOWN_COSTS.load))


def with_jitter(seconds: float, random: Random) -> float:
    """Routers that read the same statuses would otherwise all pick the same of equal workers."""
    return seconds * (1 + _JITTER * random.random())


def transfer_seconds(source: WorkerView, target: WorkerView, size: float) -> float:
    return _TRANSFER_SECONDS + size / target.bandwidth_from.get(source.name, _UNMEASURED_BANDWIDTH)


def _plan_transfer(
    model: str, source: CacheHit, held: CacheHit, costs: StepCosts
) -> PlannedTransfer | None:
    """Copies the source's conversation, if that beats computing what it has more of."""
    if source.tokens <= held.tokens or not same_weights(model, source.worker, held.worker):
        return None
    assert source.conversation_id is not None
    size = source.conversation_bytes or source.conversation_tokens * costs.state_token_bytes
    saved = costs.prefill(source.tokens - held.tokens, source.tokens)
    if transfer_seconds(source.worker, held.worker, size) >= saved:
        return None
    return PlannedTransfer(source.worker, source.conversation_id, size, saved)


def _awaited_replies(workers: Sequence[WorkerView]) -> Counter[WorkerView | None]:
    """How many requests are to move to each worker once another has computed their prompts.

    Such a worker may look idle, but a prompt that it took would hold them all up.
    """
    placed = (request for worker in workers for request in worker.requests)
    return Counter(
        it.placement.chosen.then_on for it in placed if it.placement and not it.generated_tokens
    )


def _next_slot(loads: Sequence[Load], slots: int) -> tuple[int, list[tuple[int, int]]]:
    """The steps until a slot is free, and each other reply's steps left and context by then."""
    ends = [(load.decode, load.context) for load in loads[:slots]]
    if len(loads) < slots:
        return 0, ends
    heapq.heapify(ends)
    for load in loads[slots:]:
        heapq.heapreplace(ends, (ends[0][0] + load.decode, load.context))
    free, _ = heapq.heappop(ends)
    return free, [(end - free, context) for end, context in ends if end > free]


def _between_models(
    model: str, length: int, worker: WorkerView, costs: StepCosts
) -> tuple[float, float]:
    """Models on one device take turns, a whole step each: the delay suffered, and that caused."""
    suffered = caused = 0.0
    for other, replica in worker.replicas.items():
        if other != model and (loads := worker.loads(other)[: replica.slots]):
            overlaps = [min(load.decode, length) for load in loads]
            context = fmean(load.context for load in loads)
            suffered += max(overlaps) * (replica.costs or costs).step_with(len(loads), context)
            caused += sum(overlaps) * costs.step_with(1)
    return suffered, caused


def same_weights(model: str, one: WorkerView, other: WorkerView) -> bool:
    fingerprint = one.replicas[model].fingerprint
    return bool(fingerprint) and fingerprint == other.replicas[model].fingerprint
