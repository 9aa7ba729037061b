"""How much service each share has had, and so whose turn it is.

This is weighted fair queueing, for each model. A share's *service* is the seconds for which it has
held slots, divided by its weight. Of those that wait, the share with the least goes first.

Service is read from the workers' statuses, which list the work of every router. So routers agree on
whose turn it is without talking to each other.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from layaway.router.scheduling.request import Request
from layaway.router.scheduling.share import Share
from layaway.router.scheduling.view import STATUS_LAG, ListedWork, StepCosts, WorkerView
from layaway.v1.worker_pb2 import Work

TURN_SECONDS = 2.0
"""A slot that a share holds counts as this much service to come. Shares that are paused for each
other swap a slot about this often."""
_MAX_TURNS_OWED = 8
_ADVANCE_SECONDS = 0.05
# A worker reports within this time that a reply has started.
_STATUS_GAP = 0.1


@dataclass(slots=True)
class _Ledger:
    """One model's."""

    service: dict[Share, float] = field(default_factory=dict)
    waiting: set[Share] = field(default_factory=set)
    foreign: set[Share] = field(default_factory=set)
    """Those with work from other routers, in whose queues they may be waiting too."""
    virtual_time: float = 0
    """The service that a share should have had by now. It never goes back."""
    advanced_at: float = float("-inf")

    def service_of(self, share: Share) -> float:
        return max(self.service.get(share, float("-inf")), self._floor(share))

    def advance(self, waiting: set[Share], foreign: set[Share]) -> None:
        self.service |= {share: self.service_of(share) for share in waiting | foreign}
        self.waiting, self.foreign = waiting, foreign
        self.virtual_time = max(self.virtual_time, self._pace())
        self.service = {
            share: had
            for share, had in self.service.items()
            if share in waiting or had > self._floor(share)
        }

    def _floor(self, share: Share) -> float:
        """An idle share saves up one turn, which puts its first request before the others' backlog.
        One that is kept waiting may be owed several. Background work is owed one at most."""
        if share.background:
            turns = int(share in self.waiting)
        else:
            turns = _MAX_TURNS_OWED if share in self.waiting or share in self.foreign else 1
        return self.virtual_time - turns * TURN_SECONDS / share.weight

    def _pace(self) -> float:
        """The heaviest share that waits sets it, because its service moves in the finest steps.

        Service that kept nobody waiting is forgotten, and so is what kept only background work.
        """
        if not self.waiting:
            return max(self.service.values(), default=0)
        rivals = [share for share in self.waiting if not share.background]
        setter = min(rivals or self.waiting, key=lambda share: (-share.weight, self.service[share]))
        forgotten = [had for share, had in self.service.items() if not (rivals or share.background)]
        return max([self.service[setter], *forgotten])


class Standings:
    """The shares of one model, with the slots that they hold, during one round of decisions."""

    def __init__(self, ledger: _Ledger, slots: Counter[Share]) -> None:
        self._ledger = ledger
        self.slots = slots

    def rank(self, share: Share, more_slots: float) -> float:
        """The share's service a turn from now, if it held so many more slots. Lowest goes first."""
        to_come = (self.slots[share] + more_slots) * TURN_SECONDS / share.weight
        return self._ledger.service_of(share) + to_come


StandingsOf = Callable[[str], Standings]
"""Takes a model. Standings cost a pass over the fleet, so they are asked for only where needed."""


