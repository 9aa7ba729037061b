"""State on slow and broken links. Each test moves 3.5 MB, which takes 14 s at 2 Mbit/s.

The router remembers a slow or broken path, so the tests that need a good one come first.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from layaway.v1 import generation_pb2 as pb
from layaway.v1 import router_pb2
from tests.support.calls import greedy, reply, save
from tests.support.keyed import SERVICE, As
from tests.support.routing import streamed, wait_idle
from tests.support.stack import wait_until

STORY = "x" * 1400
SIZE = 3_500_000


@pytest.fixture(autouse=True)
def nobody_is_blamed(site):
    site.wait_ready()
    site.router.stub.ClearState(pb.ClearStateRequest(all=True))
    losses = ("layaway_router_failovers_total", "layaway_router_worker_restarts_total")
    before = [site.router.metric(name) for name in losses]
    yield
    wait_idle(site.router)
    assert [site.router.metric(name) for name in losses] == before


def begin(site, worker):
    """Leaves the session on that worker. Returns its state."""
    reply(site.router.stub, STORY, session="s", device=worker)
    return state_on(site, worker)


def state_on(site, worker):
    return save(As(SERVICE, site.workers[worker]), "m", "s")


def drain(site, worker):
    """Returns the bytes that moved directly, and those that the router relayed."""

    def moved():
        name = "layaway_router_transfer_bytes_total"
        return [site.router.metric(name, path=path) for path in ("direct", "relayed")]

    before = moved()
    site.router.stub.Drain(router_pb2.DrainRequest(worker=worker), timeout=60)
    site.router.stub.Drain(router_pb2.DrainRequest(worker=worker, undo=True))
    return [now - then for now, then in zip(moved(), before, strict=True)]


def test_a_slow_save_starves_neither_statuses_nor_tokens(site):
    state, request = begin(site, "a"), greedy(device="a", max_tokens=100)
    expected, beside = streamed(site.router, request).ids, []
    with site.network.slow_link(site.machines["a"]), ThreadPoolExecutor() as pool:
        saving = pool.submit(save, site.router.stub, "m", "s")
        while not saving.done():
            beside.append(streamed(site.router, request).ids)
    assert saving.result() == state
    assert len(beside) > 2
    assert all(ids == expected for ids in beside)


def test_state_does_not_cross_the_routers_slow_link(site):
    state, router = begin(site, "a"), site.machines["router"]
    before = router.received_bytes
    with site.network.slow_link(router):
        assert drain(site, "a") == [len(state), 0]
    assert router.received_bytes - before < SIZE / 10
    assert state_on(site, "b") == state


def test_a_transfer_that_proves_slower_than_computing_is_dropped_and_not_tried_again(site):
    first = reply(site.router.stub, STORY, session="s", device="a")
    request = greedy(STORY, device="b")
    request.messages.add(role="assistant", content=first.text)
    request.messages.add(role="user", content="And?")
    wait_until(lambda: site.router.stub.Route(request).route.moved_from == "a")
    with site.network.slow_link(site.machines["a"]):
        computed = streamed(site.router, request)
    assert computed.result.usage.reused_tokens < 100
    site.router.stub.ClearState(pb.ClearStateRequest(prefixes=True))
    assert site.router.stub.Route(request).route.moved_from == ""
    request.device = "a"
    assert streamed(site.router, request).ids == computed.ids


def test_the_router_relays_between_workers_that_cannot_reach_each_other(site):
    state = begin(site, "a")
    with site.network.black_hole(site.machines["a"], site.machines["b"]):
        assert drain(site, "a") == [0, len(state)]
    assert state_on(site, "b") == state


def test_the_router_relays_a_state_whose_direct_transfer_falls_silent(site):
    state, (a, b) = begin(site, "b"), (site.machines[name] for name in "ab")
    before = a.received_bytes
    with ThreadPoolExecutor() as pool, ExitStack() as faults:
        with site.network.slow_link(b):
            draining = pool.submit(drain, site, "b")
            wait_until(lambda: a.received_bytes - before > SIZE / 10)
            faults.enter_context(site.network.black_hole(a, b))
        direct, relayed = draining.result()
    assert 0 < direct < relayed == len(state)
    assert state_on(site, "a") == state
