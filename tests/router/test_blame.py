"""What the router concludes from its workers' statuses, with no process behind them."""

import asyncio
from contextlib import asynccontextmanager
from types import SimpleNamespace

import grpc
import pytest

from layaway.router.fleet.link import ROUTER
from layaway.router.fleet.load_failures import LoadFailures
from layaway.router.fleet.stalls import StallDetector
from layaway.router.kv import drain, planned
from layaway.router.scheduling.cost_model import PlannedTransfer
from layaway.router.server import Router
from layaway.shared.errors import Unavailable
from layaway.shared.settings import Settings
from layaway.v1 import generation_pb2, router_pb2, worker_pb2_grpc
from layaway.v1 import worker_pb2 as pb
from tests.support.routing import request, view

ACTIVE = pb.MODEL_STATE_ACTIVE


class FakeWorker(worker_pb2_grpc.WorkerServiceServicer):
    """Reports whatever `status` holds."""

    def __init__(self, name, *models, **status):
        self.status = pb.WorkerStatus(name=name, instance=name, pid=1, models=models, **status)
        self.answers = True
        self.clear_error = None

    async def WatchStatus(self, request, context):
        while self.answers:
            yield self.status
            await asyncio.sleep(0.01)
        await context.abort(grpc.StatusCode.UNAVAILABLE, "cut off")

    async def GetInfo(self, request, context):
        return self.status

    async def ClearState(self, request, context):
        if self.clear_error:
            await context.abort(self.clear_error, "the model's file is gone")
        return generation_pb2.ClearStateResponse(cleared=1)


@asynccontextmanager
async def router_of(*workers):
    """Yields the router, and the list of addresses that its DNS name resolves to."""
    servers = [grpc.aio.server() for _ in workers]
    addresses = []
    for server, worker in zip(servers, workers, strict=True):
        worker_pb2_grpc.add_WorkerServiceServicer_to_server(worker, server)
        addresses.append(f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}")
        await server.start()

    async def resolver(name, port):
        return list(addresses)

    router = Router(Settings(worker=["dns:workers.test:1"], dns_interval=0.05), resolver=resolver)
    try:
        await router.start()
        await until(lambda: all(each.tried.is_set() for each in router._fleet.workers))
        yield router, addresses
    finally:
        await router.close()
        await asyncio.gather(*(server.stop(0) for server in servers))


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.01)


def model(shape="small", **fields):
    return pb.ModelStatus(name="m", format="gguf", shape=shape, **fields)


def left_out(router):
    return {each.name for each in router._fleet.workers if each.view.stats["m"].mismatch}


async def test_a_step_that_hangs_is_not_charged_to_the_load_that_waits_behind_it():
    hung = model(state=ACTIVE, work=[pb.Work(running=True)])
    fake = FakeWorker("a", hung, pb.ModelStatus(name="other", loading=True), step_seconds=9)
    async with router_of(fake) as (router, _):
        worker, detector = router._fleet.named("a"), StallDetector(2)
        for _ in range(14):
            detector.hear(worker.status)
            stall = detector.tick(1, [])
        link = worker.link
        worker._stalled(link, stall)
        assert "a step has made no progress" in link.cut_reason
        assert (link.fatal_load, worker.view.stats["other"].load_failure) == ("", "")


async def test_a_model_that_has_run_gets_three_tries_before_its_speed_is_reported():
    worker = view("a")
    failures = LoadFailures(worker, lambda: None)
    failures.loaded("m")
    blocked = []
    for _ in range(3):
        failures.charge(pb.WorkerStatus(models=[{"name": "m", "loading": True}]), "killed")
        blocked.append(worker.stats["m"].blocked)
    assert blocked == [False, False, True]


