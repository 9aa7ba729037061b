"""The requests that wait for a slot, and the order in which they get one."""

import bisect
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterator

from layaway.router.scheduling.fairness import StandingsOf
from layaway.router.scheduling.request import Request
from layaway.router.scheduling.share import Share

# A request queues as if it had arrived later, by so many seconds for each of its tokens. A shorter
# one can overtake it only within that time, so nothing starves.
_HANDICAP_PER_TOKEN = 0.1
_MAX_HANDICAP = 60.0
_PREFILL_WEIGHT = 0.1

Wake = Callable[[], None]


class RequestQueue:
    """Shares take turns by their standings. Within a share, shorter requests go first."""

    def __init__(self) -> None:
        self._requests: list[Request] = []
        self._wakers: dict[Request, Wake] = {}

    def __len__(self) -> int:
        return len(self._requests)

    def __iter__(self) -> Iterator[Request]:
        return iter(self._requests)

    def __contains__(self, request: Request) -> bool:
        return request in self._wakers

    def add(self, request: Request, wake: Wake) -> None:
        self._wakers[request] = wake
        bisect.insort(self._requests, request, key=_place_in_share)

    def remove(self, request: Request) -> Wake:
        self._requests.remove(request)
        return self._wakers.pop(request)

    def reorder(self) -> None:
        self._requests.sort(key=_place_in_share)

    def in_order(self, standings: StandingsOf) -> list[Request]:
        """A reply whose worker was lost goes before everything."""
        if len({request.share for request in self._requests}) < 2:
            return list(self._requests)
        places: Counter[tuple[str, Share]] = Counter()

        def rank(request: Request) -> float:
            if request.lost_on and not request.pauses:
                return float("-inf")
            places[request.model, request.share] += 1
            return standings(request.model).rank(
                request.share, places[request.model, request.share]
            )

        return sorted(self._requests, key=rank)

    def to_refuse(self, newcomer: Request, exempt: Container[Request]) -> Request:
        """Who leaves a queue that is over its limit: the last of the share with the most in it."""
        refusable: defaultdict[Share, list[Request]] = defaultdict(list)
        for request in self._requests:
            if request.is_new and request not in exempt:
                refusable[request.share].append(request)

        def excess(share: Share) -> tuple[float, bool]:
            return (len(refusable[share]) - 1) / share.weight, share == newcomer.share

        share = max(refusable, key=excess)
        return newcomer if share == newcomer.share else refusable[share][-1]


def _place_in_share(request: Request) -> tuple[bool, float]:
    """The lowest goes first. Replies that were under way go before any new request."""
    if request.under_way:
        return False, request.queued_at
    size = request.expected_tokens + request.prompt_tokens * _PREFILL_WEIGHT
    return True, request.queued_at + min(_MAX_HANDICAP, size * _HANDICAP_PER_TOKEN)
