"""Replies outlive the network between a router and its workers."""

from contextlib import ExitStack

import pytest

from benchmarks.faults import SCRIPTED
from layaway.v1 import generation_pb2 as pb
from tests.support.calls import greedy, refused, reply, save
from tests.support.routing import Streamed, health, streamed, until_token, wait_idle
from tests.support.stack import wait_until

REQUESTS = [greedy(max_tokens=200, speculation=False), *SCRIPTED.requests]


@pytest.fixture(scope="module")
def expected(site):
    site.wait_ready()
    return [streamed(site.router, request) for request in REQUESTS]


@pytest.fixture(autouse=True)
def recovers(site, expected):
    """Once the network is mended, both workers serve again, and hold no abandoned reply."""
    yield
    site.wait_ready()
    wait_idle(site.router)
    for name in site.workers:
        assert reply(site.router.stub, device=name).worker == name


class Replies:
    """All the requests, under way. The first, which is the longest, begins last."""

    def __init__(self, site):
        self._streams = [site.router.stub.Generate(each, timeout=60) for each in REQUESTS[::-1]]
        self._begun = [until_token(stream) for stream in self._streams]
        self.writer = Streamed(self._begun[-1]).routes[-1].worker

    def finish(self, expected):
        """Checks them all, and returns the first."""
        done = [Streamed([*a, *b]) for a, b in zip(self._begun, self._streams, strict=True)][::-1]
        for got, whole in zip(done, expected, strict=True):
            assert (got.text, got.ids, got.result.text) == (whole.text, whole.ids, whole.text)
        return done[0]


@pytest.mark.parametrize(
    ("fault", "towards_the_router"),
    [
        ("partition", True),
        ("black_hole", True),
        ("one_way_black_hole", True),
        ("one_way_black_hole", False),
    ],
)
def test_replies_go_on_elsewhere(site, expected, fault, towards_the_router):
    replies = Replies(site)
    ends = [site.machines[replies.writer], site.machines["router"]]
    with getattr(site.network, fault)(*ends[:: 1 if towards_the_router else -1]):
        first = replies.finish(expected)
        wait_until(lambda: health(site.router, replies.writer) == "down")
        assert reply(site.router.stub).worker != replies.writer
    assert first.result.worker != replies.writer


def test_replies_wait_out_the_loss_of_every_worker(site, expected):
    replies = Replies(site)
    with ExitStack() as faults:
        for name in site.workers:
            faults.enter_context(
                site.network.black_hole(site.machines["router"], site.machines[name])
            )
        wait_until(lambda: all(health(site.router, name) == "down" for name in site.workers))
    assert replies.finish(expected).routes[-1].failovers


def test_a_request_that_is_sent_into_a_black_hole_is_sent_again(site, expected):
    """The session draws it to a worker that the router still takes to be well."""
    request = greedy("A long opening. " * 50, session="drawn", device="a")
    first = streamed(site.router, request)
    request.device = ""
    with site.network.black_hole(site.machines["router"], site.machines["a"]):
        again = streamed(site.router, request)
    assert (again.text, again.result.worker) == (first.text, "b")
    assert again.routes[-1].failovers == 1


def test_clearing_names_a_worker_that_is_cut_off(site):
    stub, clear = site.router.stub, pb.ClearStateRequest(session="private")
    reply(stub, session="private", device="a")
    with (
        site.network.black_hole(site.machines["router"], site.machines["a"]),
        refused("UNAVAILABLE", "may be left on a"),
    ):
        stub.ClearState(clear)
    site.wait_ready()
    stub.ClearState(clear)
    with refused("NOT_FOUND"):
        save(stub, "m", "private")