async def test_a_worker_that_waits_for_a_slow_transfer_has_not_stalled(monkeypatch):
    detector, sent, during = StallDetector(2), request(), []

    def stalls_in(seconds):
        for _ in range(seconds):
            detector.hear(pb.WorkerStatus(models=[model(state=ACTIVE)]))
            stall = detector.tick(1, [sent])
        return stall is not None

    async def slow_transfer(*_):
        during.append(stalls_in(100))

    monkeypatch.setattr(planned, "transfer", slow_transfer)
    async with router_of(FakeWorker("source", model())) as (router, _):
        plan = PlannedTransfer(router._fleet.named("source").view, 1, 10**9, 500)
        chosen = SimpleNamespace(transfer=plan, worker=plan.source, start=0, wait=0, prefill=100)
        sent.placement = SimpleNamespace(chosen=chosen)
        await planned.prefetch(router._fleet, sent, None)
    assert during == [False]
    assert stalls_in(14)


async def test_a_restart_does_not_hand_a_name_to_another_model():
    fakes = {"a": FakeWorker("a", model("small")), "b": FakeWorker("b", model("large"))}
    async with router_of(*fakes.values()) as (router, _):
        (stray,) = left_out(router)
        (serving,) = fakes.keys() - {stray}
        fakes[serving].status.models[0].CopyFrom(pb.ModelStatus(name="m", loading=True))
        await until(lambda: router._fleet.named(serving).model("m").loading)
        assert left_out(router) == {stray}


async def test_a_rollout_can_replace_the_model_behind_a_name():
    fakes = [FakeWorker(name, model(name[:3])) for name in ("old1", "old2", "new")]
    async with router_of(*fakes) as (router, addresses):
        assert left_out(router) == {"new"}
        del addresses[:2]
        await until(lambda: left_out(router) == {"old1", "old2"})


async def test_clearing_a_model_names_a_worker_that_has_never_answered():
    silent = FakeWorker("b", model())
    silent.answers = False
    async with router_of(FakeWorker("a", model()), silent) as (router, addresses):
        with pytest.raises(Unavailable, match=f"1 conversations .* left on {addresses[1]}"):
            await clear(router)


async def test_clearing_a_model_whose_file_is_gone_is_no_success():
    fake = FakeWorker("a", model())
    fake.clear_error = grpc.StatusCode.NOT_FOUND
    async with router_of(fake) as (router, _):
        with pytest.raises(Unavailable, match=r"left on a \(the model's file is gone"):
            await clear(router)


async def test_a_second_address_of_a_worker_is_never_taken_for_one_that_is_cut_off(monkeypatch):
    monkeypatch.setattr("layaway.router.fleet.remote._REDIAL_DUPLICATE", 0)
    fake = FakeWorker("a", model())
    async with router_of(fake, fake) as (router, _):
        for _ in range(10):
            assert (await clear(router)).cleared == 1


async def test_a_drain_passes_over_a_worker_that_can_hold_no_state(monkeypatch):
    targets = []

    async def transfer(model, conversation, source, target, cause):
        targets.append(target.address)

    monkeypatch.setattr(drain, "transfer", transfer)
    ours = {"fingerprint": "f", "capabilities": [pb.CAPABILITY_KV_CACHE]}
    leaving = FakeWorker("leaving", model(conversations=[pb.Conversation(id=1)], **ours))
    upstream = FakeWorker("upstream", model(state=ACTIVE, capabilities=[pb.CAPABILITY_STREAMING]))
    async with router_of(leaving, upstream, FakeWorker("b", model(**ours))) as (router, addresses):
        await router.gateway.operations.drain(router_pb2.DrainRequest(worker="leaving"), ROUTER)
    assert targets == [addresses[2]]


async def test_the_status_cuts_a_workers_long_account_of_its_outage():
    async with router_of(FakeWorker("a", model(), outage="x" * 100_000)) as (router, _):
        (worker,) = (await router.gateway.status(router_pb2.GetStatusRequest(), ROUTER)).workers
    assert worker.last_error == worker.outages[0].cause == "x" * 500


async def clear(router):
    request = generation_pb2.ClearStateRequest(model="m", session="s")
    return await router.gateway.sessions.clear(request, ROUTER)
