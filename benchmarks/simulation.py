"""The real placement code on a virtual clock: several routers, and workers that are arithmetic.

Routers learn of each other's work only from reports, ten a second at most, as they do for real.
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

from benchmarks.arrivals import LONG, MEAN_TOKENS, SHORT, SHORT_SHARE
from benchmarks.harness import machine, print_table
from layaway.router.kv.prefix_index import PrefixIndex
from layaway.router.scheduling.policies import RoundRobin, policy_named
from layaway.router.scheduling.request import Request
from layaway.router.scheduling.scheduler import Scheduler
from layaway.router.scheduling.view import Replica, StepCosts, WorkerView
from layaway.v1.worker_pb2 import Work

POLICIES = ("fastest", "fill-first", "least-loaded", "round-robin")

_MODEL = "m"
_SLOTS = 4
_PROMPT = 30
_REPORT_GAP = 0.1


class FillFirst(RoundRobin):
    """Takes the fastest worker that has a free slot. It needs to be told the order."""

    name = "fill-first"

    def choose(self, request, turn, options, now):
        def rank(option):
            return option.in_flight >= _SLOTS, option.worker.replicas[_MODEL].costs.step

        return min(options, key=rank), ""


def costs_of(slowness: float) -> StepCosts:
    """SmolLM2-135M on one core, slowed by a factor."""
    return StepCosts(
        step=0.008 * slowness, sequence=0.007 * slowness, prefill_token=0.003 * slowness
    )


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
    router: Scheduler
    state: Request
    tokens: int
    arrived: float
    written: float = 0
    latency: float = 0


@dataclass(eq=False)
class Worker:
    """Batches continuously. Between two events every running reply advances at one rate."""

    clock: Clock
    reported: StepCosts
    true: StepCosts
    views: list[WorkerView] = field(default_factory=list)
    routers: list[Scheduler] = field(default_factory=list)
    running: list[Simulated] = field(default_factory=list)
    waiting: deque[Simulated] = field(default_factory=deque)
    most_at_once: int = 0
    _decodes_from: float = 0
    _version: int = 0
    _report_due: bool = False

    def take(self, request):
        self.catch_up()
        self.waiting.append(request)
        self.most_at_once = max(self.most_at_once, len(self.running) + len(self.waiting))
        self._replan()

    def catch_up(self):
        if (seconds := self.clock.now - self._decodes_from) > 0:
            self._decodes_from = self.clock.now
            for request in self.running:
                request.written += seconds / self.true.step_with(len(self.running))
                request.state.generated_tokens = int(request.written)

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
        replicas = {_MODEL: Replica(_SLOTS, active=True, costs=self.reported, work=work)}
        for view, router in zip(self.views, self.routers, strict=True):
            view.report(replicas, self.clock.now)
            router.advance()

    def _replan(self):
        while self.waiting and len(self.running) < _SLOTS:
            self.running.append(self.waiting.popleft())
            self._decodes_from += _PROMPT * self.true.prefill_token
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
            request.router.release(request.state)


@dataclass(frozen=True)
class Outcome:
    mean: float
    p95: float
    most_at_once: int
    """On any one worker."""
    decision_seconds: float


def simulate(policy, slowness, rate, requests, routers=1, knows_lengths=True, burst=1, seed=0):
    """`rate` is in requests a second, which come `burst` at a time."""
    random, clock = Random(seed), Clock()
    fleets = [[] for _ in range(routers)]
    schedulers = [
        _scheduler(views, policy, clock, Random(seed + each)) for each, views in enumerate(fleets)
    ]
    workers = {}
    for number, factor in enumerate(slowness):
        worker = Worker(clock, costs_of(factor), costs_of(factor * random.uniform(0.9, 1.1)))
        workers[str(number)] = worker
        for scheduler, views in zip(schedulers, fleets, strict=True):
            views.append(WorkerView(str(number)))
            worker.views.append(views[-1])
            worker.routers.append(scheduler)
        worker.report()

    sent, decisions = [], []

    def send(request):
        workers[request.state.placement.worker.name].take(request)

    def arrive(request):
        for worker in workers.values():
            worker.catch_up()
        began = time.perf_counter()
        request.router.submit(request.state, lambda: clock.after(0, partial(send, request)))
        decisions.append(time.perf_counter() - began)

    moment = 0.0
    for number in range(requests):
        moment += random.expovariate(rate / burst) if number % burst == 0 else 0
        tokens = SHORT if random.random() < SHORT_SHARE else LONG
        expected = tokens if knows_lengths else round(MEAN_TOKENS)
        state = Request(model=_MODEL, prompt_tokens=_PROMPT, expected_tokens=expected)
        sent.append(Simulated(schedulers[int(random.random() * routers)], state, tokens, moment))
        clock.after(moment, partial(arrive, sent[-1]))
    clock.run()

    assert not any(scheduler.in_flight or scheduler.waiting for scheduler in schedulers)
    latencies = [request.latency for request in sent]
    return Outcome(
        mean=statistics.fmean(latencies),
        p95=statistics.quantiles(latencies, n=20)[-1],
        most_at_once=max(worker.most_at_once for worker in workers.values()),
        decision_seconds=statistics.median(decisions),
    )


def one_at_a_time(slowness: float) -> float:
    """The requests a second that a worker would serve with no batching."""
    costs = costs_of(slowness)
    return 1 / (_PROMPT * costs.prefill_token + MEAN_TOKENS * costs.step_with(1))


def mixed_fleet(size: int) -> list[float]:
    """A fifth are fast, two fifths 3 times slower, and two fifths 6 times."""
    return [(1, 3, 6, 3, 6)[number % 5] for number in range(size)]


def _scheduler(views, policy, clock, random):
    chosen = FillFirst() if policy == "fill-first" else policy_named(policy, random)
    return Scheduler(views, PrefixIndex().lookup, chosen, 1 << 20, lambda: clock.now, random)


def _compare(title, *arguments, **options):
    outcomes = {policy: simulate(policy, *arguments, **options) for policy in POLICIES}
    outcomes["fastest, with no classes"] = simulate(
        "fastest", *arguments, **options, knows_lengths=False
    )
    if options.get("routers", 1) > 1:
        # One router knows of all the work at once, so the difference is the cost of herding.
        alone = options | {"routers": 1}
        outcomes["fastest, with one router"] = simulate("fastest", *arguments, **alone)
    best = outcomes["fastest"].mean
    print_table(
        title,
        ("policy", "mean (s)", "against fastest", "p95 (s)", "most on a worker", "decision (ms)"),
        [
            (name, it.mean, it.mean / best, it.p95, it.most_at_once, it.decision_seconds * 1000)
            for name, it in outcomes.items()
        ],
    )


def main() -> None:
    _compare("Simulated: two workers, one 3x slower", [1, 3], 0.6 * one_at_a_time(1), 4000)
    fleet = mixed_fleet(200)
    rate = 0.6 * fleet.count(1) * one_at_a_time(1)
    title = "Simulated: 200 workers of 4 slots, 3 routers"
    _compare(f"{title} ({machine()})", fleet, rate, 1500, routers=3)
    _compare(f"{title}, bursts of 60 at twice the rate", fleet, 2 * rate, 1500, routers=3, burst=60)


if __name__ == "__main__":
    main()
