"""Finding requests by what happened to them, and the traffic of the last minutes."""

import pytest

from layaway.router.requests.history import History
from layaway.router.requests.timeline import DECODE, FAILOVER, MOVE, PAUSED, PREFILL, Timeline
from layaway.router.requests.traffic import Traffic
from layaway.shared.errors import (
    Cancelled,
    InvalidArgument,
    ModelUnavailable,
    Overloaded,
    Unavailable,
)
from layaway.shared.runtime.auth import Caller
from layaway.shared.status import status_request
from layaway.v1.generation_pb2 import Usage
from layaway.v1.route_pb2 import Route
from layaway.v1.router_pb2 import GetStatusRequest

OPERATOR = Caller()


def add(history, name, *stages, key="ann", ending="ok"):
    """A request that went through these stages on the worker `east`."""
    caller = Caller(key, operator=False, request_id=name, call_id=f"id{name}", key_name=key)
    history.add_timeline(timeline := Timeline(caller), caller)
    history.add(Route(), caller)
    timeline.set_model("Qwen")
    for stage in stages:
        timeline.enter(stage, "east")
    if ending == "ok":
        timeline.finish(Usage())
    elif ending:
        timeline.fail(ending)
    return timeline.read()


def found(history, filter_name="", search="", caller=OPERATOR):
    timelines, _ = history.seen_by(caller, status_request(filter_name, search))
    return [each.request_id for each in timelines]


@pytest.fixture
def history():
    history = History()
    add(history, "plain", PREFILL, DECODE)
    add(history, "running", PREFILL, ending=None)
    add(history, "refused", key="bob", ending=Overloaded("the queue is full"))
    add(history, "left", ending=Cancelled("gone"))
    for name, stage in {"paused": PAUSED, "moved": MOVE, "lost": FAILOVER}.items():
        add(history, name, DECODE, stage, DECODE)
    return history


@pytest.mark.parametrize(
    ("filter_name", "search", "expected"),
    [
        ("running", "", ["running"]),
        ("failed", "", ["refused"]),
        ("interrupted", "", ["lost", "moved", "paused"]),
        ("interrupted", "MOV", ["moved"]),
        ("", "bob resource_exhausted qwen", ["refused"]),
        ("", "bob east", []),
        ("", "idplain", ["plain"]),
        ("", "idpl", []),
    ],
)
def test_a_filter_and_words_pick_timelines(history, filter_name, search, expected):
    assert found(history, filter_name, search) == expected


def test_the_decisions_are_those_of_the_timelines_found(history):
    _, decisions = history.seen_by(OPERATOR, status_request("failed", ""))
    assert [each.timeline_id for each in decisions] == ["idrefused"]


def test_a_key_finds_only_its_own(history):
    assert found(history, "failed", caller=Caller("ann", operator=False)) == []
    assert found(history, search="qwen", caller=Caller("bob", operator=False)) == ["refused"]


def test_what_went_wrong_outlasts_a_flood_of_what_did_not(history):
    for number in range(2000):
        add(history, str(number))
    assert found(history) == [str(number) for number in range(1999, 1949, -1)]
    assert found(history, search="plain") == []
    assert found(history, search="east") == ["lost", "moved", "paused", "running"]
    assert found(history, "failed") == ["refused"]


def test_slow_requests_come_first():
    history = History()
    for name, wait, writing in [("quick", 1, 1), ("late", 5, 1), ("long", 2, 9)]:
        queued, decode = add(history, name, DECODE).spans
        queued.seconds, decode.start_seconds, decode.seconds = wait, wait, writing
    assert found(history, "slow_start") == ["late", "long", "quick"]
    assert found(history, "longest") == ["long", "late", "quick"]


@pytest.mark.parametrize(
    ("error", "kept"),
    [
        (Unavailable("x" * 600), "x" * 500),
        (InvalidArgument("the template refused 'a secret'"), ""),
        (ModelUnavailable("the upstream refused 'a secret'"), ""),
    ],
)
def test_an_error_is_kept_unless_it_might_quote_the_request(error, kept):
    assert add(History(), "failed", ending=error).error == kept


def test_a_bad_query_is_refused(history):
    with pytest.raises(InvalidArgument, match=r"filter is one of running, failed, .* not 'slow'"):
        found(history, "slow")
    with pytest.raises(InvalidArgument, match="there is no filter 99"):
        history.seen_by(OPERATOR, GetStatusRequest(filter=99))
    with pytest.raises(InvalidArgument, match=r"search.*256"):
        found(history, search="x" * 257)


def test_traffic_covers_the_last_five_minutes():
    now = 1000
    traffic = Traffic(lambda: now)
    traffic.count_tokens(7)
    traffic.count_end(failed=True)
    now += 12
    for seconds in range(1, 21):
        traffic.count_first_token(seconds)
        traffic.count_tokens(2)
        traffic.count_end(failed=False)

    recent = traffic.read()
    assert (recent.generated_tokens[-3:], recent.last_interval_seconds) == ([7, 0, 40], 2)
    assert recent.first_token_seconds[-3:] == [0, 0, 10]
    assert (recent.first_token_median_seconds, recent.first_token_p95_seconds) == (10, 19)
    assert (recent.requests, recent.failures) == (21, 1)

    now += 290
    recent = traffic.read()
    assert (sum(recent.generated_tokens), recent.requests, recent.failures) == (40, 20, 0)
