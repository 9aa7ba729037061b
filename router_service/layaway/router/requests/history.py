"""Placements as callers see them, and the latest placements and timelines for the status."""

import time
from collections import deque
from collections.abc import Iterable
from itertools import islice
from typing import TypeVar

from layaway.router.requests.timeline import Timeline
from layaway.router.scheduling.cost_model import Estimate, Placement
from layaway.shared.runtime.auth import Caller
from layaway.v1 import route_pb2, router_pb2

_MAX_CANDIDATES = 16
_SHOWN = 50
# More are kept than shown, so that a busy key doesn't crowd out a quiet one's.
_KEPT = 512

_Kept = TypeVar("_Kept")


class History:
    """Each entry is kept with its tenant, newest first."""

    def __init__(self) -> None:
        self._decisions: deque[tuple[str, router_pb2.RoutingDecision]] = deque(maxlen=_KEPT)
        self._timelines: deque[tuple[str, Timeline]] = deque(maxlen=_KEPT)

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

    def seen_by(self, caller: Caller) -> list[router_pb2.RoutingDecision]:
        return _visible(self._decisions, caller)

    def timelines_seen_by(self, caller: Caller) -> list[router_pb2.RequestTimeline]:
        return [timeline.read() for timeline in _visible(self._timelines, caller)]


def _visible(entries: Iterable[tuple[str, _Kept]], caller: Caller) -> list[_Kept]:
    own = (entry for tenant, entry in entries if caller.operator or tenant == caller.tenant)
    return list(islice(own, _SHOWN))


def describe_placement(placement: Placement) -> route_pb2.Route:
    chosen = placement.chosen
    rest = sorted((each for each in placement.options if each is not chosen), key=lambda e: e.cost)
    route = route_pb2.Route(
        worker=chosen.worker.name,
        device=chosen.worker.device,
        policy=placement.policy,
        candidates=map(_candidate, [chosen, *rest[: _MAX_CANDIDATES - 1]]),
        moved_from=chosen.transfer.source.name if chosen.transfer else "",
    )
    room = _MAX_CANDIDATES - len(route.candidates)
    for worker, why in islice(placement.excluded.items(), room):
        route.candidates.add(worker=worker.name, device=worker.device, excluded=why)
    return route


def _candidate(estimate: Estimate) -> route_pb2.Candidate:
    return route_pb2.Candidate(
        worker=estimate.worker.name,
        device=estimate.worker.device,
        in_flight=estimate.in_flight,
        measured=estimate.measured,
        cached_tokens=estimate.cached_tokens,
        finish_seconds=estimate.finish,
        start_seconds=estimate.start,
        wait_seconds=estimate.wait,
        prefill_seconds=estimate.prefill,
        decode_seconds=estimate.decode,
        delay_seconds=estimate.delay,
    )
