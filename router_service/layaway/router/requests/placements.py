"""A placement as callers see it: the worker that was chosen, and the other candidates."""

from itertools import islice

from layaway.router.scheduling.cost_model import Estimate, Placement
from layaway.v1 import route_pb2

_MAX_CANDIDATES = 16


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
