"""Asks for a router's status, with a filter as HTTP and the Python client spell it."""

from layaway.shared.errors import InvalidArgument
from layaway.v1.router_pb2 import TIMELINE_FILTER_UNSPECIFIED, GetStatusRequest, TimelineFilter

_FILTERS = {
    name.removeprefix("TIMELINE_FILTER_").lower(): number
    for name, number in TimelineFilter.items()
    if number
}


def status_request(filter_name: str, search: str) -> GetStatusRequest:
    if filter_name and filter_name not in _FILTERS:
        raise InvalidArgument(f"filter is one of {', '.join(_FILTERS)}, not {filter_name[:80]!r}")
    chosen = _FILTERS.get(filter_name, TIMELINE_FILTER_UNSPECIFIED)
    return GetStatusRequest(filter=chosen, search=search)
