"""Workers and scorers join and leave a running router."""

import asyncio
import signal
import socket
from contextlib import AsyncExitStack, asynccontextmanager

import pytest

from layaway.router.fleet.discovery import Discovery, system_resolver
from layaway.router.fleet.scorer import RemoteScorer
from layaway.router.server import Router
from layaway.shared.errors import Unavailable
from layaway.shared.runtime.auth import Caller
from layaway.shared.settings import Settings
from layaway.v1 import router_pb2, scorer_pb2
from tests.support.calls import greedy
from tests.support.holds import held
from tests.support.routing import Streamed, fleet, health, until_token, worker
from tests.support.scripted import scripted
from tests.support.stack import Process, wait_until

MODELS = {"m": scripted(step_seconds=0.005)}
CALLER = Caller(request_id="test")


def resolving_to(answers, error=socket.EAI_AGAIN):
    """Every name resolves to whatever is in `answers`, and fails with `error` if nothing is."""

    async def resolver(name, port):
        if not answers:
            raise socket.gaierror(error, "no answer")
        return list(answers)

    return resolver


@asynccontextmanager
async def router_behind(answers):
    settings = Settings(worker=["dns:workers.test:1"], dns_interval=0.05, policy="round-robin")
    router = Router(settings, resolver=resolving_to(answers))
    await router.start()
    try:
        yield router.gateway
    finally:
        await router.close()


async def until_workers(gateway, **expected):
    async with asyncio.timeout(60):
        while True:
            status = await gateway.status(router_pb2.GetStatusRequest(), CALLER)
            names = {w.name: router_pb2.WorkerHealth.Name(w.health)[14:] for w in status.workers}
            if names == expected:
                return status
            await asyncio.sleep(0.02)


async def served_by(gateway):
    replies = [await gateway.generate_once(greedy(max_tokens=1), CALLER) for _ in range(4)]
    return {reply.result.worker for reply in replies}


async def test_an_answer_that_replaces_the_only_worker_leaves_no_gap(tmp_path):
    with worker(tmp_path, "a", MODELS) as a, worker(tmp_path, "b", MODELS) as b:
        answers = [a.address]
        async with router_behind(answers) as gateway:
            await until_workers(gateway, a="READY")
            answers[:] = [b.address]
            ready = {"a"}
            while ready != {"b"}:
                await asyncio.sleep(0)
                status = await gateway.status(router_pb2.GetStatusRequest(), CALLER)
                ready = {
                    w.name for w in status.workers if w.health == router_pb2.WORKER_HEALTH_READY
                }
                assert ready


async def test_a_model_that_a_rollout_removes_is_no_longer_the_default(tmp_path):
    async def default_models():
        reply = await gateway.generate_once(greedy(model="auto", max_tokens=1), CALLER)
        listing = await gateway.list_models(router_pb2.ListModelsRequest(), CALLER)
        return reply.route.model, listing.models[0].name

    with worker(tmp_path, "a", {"old": scripted()}) as a, worker(tmp_path, "b", MODELS) as b:
        answers = [a.address]
        async with router_behind(answers) as gateway:
            answers.append(b.address)
            await until_workers(gateway, a="READY", b="READY")
            assert await default_models() == ("old", "old")

            answers.remove(a.address)
            await until_workers(gateway, a="DRAINING", b="READY")
            assert await default_models() == ("m", "m")

            # One bad answer of DNS doesn't change the default for good.
            answers.append(a.address)
            await until_workers(gateway, a="READY", b="READY")
            assert await default_models() == ("old", "old")

            answers.remove(a.address)
            await until_workers(gateway, a="DRAINING", b="READY")
            a.popen.send_signal(signal.SIGTERM)
            await until_workers(gateway, a="DOWN", b="READY")
            assert await default_models() == ("m", "m")


async def test_workers_behind_a_name_join_and_leave_with_calls_open(tmp_path):
    with worker(tmp_path, "a", MODELS) as a, worker(tmp_path, "b", MODELS) as b:
        answers = []
        async with router_behind(answers) as gateway:
            answers.append(a.address)
            assert await served_by(gateway) == {"a"}

            # One worker on two addresses is one worker.
            answers += [b.address, f"localhost:{b.grpc_port}"]
            await until_workers(gateway, a="READY", b="READY")
            assert await served_by(gateway) == {"a", "b"}

            stream = gateway.generate(greedy(device="a", max_tokens=200), CALLER)
            with held():
                events = [await anext(stream), await anext(stream)]
                answers.remove(a.address)
                await until_workers(gateway, a="DRAINING", b="READY")
                assert await served_by(gateway) == {"b"}
                answers.append(a.address)
                await until_workers(gateway, a="READY", b="READY")
                answers.remove(a.address)
                a.popen.send_signal(signal.SIGTERM)
            done = Streamed(events + [event async for event in stream])
            assert (len(done.ids), done.result.worker) == (200, "a")
            assert (await until_workers(gateway, b="READY")).in_flight == 0
            assert await asyncio.to_thread(a.popen.wait, 60) == 0

            answers.clear()
            assert await served_by(gateway) == {"b"}


