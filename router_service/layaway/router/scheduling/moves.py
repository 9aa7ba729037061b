"""When a running reply should move to another worker.

A reply goes on being written while its KV is copied. So a move costs it only a short gap, in which
the new worker computes the few tokens that were written meanwhile.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from random import Random

from layaway.router.scheduling.cost_model import (
    Estimate,
    Placement,
    estimate,
    guess_costs,
    transfer_seconds,
    with_jitter,
)
from layaway.router.scheduling.filters import screen
from layaway.router.scheduling.request import Interruption, Request
from layaway.router.scheduling.view import StepCosts, WorkerView

REVIEW_SECONDS = 0.1
"""How often `Mover.review` should be called."""

# A move must cut the cost of the rest of the reply to this share, and by so many seconds. The share
# is applied once more for each earlier move, so that a reply can't bounce between workers.
_CLEAR_GAIN = 0.75
_MIN_GAIN_SECONDS = 0.2
# Many replies turn out short, so one that was placed to stay must first write this many tokens.
_MIN_TOKENS = 16
# Stopping a reply on one worker and sending it to another.
_SWITCH_SECONDS = 0.03
# A reply stays this long after a move. After each that is abandoned, it stays twice as long.
_SETTLE_SECONDS = 1.0
# These bound the cost of a review whatever the size of the fleet.
_REVIEWED_REPLIES = 16
_REVIEWED_TARGETS = 8


def with_moves(request: Request, options: list[Estimate]) -> list[Estimate]:
    """Lets each estimate count on a later move to the worker that would decode best.

    So a prompt can go to a worker that is good only at prefill, and a reply can start on a slow
    worker while it waits for a fast one.
    """
    ready = [option for option in options if option.measured and not option.start]
    if not (request.interruptible and ready):
        return options
    best = min(ready, key=_decode_cost)

    def with_move(option: Estimate) -> Estimate:
        moving = _moving(request, request.expected_tokens, option, best)
        # It must also be clearly better than going there in the first place.
        return moving if moving and moving.cost < best.cost - _MIN_GAIN_SECONDS else option

    return list(map(with_move, options))


def end_move(request: Request) -> Placement | None:
    """Frees the slot that a move reserved. Returns it, if the reply can still go there."""
    destination, request.destination = request.destination, None
    if destination is None:
        return None
    worker = destination.worker
    worker.arriving.remove(request)
    return destination if request.model in worker.replicas and not worker.unavailable else None


class Mover:
    """Starts moves, by reserving a slot and interrupting the reply. It only reads `workers`."""

    def __init__(
        self, workers: Sequence[WorkerView], clock: Callable[[], float], random: Random
    ) -> None:
        self._workers = workers
        self._clock = clock
        self._random = random

    def review(self) -> None:
        now = self._clock()
        by_model: defaultdict[str, list[Request]] = defaultdict(list)
        for worker in self._workers if len(self._workers) > 1 else ():
            for request in worker.requests:
                if _may_move(request, now):
                    by_model[request.model].append(request)
        for model, replies in by_model.items():
            self._review_model(model, replies)

    def confirm(self, request: Request, copied: bool) -> bool:
        """Whether a move that is under way still pays. Other routers may have sent work there."""
        assert request.destination
        placement = self._plan(request, [request.destination.worker], copied)
        request.destination = placement or request.destination
        request.stays_until = self._clock() + _SETTLE_SECONDS
        return placement is not None

    def abandon(self, request: Request) -> None:
        """The scheduler should `advance` next, since a slot has been freed."""
        end_move(request)
        request.stays_until = self._clock() + _SETTLE_SECONDS * 2**request.abandoned_moves
        request.abandoned_moves += 1

    def _review_model(self, model: str, replies: list[Request]) -> None:
        def promise(worker: WorkerView) -> float:
            replica = worker.replicas[model]
            step = replica.costs.step_with(1 + len(worker.loads(model))) if replica.costs else 0
            return with_jitter(step, self._random) if replica.active else math.inf

        free = [worker for worker in self._workers if _has_free_slot(worker, model)]
        if not (targets := heapq.nsmallest(_REVIEWED_TARGETS, free, key=promise)):
            return
        if len(replies) > _REVIEWED_REPLIES:
            replies = self._random.sample(replies, _REVIEWED_REPLIES)
        # The longest so far go first, since they are the least likely to end during the move.
        for request in sorted(replies, key=lambda each: -each.written_tokens):
            if placement := self._plan(request, targets, copied=False):
                request.destination = placement
                placement.worker.arriving.append(request)
                request.interrupt(Interruption.MOVE)

    def _plan(
        self, request: Request, targets: Sequence[WorkerView], copied: bool
    ) -> Placement | None:
        assert request.placement
        source = request.placement.worker
        targets = [it for it in targets if it is not source]
        targets = [it for it in targets if _has_free_slot(it, request.model, request)]
        if not targets or not (costs := _costs(source, request.model)):
            return None
        screening = screen(request, [source, *targets], self._clock())
        here = _running(request, source, costs)
        moves = []
        for worker in screening.eligible:
            theirs = _costs(worker, request.model) or guess_costs([costs])
            there = _running(request, worker, theirs)
            moving = _moving(request, request.tokens_left, here, there, copied)
            if moving and moving.finish < here.finish:
                moves.append((moving, there))
        if not moves:
            return None
        moving, there = min(moves, key=lambda each: each[0].cost)
        times = f"{moving.finish:.2f} s against {here.finish:.2f} s on {source.name}"
        reason = f"the reply moved here to finish sooner: {times}"
        return Placement(there, request.placement.policy, reason, [there, here], screening.excluded)


def _may_move(request: Request, now: float) -> bool:
    if not (request.placement and request.pausable and request.generated_tokens):
        return False
    planned = request.placement.chosen.then_on is not None
    return request.stays_until <= now and (planned or request.written_tokens >= _MIN_TOKENS)


def _costs(worker: WorkerView, model: str) -> StepCosts | None:
    replica = worker.replicas.get(model)
    return replica.costs if replica else None


def _has_free_slot(worker: WorkerView, model: str, request: Request | None = None) -> bool:
    """Other routers' work counts too, since a reply that moves mustn't wait."""
    replica = worker.replicas.get(model)
    if replica is None or worker.unavailable or worker.probation:
        return False
    return len(worker.loads(model, without=request)) < replica.slots


def _running(request: Request, worker: WorkerView, costs: StepCosts) -> Estimate:
    """The rest of a reply that has its KV and a slot there. Others' prompts slow its decoding."""
    rest = estimate(request, worker, costs, request.tokens_left, request.context_tokens)
    rest.decode, rest.wait = rest.decode + rest.wait, 0.0
    return rest


