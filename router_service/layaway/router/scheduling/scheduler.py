"""The router's queue. A request waits here, tied to no worker, until its best one has a slot."""

import bisect
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from random import Random

from layaway.router.scheduling.cost_model import CacheHit, Placement, estimates
from layaway.router.scheduling.filters import check_possible, screen
from layaway.router.scheduling.policies import Policy, soonest_ready
from layaway.router.scheduling.request import Request
from layaway.router.scheduling.view import WorkerView
from layaway.shared.errors import LayawayError, Overloaded

# A request queues as if it had arrived later, by so many seconds for each of its tokens. A shorter
# one can overtake it only within that time, so nothing starves.
_HANDICAP_PER_TOKEN = 0.1
_MAX_HANDICAP = 60.0
_PREFILL_WEIGHT = 0.1
# These bound the cost of a decision whatever the size of the fleet and of the queue.
_SAMPLE = 32
_SAMPLED_CACHE_HITS = 4
_LOOKAHEAD = 32


CacheLookup = Callable[[Request], Mapping[WorkerView, CacheHit]]
"""Finds the workers that have cached some of a request's prompt."""


class Scheduler:
    """`workers` is the fleet's own list, which it only reads."""

    def __init__(
        self,
        workers: Sequence[WorkerView],
        lookup: CacheLookup,
        policy: Policy,
        max_queue: int,
        clock: Callable[[], float],
        random: Random,
    ) -> None:
        self.policy = policy
        self.in_flight = 0
        self._workers = workers
        self._lookup = lookup
        self._max_queue = max_queue
        self._clock = clock
        self._random = random
        self._queue: list[Request] = []
        self._wakers: dict[Request, Callable[[], None]] = {}
        self._turns: Counter[str] = Counter()

    @property
    def waiting(self) -> int:
        return len(self._queue)

    def waiting_for(self, model: str) -> int:
        return sum(request.model == model for request in self._queue)

    def preview(self, request: Request) -> Placement | None:
        """Where it would go. None while every worker that could run it is unavailable."""
        return self._decide(request, self._turns[request.model], {})

    def length_matters(self, request: Request, lengths: Sequence[int]) -> bool:
        """Whether these guesses at the reply's length favour different workers."""
        hits = self._lookup(request)
        workers = screen(request, self._shortlist(request, hits), self._clock()).eligible
        if len(workers) < 2:
            return False
        by_length = (estimates(request, workers, hits, {}, length) for length in lengths)
        return len({min(options, key=lambda each: each.cost).worker for options in by_length}) > 1

    def submit(self, request: Request, wake: Callable[[], None]) -> None:
        """Calls `wake` once the request has its `placement` or `error`. `release` must follow."""
        request.begin_attempt(self._clock(), self._turns[request.model])
        placement = self.preview(request)
        if placement and request.needs_slot:
            self._turns[request.model] += 1
        behind_others = bool(self._queue) and request.needs_slot
        if placement and not behind_others and placement.worker.has_room(request):
            self._place(request, placement)
            wake()
            return

        self._wakers[request] = wake
        bisect.insort(self._queue, request, key=_priority)
        if behind_others:
            self.advance()
        is_new = not (request.under_way or request.refusals)
        if is_new and len(self._queue) > self._max_queue and request in self._wakers:
            self._dequeue(request)
            raise Overloaded(
                f"{self._max_queue} requests are waiting, the limit (max_queue)",
                retry_after=min(30, max(0.1, placement.chosen.wait)) if placement else 1,
            )

    def reorder(self) -> None:
        """Call it when a waiting request's expected length has changed."""
        self._queue.sort(key=_priority)

    def release(self, request: Request) -> None:
        """Gives up the request's slot, or its place in the queue."""
        if placement := request.placement:
            request.placement = None
            self._vacate(placement.worker, request)
        elif request in self._wakers:
            self._dequeue(request)

    @contextmanager
    def using(self, worker: WorkerView, model: str) -> Iterator[None]:
        """Counts a call that had no choice of worker, and needs no slot."""
        request = Request(model=model, needs_slot=False)
        self._occupy(worker, request)
        try:
            yield
        finally:
            self._vacate(worker, request)

    def advance(self) -> None:
        """Places the waiting requests that can go. Call it whenever a worker has changed."""
        backlog: defaultdict[WorkerView, float] = defaultdict(float)
        # Requests in one lane compete for the same workers, and never hold up another lane.
        lookahead: dict[tuple[str, str, str, bool], int] = {}
        for request in list(self._queue):
            lane = (request.model, request.device, request.preferred, request.on_last_try)
            if lookahead.get(lane) == 0:
                continue
            try:
                placement = self._decide(request, request.turn, backlog)
            except LayawayError as error:
                request.error = error
                self._dequeue(request)()
                continue
            if placement and placement.worker.has_room(request):
                self._place(request, placement)
                self._dequeue(request)()
                continue
            if placement:
                slots = placement.worker.replicas[request.model].slots
                chosen = placement.chosen
                backlog[placement.worker] += chosen.prefill + chosen.decode / slots
            any_room = self._any_room(request)
            lookahead[lane] = lookahead.get(lane, _LOOKAHEAD) - 1 if any_room else 0

    def _decide(
        self, request: Request, turn: int, backlog: Mapping[WorkerView, float]
    ) -> Placement | None:
        """Filter the workers, estimate the request on each, and let the policy pick."""
        now = self._clock()
        hits = self._lookup(request)
        screening = screen(request, self._shortlist(request, hits), now)
        if not screening.eligible:
            screening = screen(request, self._workers, now)
        if not screening.eligible:
            check_possible(request, self._workers)
            return None

        options = estimates(request, screening.eligible, hits, backlog, request.expected_tokens)
        if len(options) == 1:
            chosen, reason = options[0], "it is the only worker that can take it"
        elif request.needs_slot:
            chosen, reason = self.policy.choose(request, turn, options, now)
        else:
            chosen, reason = soonest_ready(options)
        return Placement(chosen, self.policy.name, reason, options, screening.excluded)

    def _shortlist(
        self, request: Request, hits: Mapping[WorkerView, CacheHit]
    ) -> Sequence[WorkerView]:
        """In a large fleet: the best cache hits, and a random sample.

        Sampling also keeps several routers from all picking the same worker.
        """
        names_device = request.device or request.preferred
        if len(self._workers) <= _SAMPLE or not self.policy.samples or names_device:
            return self._workers
        best = sorted(hits, key=lambda worker: (not hits[worker].continues, -hits[worker].tokens))
        sample = self._random.sample(self._workers, _SAMPLE)
        return list(dict.fromkeys([*best[:_SAMPLED_CACHE_HITS], *sample]))

    def _any_room(self, request: Request) -> bool:
        return any(
            request.model in worker.replicas
            and not worker.unavailable
            and (not request.device or worker.answers_to(request.device))
            and worker.has_room(request)
            for worker in self._workers
        )

    def _dequeue(self, request: Request) -> Callable[[], None]:
        """Returns its `wake`."""
        self._queue.remove(request)
        return self._wakers.pop(request)

    def _place(self, request: Request, placement: Placement) -> None:
        if request.needs_slot:
            self.policy.commit(request, placement.chosen, placement.options, self._clock())
        request.placement = placement
        request.prefill_tokens = max(0, request.prompt_tokens - placement.chosen.cached_tokens)
        self._occupy(placement.worker, request)

    def _occupy(self, worker: WorkerView, request: Request) -> None:
        self.in_flight += 1
        worker.requests.append(request)

    def _vacate(self, worker: WorkerView, request: Request) -> None:
        self.in_flight -= 1
        worker.remove(request, self._clock())
        self.advance()


def _priority(request: Request) -> float:
    """The lowest goes first. A reply that was under way goes back to the front."""
    if request.lost_on:
        return float("-inf")
    size = request.expected_tokens + request.prompt_tokens * _PREFILL_WEIGHT
    return request.queued_at + min(_MAX_HANDICAP, size * _HANDICAP_PER_TOKEN)
