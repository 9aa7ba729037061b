"""Fair shares, pauses and moves, where one of a model's workers is an upstream."""

import asyncio
import threading
from contextlib import aclosing

import pytest
from prometheus_client import REGISTRY

from layaway.router.scheduling.filters import screen
from layaway.router.scheduling.moves import _can_continue
from layaway.router.scheduling.resumption import Resumability
from layaway.shared.errors import Overloaded
from layaway.shared.runtime.auth import Caller, current_caller
from layaway.shared.settings import Settings
from layaway.worker.upstream import adapter as adapters
from tests.support.calls import greedy
from tests.support.holds import held
from tests.support.keyed import bearer
from tests.support.routing import Streamed, request, status, until_token, view
from tests.support.scripted import scripted
from tests.support.stack import Process, wait_until
from tests.support.stand_in import TEXT, StandIn, after

LONG = TEXT * 6


def own_and_upstream():
    """They have the same tokenizer and template, so ids can cross between them."""
    alike = {"prompt_format": "a", "continues_text": True}
    own = view("own", pausable=True, **alike)
    return own, view("upstream", upstream=True, fingerprint="", **alike)


@pytest.mark.parametrize("began", [0, 1], ids=["on our worker", "on the upstream"])
def test_a_paused_reply_goes_on_at_our_own_worker_wherever_it_began(began):
    own, _ = workers = own_and_upstream()
    written = Resumability(writer=own.replicas["m"])
    paused = request(pauses=1, begun_on=workers[began].replicas["m"], resumability=written)
    assert screen(paused, workers, 0).eligible == [own]


def test_no_reply_is_moved_to_or_from_an_upstream():
    own, upstream = own_and_upstream()
    assert _can_continue(request(), own, own)
    assert not (_can_continue(request(), own, upstream) or _can_continue(request(), upstream, own))


async def test_a_request_is_reported_with_its_share_without_waiting_for_a_heartbeat(monkeypatch):
    monkeypatch.setattr(adapters, "HEARTBEAT_SECONDS", 600)
    with StandIn() as stand_in:
        adapter = adapters.Adapter(Settings(upstream=[{"url": stand_in.url}]))
        await adapter.catalogue.check()
        adapter.catalogue.connection.close()
    current_caller.set(Caller(share="ann"))
    async with aclosing(adapter.watch()) as statuses, asyncio.timeout(60):
        await anext(statuses)
        async with adapter.admit(adapter.catalogue.replica("m"), "", 10):
            (work,) = (await anext(statuses)).models[0].work
    assert work.running and work.share == "ann"


async def test_a_request_beyond_max_waiting_is_refused_and_counted():
    with StandIn(models=["full"]) as stand_in:
        adapter = adapters.Adapter(Settings(upstream=[{"url": stand_in.url}], max_waiting=1))
        await adapter.catalogue.check()
        adapter.catalogue.connection.close()
    current_caller.set(Caller())
    replica = adapter.catalogue.replica("full")
    async with adapter.admit(replica, "", 10):
        with pytest.raises(Overloaded, match="max_waiting"):
            await adapter.admit(replica, "", 10).__aenter__()
    labels = {"model": "full", "outcome": "resource_exhausted"}
    assert REGISTRY.get_sample_value("layaway_worker_requests_total", labels) == 1


@pytest.fixture(scope="module")
def _mixed(tmp_path_factory):
    with StandIn() as stand_in:
        settings = {
            "models": {"m": scripted(slots=1, step_seconds=0.005)},
            "upstream": [{"url": stand_in.url, "name": "up", "slots": 1, "aliases": {"m": "m"}}],
            "rules": [{"device": "up"}],
            "api_key": ["batch", "person"],
            "stream_interval": 0,
        }
        with Process(tmp_path_factory.mktemp("mixed"), "serve", "--device=cpu", **settings) as it:
            yield it, stand_in


@pytest.fixture
def mixed(_mixed):
    """One slot on our own worker and one on an upstream, which is the first choice."""
    server, stand_in = _mixed
    stand_in.reset()
    stand_in.text = LONG
    for device in ("cpu", "up"):
        server.stub.GenerateOnce(greedy("say(Hi)", device=device), metadata=bearer("batch"))
    return _mixed


def test_a_reply_on_an_upstream_isnt_paused_and_the_other_key_goes_next(mixed):
    server, stand_in = mixed
    released = threading.Event()

    def finish(handler):
        released.wait(30)
        handler.event({"choices": [{"delta": {"content": "!"}, "finish_reason": "stop"}]})

    def is_listed():
        workers = status(server, metadata=bearer("batch")).workers
        (model,) = next(each.models for each in workers if each.name == "up")
        return any(work.generated_tokens == 3 for work in model.work)

    def queue(key, waiting):
        call = server.stub.GenerateOnce.future(greedy(key, device="up"), metadata=bearer(key))
        wait_until(lambda: status(server, metadata=bearer(key)).waiting == waiting)
        return call

    stand_in.faults = [after(3, finish)]
    stream = server.stub.Generate(greedy(device="up"), metadata=bearer("batch"))
    begun = until_token(stream)
    wait_until(is_listed)
    calls = [queue("batch", 1), queue("person", 2)]
    released.set()
    reply = Streamed([*begun, *stream])
    assert reply.text == reply.result.text == "The!" and len(reply.routes) == 1
    assert [call.result().result.text for call in calls] == [LONG[:12]] * 2
    assert [it.body["messages"][0]["content"] for it in stand_in.requests[-2:]] == [
        "person",
        "batch",
    ]


def test_a_reply_that_an_upstream_dropped_and_our_worker_paused_is_whole(mixed):
    server, stand_in = mixed
    stand_in.faults = [after(10)]
    message = greedy(f"say({LONG})", max_tokens=999, speculation=False)
    with held(tokens=20):
        stream = server.stub.Generate(message, metadata=bearer("batch"))
        begun = until_token(stream)
        while len(Streamed(begun).text) <= 10:
            begun += until_token(stream)
        other = server.stub.GenerateOnce(greedy("say(Hi)", device="cpu"), metadata=bearer("person"))
    reply = Streamed([*begun, *stream])
    assert other.result.text == "Hi" and reply.text == reply.result.text == LONG
    attempts = [(it.worker, it.outcome) for it in reply.result.timings.attempts]
    assert attempts == [("up", "unavailable"), ("cpu", "paused"), ("cpu", "ok")]
