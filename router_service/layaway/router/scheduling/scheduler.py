"""The router's queue. A request waits here, tied to no worker, until its best one has a slot."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from random import Random

from layaway.router.scheduling.cost_model import CacheHit, Placement, estimates
from layaway.router.scheduling.fairness import Fairness, Standings, StandingsOf, should_hold_back
from layaway.router.scheduling.filters import check_possible, screen
from layaway.router.scheduling.moves import end_move, with_moves
from layaway.router.scheduling.policies import Policy, soonest_ready
from layaway.router.scheduling.preemption import Preemption
from layaway.router.scheduling.queue import RequestQueue, Wake
from layaway.router.scheduling.request import Request
from layaway.router.scheduling.share import Share
from layaway.router.scheduling.view import WorkerView
from layaway.shared.errors import LayawayError, Overloaded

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
        self._queue = RequestQueue()
        self._fairness = Fairness(workers)
        self._preemption = Preemption(clock)
        self._claims = self._preemption.claims
        self._slots_held: Counter[str] = Counter()
        """By tenant."""
        self._turns: Counter[str] = Counter()

    @property
    def waiting(self) -> int:
        return len(self._queue)

    def waiting_for(self, model: str) -> int:
        return sum(request.model == model for request in self._queue)

    def requests_for(self, models: Collection[str]) -> list[Request]:
        """Those that wait, and those that are in flight."""
        placed = (request for worker in self._workers for request in worker.requests)
        return [request for request in (*self._queue, *placed) if request.model in models]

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

    def submit(self, request: Request, wake: Wake) -> None:
        """Calls `wake` once the request has its `placement` or `error`. `release` must follow."""
        request.begin_attempt(self._clock(), self._turns[request.model])
        if reserved := end_move(request):
            self._place(request, reserved)
            wake()
            self.advance()
            return
        placement = self.preview(request)
        if placement and request.needs_slot:
            self._turns[request.model] += 1
        must_wait = request.needs_slot and (self._queue or self._at_max_slots(request))
        if placement and not must_wait and _can_take(placement.worker, request, self._standings):
            self._place(request, placement)
            wake()
            return

        self._queue.add(request, wake)
        self.advance()
        is_waiting = request in self._queue and request not in self._claims
        if is_waiting and request.is_new and len(self._queue) - len(self._claims) > self._max_queue:
            self._refuse_one(request, placement.chosen.wait if placement else 1)

    def reorder(self) -> None:
        """Call it when a waiting request's expected length has changed."""
        self._queue.reorder()

    def release(self, request: Request) -> None:
        """Gives up the request's slot, or its place in the queue."""
        if placement := request.placement:
            request.placement = None
            self._vacate(placement.worker, request)
        elif request in self._queue:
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

    def observe(self, worker: WorkerView) -> None:
        """Call it whenever a worker has changed."""
        now = self._clock()
        self._fairness.charge(worker, now)
        for model in worker.replicas:
            self._fairness.note_waiting(model, self._waiting_shares, now)
            # A reply that is paused on a worker that is leaving may have nowhere to go on.
            waiting = set() if worker.unavailable else worker.waiting_shares(model)
            if any(waiting - {request.share} for request in worker.requests):
                self._preemption.make_way(worker, model, self._standings(model))
        self.advance()

    def advance(self) -> None:
        """Places the waiting requests that can go, and pauses replies for those that should."""
        self._settle_claims()
        standings = cache(self._standings)
        backlog: defaultdict[WorkerView, float] = defaultdict(float)
        # Requests in one lane compete for the same workers, and never hold up another lane.
        lookahead: dict[tuple[str, str, str, bool, bool], int] = {}
        for request in self._queue.in_order(standings):
            lane = _lane(request)
            if lookahead.get(lane) == 0 or request in self._claims or self._at_max_slots(request):
                continue
            try:
                placement = self._decide(request, request.turn, backlog)
            except LayawayError as error:
                request.error = error
                self._dequeue(request)()
                continue
            if placement and self._take_slot(request, placement, standings):
                standings.cache_clear()
                continue
            if placement:
                slots = placement.worker.replicas[request.model].slots
                chosen = placement.chosen
                backlog[placement.worker] += chosen.prefill + chosen.decode / slots
            any_room = self._any_room(request, standings)
            lookahead[lane] = lookahead.get(lane, _LOOKAHEAD) - 1 if any_room else 0

    def _take_slot(self, request: Request, placement: Placement, standings: StandingsOf) -> bool:
        """Places the request, or has a reply paused for it. False if it must go on waiting."""
        if _can_take(placement.worker, request, standings):
            self._place(request, placement)
            self._dequeue(request)()
            return True
        running = (each for option in placement.options for each in option.worker.requests)
        return any(each.share != request.share for each in running) and self._preemption.claim_slot(
            request, placement, standings(request.model)
        )

    def _settle_claims(self) -> None:
        """A freed slot goes to the request that it was freed for. If that request chose afresh, it
        might wait for another worker, and the pause would have been for nothing."""
        for request, placement in self._preemption.settled_claims():
            worker = placement.worker
            if screen(request, [worker], self._clock()).eligible and worker.has_room(request):
                self._place(request, placement)
                self._dequeue(request)()

    def _at_max_slots(self, request: Request) -> bool:
        if not (request.max_slots and request.needs_slot):
            return False
        tenant = request.share.tenant
        claimed = sum(each.share.tenant == tenant for each in self._claims)
        return self._slots_held[tenant] + claimed >= request.max_slots

    def _standings(self, model: str) -> Standings:
        promised = (request.share for request in self._claims if request.model == model)
        return self._fairness.standings(model, promised)

    def _waiting_shares(self, model: str) -> set[Share]:
        """Those that would take any free slot, if there are such. One that waits for a device of
        its choice, or for its own limit, isn't behind because of the others."""
        queued = [request for request in self._queue if request.model == model]
        free = (it for it in queued if not (it.device or it.preferred or self._at_max_slots(it)))
        return {request.share for request in free} or {request.share for request in queued}

    def _refuse_one(self, newcomer: Request, wait: float) -> None:
        refused = self._queue.to_refuse(newcomer, exempt=self._claims)
        wake = self._dequeue(refused)
        error = Overloaded(
            f"{self._max_queue} requests are waiting, the limit (max_queue)",
            retry_after=min(30, max(0.1, wait)),
        )
        if refused is newcomer:
            raise error
        refused.error = error
        wake()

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
            options = with_moves(request, options) if self.policy.moves else options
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

    def _any_room(self, request: Request, standings: StandingsOf) -> bool:
        return any(
            request.model in worker.replicas
            and (worker.finishing or not worker.unavailable)
            and (not request.device or worker.answers_to(request.device))
            and _can_take(worker, request, standings)
            for worker in self._workers
        )

    def _dequeue(self, request: Request) -> Wake:
        self._claims.pop(request, None)
        return self._queue.remove(request)

    def _place(self, request: Request, placement: Placement) -> None:
        if request.needs_slot:
            self.policy.commit(request, placement.chosen, placement.options, self._clock())
        # A new request that has `kept` its KV has only its caller's word for that.
        if not (request.under_way or request.kept):
            request.first_cached_tokens = placement.chosen.cached_tokens
        request.placement, request.placed_at = placement, self._clock()
        request.prefill_tokens = max(0, request.prompt_tokens - placement.chosen.cached_tokens)
        self._occupy(placement.worker, request)

    def _occupy(self, worker: WorkerView, request: Request) -> None:
        self.in_flight += 1
        self._slots_held[request.share.tenant] += request.needs_slot
        worker.requests.append(request)

    def _vacate(self, worker: WorkerView, request: Request) -> None:
        self.in_flight -= 1
        self._slots_held[request.share.tenant] -= request.needs_slot
        worker.remove(request, self._clock())
        # A reply that is moving still counts against its key's limit. `submit` advances for it.
        if not request.destination:
            self.advance()


def _can_take(worker: WorkerView, request: Request, standings: StandingsOf) -> bool:
    return worker.has_room(request) and not should_hold_back(request, worker, standings)


def _lane(request: Request) -> tuple[str, str, str, bool, bool]:
    place = request.model, request.device, request.preferred
    return *place, request.on_last_try, request.share.background
