"""The latest placements, timelines and traffic."""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import TypeVar

from layaway.router.requests.timeline import Timeline, has_failed
from layaway.router.requests.timeline_search import search, was_interrupted
from layaway.router.requests.traffic import Traffic
from layaway.shared.runtime.auth import Caller
from layaway.v1 import route_pb2, router_pb2

_SHOWN = 50
# More are kept than shown, so that a busy key doesn't crowd out a quiet one's.
_KEPT = 512
_NOTABLE_KEPT = 256

_Kept = TypeVar("_Kept")


class History:
    """Each entry is kept with its tenant, newest first."""

    def __init__(self) -> None:
        self._decisions: deque[tuple[str, router_pb2.RoutingDecision]] = deque(maxlen=_KEPT)
        self._timelines: deque[tuple[str, Timeline]] = deque()
        self._notable: deque[tuple[str, Timeline]] = deque(maxlen=_NOTABLE_KEPT)
        """Earlier ones that someone may look for."""
        self.traffic = Traffic(time.monotonic)

    def add(self, route: route_pb2.Route, caller: Caller) -> router_pb2.RoutingDecision:
        """The request fills in how it ended."""
        decision = router_pb2.RoutingDecision(
            request_id=caller.request_id,
            key=caller.key_name,
            timeline_id=caller.call_id,
            unix_seconds=time.time(),
            route=route,
        )
        self._decisions.appendleft((caller.tenant, decision))
        return decision

    def add_timeline(self, timeline: Timeline, caller: Caller) -> None:
        self._timelines.appendleft((caller.tenant, timeline))
        if len(self._timelines) > _KEPT:
            oldest = self._timelines.pop()
            record = oldest[1].read()
            if not record.outcome or has_failed(record) or was_interrupted(record):
                self._notable.appendleft(oldest)

    def seen_by(
        self, caller: Caller, query: router_pb2.GetStatusRequest
    ) -> tuple[list[router_pb2.RequestTimeline], list[router_pb2.RoutingDecision]]:
        kept = _visible(chain(self._timelines, self._notable), caller)
        timelines = list(islice(search(map(Timeline.read, kept), query), _SHOWN))
        decisions = _visible(self._decisions, caller)
        if query.filter or query.search:
            found = {each.id for each in timelines}
            decisions = (each for each in decisions if each.timeline_id in found)
        return timelines, list(islice(decisions, _SHOWN))


def _visible(entries: Iterable[tuple[str, _Kept]], caller: Caller) -> Iterator[_Kept]:
    return (entry for tenant, entry in entries if caller.operator or tenant == caller.tenant)