class Fairness:
    def __init__(self, workers: Sequence[WorkerView]) -> None:
        self._workers = workers
        self._ledgers: defaultdict[str, _Ledger] = defaultdict(_Ledger)
        self._last: WeakKeyDictionary[WorkerView, tuple[float, dict[str, Sequence[ListedWork]]]]
        self._last = WeakKeyDictionary()

    def charge(self, worker: WorkerView, now: float) -> None:
        """Adds the service that the worker has given since its last status."""
        then, before = self._last.get(worker, (now, {}))
        listed = {model: worker.stats[model].listed for model in worker.replicas}
        self._last[worker] = now, dict(listed)
        # A worker that has been silent for long was likely not working either.
        seconds = min(now - then, 2 * STATUS_LAG)
        for model, replica in worker.replicas.items():
            ledger = self._ledgers[model]
            given = _slot_seconds(before.get(model, ()), listed[model], seconds, replica.costs)
            for share, amount in given.items():
                ledger.service[share] = ledger.service_of(share) + amount / share.weight

    def note_waiting(self, model: str, queued: Callable[[str], set[Share]], now: float) -> None:
        """`queued` gives the shares in this router's queue. Workers' own queues count too."""
        ledger = self._ledgers[model]
        # This reads every worker, so it can't be done for each status of a large fleet.
        if now - ledger.advanced_at >= _ADVANCE_SECONDS:
            ledger.advanced_at = now
            up = [each for each in self._workers if model in each.replicas and not each.unavailable]
            waiting = queued(model).union(*(each.waiting_shares(model) for each in up))
            foreign = {it.share for each in up for it in each.stats[model].listed if it.foreign}
            ledger.advance(waiting, foreign)

    def standings(self, model: str, promised: Iterable[Share] = ()) -> Standings:
        """`promised` has a share for each slot that is being freed for it."""
        slots = Counter(promised)
        for worker in self._workers:
            slots.update(it.share for it in worker.requests if it.model == model and it.keeps_slot)
            if model in worker.replicas and not worker.unavailable:
                slots.update(it.share for it in worker.stats[model].listed if it.foreign)
        return Standings(self._ledgers[model], slots)


def should_hold_back(request: Request, worker: WorkerView, standings: StandingsOf) -> bool:
    """Whether the worker is full, and all the work of other routers there ranks before the request.

    A worker's own queue knows no weights. So two routers that both kept it full would get half of
    it each, whatever the weights of their keys.
    """
    model = request.model
    rivals = {each.share for each in worker.stats[model].listed if each.foreign}
    if not (rivals and request.needs_slot) or request.share in rivals:
        return False
    if len(worker.loads(model)) < worker.replicas[model].slots:
        return False
    rank = standings(model).rank
    return all(rank(rival, 0) < rank(request.share, 1) for rival in rivals)


def _slot_seconds(
    before: Sequence[ListedWork],
    after: Sequence[ListedWork],
    seconds: float,
    costs: StepCosts | None,
) -> dict[Share, float]:
    """What each share had of one replica between two statuses.

    A prefill holds up all the running replies, so its share pays for their slots meanwhile.
    """
    running = [it for it in before if it.work.running]
    left = {it.id: it.work.prefill_tokens for it in after}
    prefilled = [max(0, it.work.prefill_tokens - left.get(it.id, 0)) for it in running]
    tokens = sum(prefilled)
    prefilling = min(seconds, tokens * costs.prefill_token) if costs else 0

    given: defaultdict[Share, float] = defaultdict(float)
    for each, own_tokens in zip(running, prefilled, strict=True):
        part = own_tokens / tokens if tokens else 0
        given[each.share] += seconds - prefilling + len(running) * prefilling * part
    for share, amount in _handovers(before, after, costs) if costs else ():
        given[share] += max(-seconds, min(amount, seconds))
    return given


def _handovers(
    before: Sequence[ListedWork], after: Sequence[ListedWork], costs: StepCosts
) -> Iterator[tuple[Share, float]]:
    """What each reply that has just started has had, and the one whose slot it took therefore not.

    Without this, a share would pay for a little more than it had each time that it was paused.
    """
    earlier = {it.id: it.work for it in before}
    running = {it.id: it for it in after if it.work.running}
    gone = [it for it in before if it.work.running and it.id not in running]
    for each in running.values():
        was = earlier.get(each.id, Work())
        if not was.running:
            written = max(0, each.work.generated_tokens - was.generated_tokens)
            had = min(_STATUS_GAP, written * costs.step_with(len(running)))
            yield each.share, had
            if gone:
                yield gone.pop().share, -had
