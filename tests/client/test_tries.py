"""What a stream does when its call fails, with no server and on a virtual clock."""

from types import SimpleNamespace

import grpc
import pytest

from layaway.client import Unavailable, build_request
from layaway.client.connection import Connection
from layaway.client.replies import StreamBase
from layaway.client.routers import Routers, Tries
from layaway.shared.runtime.auth import REQUEST_ID
from layaway.v1 import generation_pb2 as pb


def unavailable(**trailers):
    code, metadata = grpc.StatusCode.UNAVAILABLE, grpc.aio.Metadata(*trailers.items())
    return grpc.aio.AioRpcError(code, grpc.aio.Metadata(), metadata, "gone")


@pytest.fixture
def tries():
    connection = Connection("127.0.0.1:1", "", False, None, None, None, resume_wait=30)
    return Tries(Routers(connection, None, lambda *_: None), patient=True)


def test_the_time_that_a_router_waits_for_a_worker_counts_towards_resume_wait(tries, monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr("layaway.client.routers.monotonic", lambda: clock.now)
    tries.begin()
    tries.failed(unavailable())
    with pytest.raises(Unavailable):
        while True:
            tries.begin()
            clock.now += 20
            tries.failed(unavailable(**{REQUEST_ID: "1"}))
    assert clock.now == 40


@pytest.mark.parametrize(
    ("route", "options", "seed"),
    [
        pytest.param({"seed": 0, "time": "2026-01-01T00:00:00+00:00"}, {}, 0, id="the router's"),
        pytest.param({}, {"seed": 7}, 7, id="the caller's, at an earlier router"),
        pytest.param({}, {}, None, id="none, at an earlier router"),
    ],
)
def test_a_resumed_reply_keeps_its_seed(tries, route, options, seed):
    sent = []
    request = build_request("Hello", **options)
    stream = StreamBase(lambda request, **_: sent.append(request), request, tries)
    stream._take(pb.GenerateResponse(route={"model": "m", **route}))
    stream._take(pb.GenerateResponse(token={"ids": [5]}))
    stream._resume()
    params = sent[-1].params
    assert sent[-1].resume_ids == [5]
    assert (params.seed if params.HasField("seed") else None) == seed
