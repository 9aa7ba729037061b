"""The real placement code on a virtual clock: several routers, and workers that are arithmetic.

Routers learn of each other's work only from reports, ten a second at most, as they do for real.
A move takes as long as copying the KV over a gigabit link, and then a step on each worker.
A worker's true speed differs from the one it reports by up to a tenth.
"""

import heapq
import statistics
import time
from collections import deque
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from random import Random

from benchmarks.arrivals import LOAD, LONG, MEAN_TOKENS, SHORT, SHORT_SHARE
from benchmarks.harness import machine, print_table
from layaway.router.kv.prefix_index import PrefixIndex
from layaway.router.scheduling.moves import REVIEW_SECONDS, Mover
from layaway.router.scheduling.policies import RoundRobin, policy_named
from layaway.router.scheduling.request import DEFAULT_EXPECTED_TOKENS, Request
from layaway.router.scheduling.scheduler import Scheduler
from layaway.router.scheduling.view import Replica, StepCosts, WorkerView
from layaway.v1.worker_pb2 import Work

POLICIES = ("fastest", "fill-first", "least-loaded", "round-robin")

_MODEL = "m"
_SLOTS = 4
_PROMPT = 30
_REPORT_GAP = 0.1
_TOKEN_BYTES = 23_040
_CALL_SECONDS = 0.02
_BYTES_PER_SECOND = 100e6


class FillFirst(RoundRobin):
    """Takes the fastest worker that has a free slot. It needs to be told the order."""

    name = "fill-first"

    def choose(self, request, turn, options, now):
        def rank(option):
            return option.in_flight >= _SLOTS, option.worker.replicas[_MODEL].costs.step

        return min(options, key=rank), ""


def costs_of(slowness: float) -> StepCosts:
    """SmolLM2-135M on one core, slowed by a factor."""
    step, sequence, prefill_token = (each * slowness for each in (0.008, 0.007, 0.003))
    return StepCosts(step, sequence, prefill_token, state_token_bytes=_TOKEN_BYTES)


class Clock:
    def __init__(self):
        self.now = 0.0
        self._events = []
        self._order = count()

    def after(self, seconds, action):
        heapq.heappush(self._events, (self.now + seconds, next(self._order), action))

    def run(self):
        while self._events:
            self.now, _, action = heapq.heappop(self._events)
            action()


@dataclass(eq=False)
class Simulated:
    router: "Router"
    state: Request
    tokens: int
    arrived: float
    uncomputed: float = _PROMPT
    written: float = 0
    latency: float = 0
    visited: list["Worker"] = field(default_factory=list)


@dataclass(eq=False)
class Worker:
    """Batches continuously. Between two events every running reply advances at one rate."""

    clock: Clock
    reported: StepCosts
    true: StepCosts
    views: list[WorkerView] = field(default_factory=list)
    routers: list["Router"] = field(default_factory=list)
    running: list[Simulated] = field(default_factory=list)
    waiting: deque[Simulated] = field(default_factory=deque)
    most_at_once: int = 0
    _decodes_from: float = 0
    _version: int = 0
    _report_due: bool = False

    @property
    def step_seconds(self):
        return self.true.step_with(len(self.running)) if self.running else 0

    def take(self, request):
        self.catch_up()
        self.waiting.append(request)
        self.most_at_once = max(self.most_at_once, len(self.running) + len(self.waiting))
        self._replan()

    def pause(self, request):
        self.catch_up()
        self.running.remove(request)
        self._replan()

    def catch_up(self):
        if (seconds := self.clock.now - self._decodes_from) > 0:
            self._decodes_from = self.clock.now
            for request in self.running:
                request.written += seconds / self.true.step_with(len(self.running))
                request.state.generated_tokens = int(request.written) - request.state.earlier_tokens

    def report(self):
        self._report_due = False
        self.catch_up()
        work = tuple(
            Work(
                call_id=each.state.id,
                generated_tokens=int(each.written),
                expected_tokens=each.state.expected_tokens,
            )
            for each in (*self.running, *self.waiting)
        )
        replicas = {
            _MODEL: Replica(_SLOTS, active=True, pausable=True, costs=self.reported, work=work)
        }
        for view, router in zip(self.views, self.routers, strict=True):
            view.report(replicas, self.clock.now)
            router.scheduler.advance()

    def _replan(self):
        while self.waiting and len(self.running) < _SLOTS:
            self.running.append(self.waiting.popleft())
            self._decodes_from += self.running[-1].uncomputed * self.true.prefill_token
        self._version += 1
        if self.running:
            left = min(each.tokens - each.written for each in self.running)
            ends = self._decodes_from + left * self.true.step_with(len(self.running))
            self.clock.after(ends - self.clock.now, partial(self._finish, self._version))
        if not self._report_due:
            self._report_due = True
            self.clock.after(_REPORT_GAP, self.report)

    def _finish(self, version):
        if version != self._version:
            return
        self.catch_up()
        done = [each for each in self.running if each.written > each.tokens - 1e-6]
        self.running = [each for each in self.running if each not in done]
        self._replan()
        for request in done:
            request.latency = self.clock.now - request.arrived
            request.router.release(request)


