"""Pauses a running reply when a request that outranks it finds every slot taken."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from layaway.router.scheduling.cost_model import Placement
from layaway.router.scheduling.fairness import Standings
from layaway.router.scheduling.request import Request
from layaway.router.scheduling.share import Share
from layaway.router.scheduling.view import Replica, WorkerView

# A share must outrank another by this part of a slot, or the two would swap it at once.
_MARGIN = 0.5
# A worker may give a freed slot to an older request of any share, so such a pause does less good.
_WORKER_QUEUE_MARGIN = 1.0
# When shares take turns at a slot, a reply runs this many times as long as it took to resume.
_RUN_PER_RESUME = 10
# A paused prefill is lost if its KV is evicted. So that it ends, it is paused only so often.
_MAX_PREFILL_PAUSES = 16
_REASON = "a reply that was beyond its share was paused there"


class Claim(NamedTuple):
    """A slot that is being freed for a waiting request."""

    victim: Request
    placement: Placement


class Preemption:
    def __init__(self, clock: Callable[[], float]) -> None:
        self.claims: dict[Request, Claim] = {}
        self._clock = clock

    def claim_slot(self, request: Request, placement: Placement, standings: Standings) -> bool:
        """Pauses a reply, if the request would then finish no later than by waiting."""
        share = request.share
        first = not (request.under_way or standings.slots[share])
        for option in sorted(placement.options, key=lambda option: option.cost - option.wait):
            if option.cost - option.wait > placement.chosen.cost:
                break
            replies = self._pausable(option.worker, request.model, share, first)
            rank = standings.rank(share, 1)
            if victim := _victim(replies, standings, rank, 0 if first else _MARGIN):
                chosen = replace(option, wait=0)
                options = [chosen if each is option else each for each in placement.options]
                freed = replace(placement, chosen=chosen, reason=_REASON, options=options)
                self.claims[request] = Claim(victim, freed)
                victim.pause()
                return True
        return False

    def settled_claims(self) -> Iterator[tuple[Request, Placement]]:
        """Takes out those whose victim has left its slot, or has turned out not to be pausable."""
        for request, (victim, placement) in list(self.claims.items()):
            if not (victim.interruption and victim in placement.worker.requests):
                del self.claims[request]
                yield request, placement

    def make_way(self, worker: WorkerView, model: str, standings: Standings) -> None:
        """Pauses one of this router's replies for a request in the worker's own queue."""
        freeing = any(each.interruption for each in worker.requests if each.model == model)
        if freeing or any(each.ended and each.work.running for each in worker.stats[model].listed):
            return
        started = {each.id for each in worker.stats[model].listed if each.work.running}
        for share in sorted(worker.waiting_shares(model), key=lambda it: standings.rank(it, 0)):
            # The standings already count a request that has been sent to a worker.
            first = standings.slots[share] == 1
            replies = self._pausable(worker, model, share, first)
            running = (each for each in replies if each.id in started)
            margin = _MARGIN if first else _WORKER_QUEUE_MARGIN
            if victim := _victim(running, standings, standings.rank(share, 0), margin):
                victim.pause()
                return

    def _pausable(self, worker: WorkerView, model: str, share: Share, first: bool) -> list[Request]:
        """A share's `first` request doesn't wait for a reply's turn to end. Nor does background
        work get a whole turn while an interactive request waits."""
        replica, now = worker.replicas[model], self._clock()

        def may_stop(reply: Request) -> bool:
            if reply.share == share or (share.background and not reply.share.background):
                return False
            if first or (reply.share.background and not share.background):
                return bool(reply.generated_tokens) or reply.pauses < _MAX_PREFILL_PAUSES
            return _has_had_a_turn(reply, replica, now)

        replies = (each for each in worker.requests if each.model == model and each.pausable)
        return list(filter(may_stop, replies)) if replica.active else []


def _victim(
    replies: Iterable[Request], standings: Standings, rank: float, margin: float
) -> Request | None:
    """Among the shares that come after `rank`, the last one's reply with the most left to write."""

    def order(reply: Request) -> tuple[bool, float, bool, int]:
        own = standings.rank(reply.share, -margin)
        return reply.share.background, own, reply.generated_tokens > 0, reply.load.decode

    outranked = (each for each in replies if standings.rank(each.share, -margin) >= rank)
    return max(outranked, key=order, default=None)


def _has_had_a_turn(reply: Request, replica: Replica, now: float) -> bool:
    if not (reply.generated_tokens and reply.pauses):
        return bool(reply.generated_tokens)
    resuming = reply.first_token_at - reply.placed_at
    if replica.costs:
        # More than computing it all again would take was spent in the worker's queue.
        resuming = min(resuming, reply.prompt_tokens * replica.costs.prefill_token)
    return now - reply.first_token_at >= _RUN_PER_RESUME * resuming
