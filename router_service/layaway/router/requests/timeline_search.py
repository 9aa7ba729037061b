"""Finds requests by what happened to them."""

from collections.abc import Iterable
from itertools import takewhile

from layaway.router.requests.timeline import DECODE, FAILOVER, MOVE, PAUSED, has_failed
from layaway.shared import limits
from layaway.shared.errors import InvalidArgument
from layaway.v1 import router_pb2 as pb


def search(
    timelines: Iterable[pb.RequestTimeline], query: pb.GetStatusRequest
) -> Iterable[pb.RequestTimeline]:
    """Keeps their order, unless the filter is one that ranks."""
    limits.check_names(search=query.search)
    words = query.search.casefold().split()
    found = (each for each in timelines if _has_words(each, words)) if words else timelines
    match query.filter:
        case pb.TIMELINE_FILTER_UNSPECIFIED:
            return found
        case pb.TIMELINE_FILTER_RUNNING:
            return (each for each in found if not each.outcome)
        case pb.TIMELINE_FILTER_FAILED:
            return filter(has_failed, found)
        case pb.TIMELINE_FILTER_INTERRUPTED:
            return filter(was_interrupted, found)
        case pb.TIMELINE_FILTER_SLOW_START:
            return sorted(found, key=_seconds_to_first_token, reverse=True)
        case pb.TIMELINE_FILTER_LONGEST:
            return sorted(found, key=_seconds, reverse=True)
    raise InvalidArgument(f"there is no filter {query.filter}")


def was_interrupted(timeline: pb.RequestTimeline) -> bool:
    return any(span.stage in (PAUSED, MOVE, FAILOVER) for span in timeline.spans)


def _has_words(timeline: pb.RequestTimeline, words: list[str]) -> bool:
    names = [timeline.request_id, timeline.model, timeline.key, timeline.outcome]
    text = " ".join([*names, *{span.worker for span in timeline.spans}]).casefold()
    return all(word in text or word == timeline.id for word in words)


def _seconds_to_first_token(timeline: pb.RequestTimeline) -> float:
    before = takewhile(lambda span: span.stage != DECODE, timeline.spans)
    return sum(span.seconds for span in before)


def _seconds(timeline: pb.RequestTimeline) -> float:
    last = timeline.spans[-1]
    return last.start_seconds + last.seconds