class Router:
    """Does what the request loop does, on the virtual clock."""

    def __init__(self, policy, clock, workers, random, moves):
        self.decisions = []
        self._clock = clock
        self._workers = {WorkerView(str(number)): each for number, each in enumerate(workers)}
        views = list(self._workers)
        chosen = FillFirst() if policy == "fill-first" else policy_named(policy, random, moves)
        self.scheduler = Scheduler(
            views, PrefixIndex().lookup, chosen, 1 << 20, lambda: clock.now, random
        )
        self._mover = Mover(views, lambda: clock.now, random)
        self._reviewing = False
        for view, worker in self._workers.items():
            worker.views.append(view)
            worker.routers.append(self)

    def submit(self, request):
        self._catch_up()
        send, began = partial(self._send, request), time.perf_counter()
        self.scheduler.submit(request.state, lambda: self._clock.after(0, send))
        self.decisions.append(time.perf_counter() - began)
        if self.scheduler.policy.moves and not self._reviewing:
            self._review()

    def release(self, request):
        request.state.on_interrupt = None
        if request.latency and request.state.destination:
            self._mover.abandon(request.state)
        self.scheduler.release(request.state)

    def _send(self, request):
        request.state.on_interrupt = partial(self._copy, request)
        request.visited.append(self._workers[request.state.placement.worker])
        request.visited[-1].take(request)

    def _review(self):
        self._catch_up()
        self._mover.review()
        self._reviewing = bool(self.scheduler.in_flight)
        if self._reviewing:
            self._clock.after(REVIEW_SECONDS, self._review)

    def _copy(self, request):
        size = (_PROMPT + request.written) * _TOKEN_BYTES
        steps = sum(each.step_seconds for each in self._ends_of_move(request))
        seconds = _CALL_SECONDS + steps + size / _BYTES_PER_SECOND
        self._clock.after(seconds, partial(self._switch, request, request.written))

    def _ends_of_move(self, request):
        return request.visited[-1], self._workers[request.state.destination.worker]

    def _switch(self, request, copied):
        state = request.state
        if request.latency:
            return
        if not self._mover.confirm(state, copied=True):
            self._mover.abandon(state)
            state.interruption = None
            self.scheduler.advance()
            return
        request.visited[-1].pause(request)
        request.written = int(request.written)  # What a step had begun is lost.
        request.uncomputed = 1 + request.written - int(copied)
        state.moves += 1
        self.release(request)
        self.submit(request)

    def _catch_up(self):
        for worker in self._workers.values():
            worker.catch_up()


@dataclass(frozen=True)
class Outcome:
    mean: float
    p95: float
    most_at_once: int
    """On any one worker."""
    decision_seconds: float
    moves: float
    """For each reply, on average."""
    most_moves: int
    returns: int
    """Moves to a worker that the reply had left."""