def _decode_cost(option: Estimate) -> float:
    return option.decode + option.delay - option.prefill_delay


def _moving(
    request: Request, length: int, here: Estimate, there: Estimate, copied: bool = False
) -> Estimate | None:
    """The reply if it is written `here` until it can go on `there`. None unless that pays."""
    share = _CLEAR_GAIN ** (1 + request.moves)
    if _decode_cost(there) >= share * _decode_cost(here):
        return None
    ours = _costs(here.worker, request.model)
    if not (ours and _can_continue(request, here.worker, there.worker)):
        return None

    context, pace = request.context_tokens, here.decode / length
    copying = transfer_seconds(here.worker, there.worker, context * ours.state_token_bytes)
    until_free = there.start + there.wait - (here.start + here.wait + here.prefill)
    stays = max(0, until_free) + (0 if copied else copying)
    rest = 1 - stays / here.decode
    behind = 1 + copying / pace + (request.written_tokens + stays / pace) * request.replays
    catching_up = (_costs(there.worker, request.model) or ours).prefill(behind, context)
    gap, stall = _SWITCH_SECONDS + catching_up, there.in_flight * catching_up

    staying, leaving = rest * _decode_cost(here), gap + stall + rest * _decode_cost(there)
    if leaving > min(share * staying, staying - _MIN_GAIN_SECONDS):
        return None
    decode = stays + gap + rest * there.decode
    delay = here.delay + (leaving - staying) - (decode - here.decode)
    return replace(
        here, decode=decode, delay=delay, then_on=there.worker, leaves_after=math.ceil(stays / pace)
    )


def _can_continue(request: Request, source: WorkerView, target: WorkerView) -> bool:
    """What isn't known yet of a target is checked again once its model is active."""
    ours, theirs = source.replicas[request.model], target.replicas[request.model]
    longest = ours.context
    if request.max_tokens is not None:
        # The prompt's length is an estimate, so twice as much is allowed for.
        longest = min(longest, 2 * request.prompt_tokens + request.max_tokens)
    return (
        all(it.pausable and it.saves_state for it in (ours, theirs))
        and theirs.fingerprint in ("", ours.fingerprint)
        and not 0 < theirs.context < longest
    )