@pytest.mark.parametrize(
    ("error", "left"),
    [(socket.EAI_NONAME, []), (socket.EAI_NODATA, []), (socket.EAI_AGAIN, ["a:1"])],
)
async def test_a_name_with_no_address_is_an_empty_answer_and_an_outage_is_none(error, left):
    answers = ["a:1"]
    discovery = Discovery(["fixed:1", "dns:workers.test:1"], resolving_to(answers, error))
    assert await discovery.addresses() == ["fixed:1", "a:1"]
    answers.clear()
    assert await discovery.addresses() == ["fixed:1", *left]


async def test_scorers_behind_a_name_share_the_calls_as_they_come_and_go(tmp_path):
    async def classify():
        link = await scorers.connect()
        await link.ask(link.scorer.Classify, scorer_pb2.ClassifyRequest(text="Hello"))
        return link.address

    async def until_answered_by(*expected):
        async with asyncio.timeout(60):
            while {await classify() for _ in range(30)} != {each.address for each in expected}:
                pass

    a, b = (Process(tmp_path / name, "scorer", laya="off") for name in "ab")
    answers = []
    settings = Settings(scorer="dns:scorers.test:1", dns_interval=0.05)
    scorers = RemoteScorer(settings.scorer, settings, resolving_to(answers, socket.EAI_NONAME))
    with a, b:
        async with AsyncExitStack() as stack:
            stack.push_async_callback(scorers.close)
            with pytest.raises(Unavailable, match=r"scorers\.test:1 has no address"):
                await classify()
            answers += [a.address]
            while scorers.link is None:
                await asyncio.sleep(0.02)
            answers += [b.address]
            await until_answered_by(a, b)
            answers.remove(a.address)
            await until_answered_by(b)

            # DNS still lists a scorer that has ended, and no call goes to it.
            answers += [a.address]
            await until_answered_by(a, b)
            b.popen.terminate()
            await asyncio.to_thread(b.popen.wait, 60)
            assert {await classify() for _ in range(30)} == {a.address}


async def test_the_system_resolver_gives_addresses_with_the_port():
    assert await system_resolver("127.0.0.1", 7) == {"127.0.0.1:7"}


def test_a_terminated_worker_hands_over_its_conversations_and_its_long_reply(tmp_path):
    a, b = worker(tmp_path, "a", MODELS, drain_timeout=4), worker(tmp_path, "b", MODELS)
    with fleet(tmp_path, [a, b]) as router:
        requests = [greedy(f"Story {n}. " * 40, device="a", session=f"s{n}" * n) for n in range(3)]
        results = [router.stub.GenerateOnce(request).result for request in requests]
        endless = greedy(max_tokens=60)
        router.stub.Drain(router_pb2.DrainRequest(worker="b"))
        with held():
            stream = router.stub.Generate(endless)
            begun = until_token(stream)
            router.stub.Drain(router_pb2.DrainRequest(worker="b", undo=True))

            a.popen.send_signal(signal.SIGTERM)
            wait_until(lambda: health(router, "a") == "draining")
            begun += until_token(stream)
        done = Streamed([*begun, *stream])
        assert ([route.worker for route in done.routes], len(done.ids)) == (["a", "b"], 60)
        assert a.popen.wait(60) == 0
        assert router.metric("layaway_router_failovers_total", cause="drained") == 1

        for request, result in zip(requests, results, strict=True):
            request.device = ""
            request.messages.add(role="assistant", content=result.text)
            request.messages.add(role="user", content="Go on.")
            following = router.stub.GenerateOnce(request).result
            assert following.worker == "b"
            assert following.usage.reused_tokens >= result.usage.prompt_tokens


async def test_a_reply_waits_while_its_models_only_worker_is_replaced(tmp_path):
    old, new = worker(tmp_path / "old", "a", MODELS), worker(tmp_path / "new", "a", MODELS)
    with old, new, worker(tmp_path, "other", {"other": scripted()}) as other:
        answers = [other.address, old.address]
        async with router_behind(answers) as gateway:
            stream = gateway.generate(greedy(model="m", max_tokens=100), CALLER)
            with held():
                events = [await anext(stream), await anext(stream)]
                answers.remove(old.address)
                await until_workers(gateway, a="DRAINING", other="READY")
                old.popen.kill()
            await until_workers(gateway, a="DOWN", other="READY")
            answers.append(new.address)
            done = Streamed(events + [event async for event in stream])
            assert ([route.worker for route in done.routes], len(done.ids)) == (["a", "a"], 100)
            await until_workers(gateway, a="READY", other="READY")