def simulate(policy, slowness, rate, requests, routers=1, burst=1, seed=0, **options):
    """`rate` is in requests a second, which come `burst` at a time."""
    random = Random(seed)
    arrivals = [
        (
            random.expovariate(rate / burst),
            [SHORT if random.random() < SHORT_SHARE else LONG for _ in range(burst)],
        )
        for _ in range(requests // burst)
    ]
    return replay(policy, slowness, arrivals, routers, seed, **options)


def replay(policy, slowness, arrivals, routers=1, seed=0, knows_lengths=True, moves=True):
    """Each arrival is the gap before a burst, and its replies' lengths."""
    random, clock = Random(seed), Clock()
    workers = [
        Worker(clock, costs_of(factor), costs_of(factor * random.uniform(0.9, 1.1)))
        for factor in slowness
    ]
    routers = [Router(policy, clock, workers, Random(seed + n), moves) for n in range(routers)]
    for worker in workers:
        worker.report()

    sent, moment = [], 0.0
    for gap, lengths in arrivals:
        moment += gap
        for tokens in lengths:
            state = Request(model=_MODEL, prompt_tokens=_PROMPT, interruptible=True)
            state.expected_tokens = tokens if knows_lengths else DEFAULT_EXPECTED_TOKENS
            state.max_tokens = tokens if knows_lengths else None
            sent.append(request := Simulated(random.choice(routers), state, tokens, moment))
            clock.after(moment, partial(request.router.submit, request))
    clock.run()

    assert not any(each.scheduler.in_flight or each.scheduler.waiting for each in routers)
    assert not any(view.arriving for worker in workers for view in worker.views)
    latencies = [request.latency for request in sent]
    return Outcome(
        mean=statistics.fmean(latencies),
        p95=statistics.quantiles(latencies, n=20)[-1],
        most_at_once=max(worker.most_at_once for worker in workers),
        decision_seconds=statistics.median(it for each in routers for it in each.decisions),
        moves=statistics.fmean(request.state.moves for request in sent),
        most_moves=max(request.state.moves for request in sent),
        returns=sum(len(request.visited) - len(set(request.visited)) for request in sent),
    )


def one_at_a_time(slowness: float) -> float:
    """The requests a second that a worker would serve with no batching."""
    costs = costs_of(slowness)
    return 1 / (_PROMPT * costs.prefill_token + MEAN_TOKENS * costs.step_with(1))


def mixed_fleet(size: int) -> list[float]:
    """A fifth are fast, two fifths 3 times slower, and two fifths 6 times."""
    return [(1, 3, 6, 3, 6)[number % 5] for number in range(size)]


def _compare(title, run, routers=1):
    outcomes = {policy: run(policy, routers=routers) for policy in POLICIES}
    fastest = partial(run, "fastest", routers=routers)
    outcomes["fastest, with no moves"] = fastest(moves=False)
    outcomes["fastest, with no classes"] = fastest(knows_lengths=False)
    outcomes["fastest, with neither"] = fastest(knows_lengths=False, moves=False)
    if routers > 1:
        # One router knows of all the work at once, so the difference is the cost of herding.
        outcomes["fastest, with one router"] = fastest(routers=1)
    best = outcomes["fastest"].mean
    latency = ("policy", "mean (s)", "against fastest", "p95 (s)")
    moves = ("moves a reply", "most", "returns")
    print_table(
        title,
        (*latency, "most on a worker", "decision (ms)", *moves),
        [
            (
                *(name, it.mean, it.mean / best, it.p95),
                *(it.most_at_once, it.decision_seconds * 1000),
                *(it.moves, it.most_moves, it.returns),
            )
            for name, it in outcomes.items()
        ],
    )


def main() -> None:
    rate = LOAD * one_at_a_time(1)
    two = partial(simulate, slowness=[1, 3], rate=rate, requests=4000)
    _compare("Simulated: two workers, one 3x slower", two)
    fleet = mixed_fleet(200)
    rate *= fleet.count(1)
    title = "Simulated: 200 workers of 4 slots, 3 routers"
    many = partial(simulate, slowness=fleet, requests=1500)
    _compare(f"{title} ({machine()})", partial(many, rate=rate), routers=3)
    in_bursts = partial(many, rate=2 * rate, burst=60)
    _compare(f"{title}, bursts of 60 at twice the rate", in_bursts, routers=3)


if __name__ == "__main__":
    main()
