"""One bad model, worker or link doesn't hurt the others."""

import signal
from contextlib import ExitStack

import httpx2
import pytest

from layaway.v1 import generation_pb2 as pb
from tests.support.calls import greedy, refused, reply, save
from tests.support.ggufs import write_llama
from tests.support.holds import held
from tests.support.routing import fleet, health, streamed, summary, until_token, worker
from tests.support.scripted import scripted
from tests.support.slow_link import SlowLink
from tests.support.stack import Process, wait_until


def error_of(router, name, model):
    return next(each for each in summary(router, name).models if each.name == model).last_error


def test_a_load_that_kills_its_worker_is_charged_to_that_model(tmp_path):
    models = {
        "healthy": scripted(step_seconds=0.01),
        "huge": scripted("huge", load_seconds=0.2, load_fault="die"),
    }
    with Process(tmp_path, "serve", models=models) as server:
        with held():
            running = server.stub.Generate(greedy(model="healthy", max_tokens=150))
            until_token(running)
            for _ in range(3):
                with refused("FAILED_PRECONDITION", "huge on cpu", "while it loaded this model"):
                    reply(server.stub, model="huge")
        assert list(running)[-1].result.usage.completion_tokens == 150
        assert summary(server, "cpu").restarts == 2
        assert "may not fit in memory" in error_of(server, "cpu", "huge")
        assert error_of(server, "cpu", "healthy") == ""


def test_a_step_that_computes_is_not_taken_for_a_hang_however_wrong_the_speed(tmp_path):
    """The limit is 12 s, and the speed on disk is that of a model whose steps take no time."""
    with Process(tmp_path, "serve", models={"m": scripted()}) as server:
        reply(server.stub)
    models = {"m": scripted(token_seconds=0.0075, burns=True, settings={"batch": 2048})}
    with Process(tmp_path, "serve", models=models, stall_timeout=2) as server:
        assert reply(server.stub, "x" * 1900, max_tokens=1).usage.completion_tokens == 1
        assert summary(server, "cpu").restarts == 0


def test_different_models_under_one_name_are_never_mixed(tmp_path):
    workers = [
        worker(tmp_path, "q8", {"m": scripted("q8", shape="small", step_seconds=0.01)}),
        worker(tmp_path, "stray", {"m": scripted("other", shape="large")}),
        worker(tmp_path, "q4", {"m": scripted("q4", shape="small", step_seconds=0.01)}),
    ]
    with fleet(tmp_path, workers, policy="round-robin") as router:
        assert {reply(router.stub).worker for _ in range(6)} == {"q8", "q4"}
        assert "another model (large)" in error_of(router, "stray", "m")
        assert "m on stray gets no requests" in router.log
        assert router.metric("layaway_router_mismatched_replicas", model="m") == 1

        # ClearState says which worker it couldn't reach, and clears the others.
        reply(router.stub, session="s", device="q4")
        workers[0].popen.send_signal(signal.SIGKILL)
        wait_until(lambda: health(router, "q8") == "down")
        with refused("UNAVAILABLE", "1 conversations were cleared", "may be left on q8"):
            router.stub.ClearState(pb.ClearStateRequest(session="s"))


def test_quantizations_share_a_shape_and_other_models_do_not(tmp_path, smol):
    from layaway.worker.backends.llama.weights import Weights

    def shape(path):
        return Weights(path, vocabulary_only=True).shape()

    assert shape(smol).startswith("llama, 30 layers of 576, 49152 tokens")
    one, two = (write_llama(tmp_path / f"{seed}.gguf", seed=seed) for seed in (1, 2))
    assert shape(one) == shape(two) != shape(smol)


@pytest.fixture
def behind_a_slow_link(tmp_path):
    """A router, with the worker `far` at 500 kB/s, and `near`."""
    models = {"m": scripted(token_bytes=2500, token_seconds=0.001, slots=1, step_seconds=0.01)}
    with ExitStack() as stack:
        far, near = (stack.enter_context(worker(tmp_path, n, models)) for n in ("far", "near"))
        link = stack.enter_context(SlowLink(far.grpc_port, 500_000))
        addresses = [link.address, near.address]
        yield stack.enter_context(Process(tmp_path, "router", worker=addresses, stall_timeout=2))


def test_a_slow_link_costs_neither_the_worker_nor_a_second_slow_transfer(behind_a_slow_link):
    router, story = behind_a_slow_link, "x" * 1400
    first = reply(router.stub, story, session="s", device="far")
    assert len(save(router.stub, "m", "s")) > 3_500_000
    assert (summary(router, "far").restarts, health(router, "far")) == (0, "ready")

    def next_turn(question):
        request = greedy(story, device="near")
        request.messages.add(role="assistant", content=first.text)
        request.messages.add(role="user", content=question)
        return request

    reply(router.stub, device="near")
    wait_until(lambda: router.stub.Route(next_turn("And?")).route.moved_from == "far")
    assert streamed(router, next_turn("And?")).result.usage.reused_tokens < 100
    assert router.metric("layaway_router_migrations_total") == 0
    router.stub.ClearState(pb.ClearStateRequest(prefixes=True))
    assert router.stub.Route(next_turn("So?")).route.moved_from == ""


def test_serve_is_unready_with_the_reason_until_it_has_a_model(tmp_path):
    path = tmp_path / "late.gguf"
    server = Process(tmp_path, "serve", path).start(wait=False)

    def readiness():
        try:
            return httpx2.get(f"{server.url}/health")
        except httpx2.TransportError:
            return httpx2.Response(502)

    try:
        wait_until(lambda: "late.gguf" in readiness().text)
        assert readiness().status_code == 503
        with refused("NOT_FOUND", "late.gguf"):
            reply(server.stub)
        assert "not ready" in server.log
        assert server.log.count("stays COLD") == 1
        write_llama(tmp_path / "whole.gguf").rename(path)
        wait_until(lambda: readiness().status_code == 200)
        assert reply(server.stub).usage.completion_tokens
        wait_until(lambda: f"the console is at {server.url}" in server.log)
    finally:
        server.stop()
