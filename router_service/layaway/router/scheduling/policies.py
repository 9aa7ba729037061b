"""Ways to pick one of the workers that can run a request."""

from collections import defaultdict
from collections.abc import MutableMapping, Sequence
from dataclasses import dataclass
from random import Random
from typing import Protocol
from weakref import WeakKeyDictionary

from layaway.router.scheduling.cost_model import Estimate, with_jitter
from layaway.router.scheduling.request import Request
from layaway.router.scheduling.view import WorkerView

# A conversation leaves its cache only for a gain that is more than an error of measurement.
_CACHE_AFFINITY = 0.8
# A request with this many tokens cached isn't sent to try out an unknown device, until that device
# has been passed over this many times.
_TOKENS_WORTH_KEEPING = 128
_MAX_PASSES = 3
# A speed that was measured at a bad moment is corrected only by more work. So an idle worker looks
# better each time it is passed over, up to twice as good after this many.
_PASSES_TO_RETRY = 100
_SAVINGS_HALF_LIFE = 300.0

Pick = tuple[Estimate, str]
"""The worker chosen, and the reason in words."""


class Policy(Protocol):
    name: str
    samples: bool = False
    """In a large fleet it does as well with a sample of the workers."""
    moves: bool = False
    """Running replies move to better workers, and placement counts on that."""

    def choose(self, request: Request, turn: int, options: Sequence[Estimate], now: float) -> Pick:
        """Changes nothing. `turn` counts the model's requests, and `options` isn't empty."""

    def commit(
        self, request: Request, chosen: Estimate, options: Sequence[Estimate], now: float
    ) -> None:
        """The request was sent. A policy with no memory ignores this."""
        return


@dataclass(slots=True)
class _PassedOver:
    """The requests that have gone elsewhere since a replica last got one."""

    count: int = 0
    seconds_lost: float = 0
    """What they would have saved there, had it been active."""
    updated_at: float = 0

    def recent_seconds_lost(self, now: float) -> float:
        return float(self.seconds_lost * 0.5 ** ((now - self.updated_at) / _SAVINGS_HALF_LIFE))


class Fastest(Policy):
    """Adds the least to the total latency: the request's own, and what it costs others."""

    name = "fastest"
    samples = True

    def __init__(self, random: Random, moves: bool = True) -> None:
        self.moves = moves
        self._random = random
        self._records = defaultdict[str, MutableMapping[WorkerView, _PassedOver]](WeakKeyDictionary)

    def choose(self, request: Request, turn: int, options: Sequence[Estimate], now: float) -> Pick:
        if trial := self._trial(request, options):
            return trial, "its speed isn't known yet, so it gets tried"
        other_routers = any(option.worker.stats[request.model].others for option in options)
        is_next_turn = any(option.continues for option in options)

        def cost(option: Estimate) -> float:
            seconds, passed = option.cost, self._passed_over(request, option)
            # A faster, idle device is started once the time that it would have saved recent
            # requests makes up for its start.
            if option.start:
                seconds -= min(option.start, passed.recent_seconds_lost(now))
            if option.continues:
                seconds *= _CACHE_AFFINITY
            elif not (is_next_turn or option.start or option.in_flight):
                seconds /= 1 + min(1, passed.count / _PASSES_TO_RETRY)
            return with_jitter(seconds, self._random) if other_routers else seconds

        best = min(options, key=cost)
        return best, _explain(best, options)

    def commit(
        self, request: Request, chosen: Estimate, options: Sequence[Estimate], now: float
    ) -> None:
        for option in options:
            passed = self._passed_over(request, option)
            if option is chosen:
                passed.seconds_lost = passed.count = 0
                continue
            passed.count += 1
            saving = (chosen.cost - chosen.start) - (option.cost - option.start)
            if option.measured and option.start and saving > 0:
                passed.seconds_lost = passed.recent_seconds_lost(now) + saving
                passed.updated_at = now

    def _passed_over(self, request: Request, option: Estimate) -> _PassedOver:
        records = self._records[request.model]
        return records.get(option.worker) or records.setdefault(option.worker, _PassedOver())

    def _trial(self, request: Request, options: Sequence[Estimate]) -> Estimate | None:
        """An idle device that has never been measured, unless this request would lose by it."""
        unknown = [option for option in options if not (option.measured or option.worker.in_flight)]
        if not unknown or request.under_way or any(o.continues or o.transfer for o in options):
            return None
        if any(option.cached_tokens >= _TOKENS_WORTH_KEEPING for option in options):
            unknown = [o for o in unknown if self._passed_over(request, o).count >= _MAX_PASSES]
        return unknown[0] if unknown else None


class LeastLoaded(Policy):
    """Also the policy `laya`, where Laya's choice has narrowed the options, if it made one."""

    def __init__(self, random: Random, name: str = "least-loaded") -> None:
        self.name = name
        self._random = random

    def choose(self, request: Request, turn: int, options: Sequence[Estimate], now: float) -> Pick:
        def rank(option: Estimate) -> tuple[bool, int, float]:
            # Among equals, an active worker comes before one that would have to start.
            tie = 1 if option.start else self._random.random()
            return not option.worker.has_room(request), option.worker.in_flight, tie

        best = min(options, key=rank)
        return best, f"it has the fewest requests in flight, {best.worker.in_flight}"


class RoundRobin(Policy):
    name = "round-robin"

    def choose(self, request: Request, turn: int, options: Sequence[Estimate], now: float) -> Pick:
        return options[turn % len(options)], "it is next in turn"


def policy_named(name: str, random: Random, moves: bool = True) -> Policy:
    if name == "fastest":
        return Fastest(random, moves)
    return RoundRobin() if name == "round-robin" else LeastLoaded(random, name)


def soonest_ready(options: Sequence[Estimate]) -> Pick:
    """For calls that need no slot, under every policy: they shouldn't wake a worker."""
    best = min(options, key=lambda option: (option.start, not option.continues, option.cost))
    return best, "it is ready soonest"


def _explain(best: Estimate, options: Sequence[Estimate]) -> str:
    rival = min((each for each in options if each is not best), key=lambda each: each.cost)
    times = f"{best.finish:.2f} s against {rival.finish:.2f} s on {rival.worker.name}"
    if best.then_on:
        return f"it can start the reply, for {best.then_on.name} to finish: {times}"
    if best.continues:
        return f"it holds the conversation: {times}"
    if best.finish <= rival.finish:
        return f"it should finish soonest: {times}"
    if best.start > rival.start:
        return f"it is faster once started, which recent requests would have repaid: {times}"
    if best.delay < rival.delay:
        return f"it delays running replies least: {times}"
    return f"it may be about as fast as any: {times}"
