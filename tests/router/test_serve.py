"""`layaway serve` and its children."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress

import httpx2
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from layaway.router.fleet import supervisor
from layaway.router.fleet.spawning import SpareProcess
from layaway.shared.settings import Settings
from layaway.v1 import generation_pb2 as pb
from layaway.v1 import router_pb2
from tests.support.calls import greedy, refused, reply, save, together
from tests.support.holds import held
from tests.support.keyed import http
from tests.support.routing import PINNED, Streamed, child, health, status, summary, until_token
from tests.support.scripted import scripted
from tests.support.stack import ROOT, Process, wait_until

MODELS = {"m": scripted(step_seconds=0.005)}


def children(server):
    return psutil.Process(server.pid).children(recursive=True)


def gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def is_listening(server):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", server.http_port)) == 0


def test_a_worker_starts_once_when_first_picked_and_blocks_no_other(tmp_path):
    models = MODELS | {"heavy": scripted("heavy", load_seconds=600, settings={"devices": [PINNED]})}
    with Process(tmp_path, "serve", models=models, device=[PINNED, "cpu"]) as server:
        (spare,) = children(server)
        assert not any(each.HasField("pid") for each in status(server).workers)

        results = together(server.stub, [greedy(device=PINNED) for _ in range(8)])
        assert {result.worker for result in results} == {PINNED}
        assert [each.pid for each in children(server)] == [summary(server, PINNED).pid]
        assert summary(server, PINNED).pid == spare.pid

        loading = server.stub.GenerateOnce.future(greedy(model="heavy"))
        wait_until(lambda: summary(server, PINNED).models[1].loading)
        assert reply(server.stub, device="cpu").worker == "cpu"
        assert not loading.done()

        text = httpx2.get(f"{server.url}/metrics").text
        names = [family.name for family in text_string_to_metric_families(text)]
        assert len(names) == len(set(names))
        assert server.metric("layaway_worker_model_state", child="cpu", state="active") == 1
        assert server.metric("layaway_router_time_to_first_token_seconds_count", model="m") == 9

        family = children(server)
        family[0].suspend()
        server.stop(signal.SIGKILL)
        wait_until(lambda: all(map(gone, family)), what="the children to end")


def test_a_spare_process_that_died_costs_no_request(tmp_path):
    with Process(tmp_path, "serve", models=MODELS) as server:
        (spare,) = children(server)
        spare.kill()
        wait_until(lambda: gone(spare))
        assert reply(server.stub).usage.completion_tokens == 12
        assert summary(server, "cpu").restarts == 0
        assert not spare.is_running()


async def test_a_spare_process_that_no_worker_needs_is_ended(monkeypatch):
    monkeypatch.setattr(supervisor, "_SPARE_SECONDS", 0)
    spare, before = SpareProcess(), set(psutil.Process().children())
    spare.start()
    (process,) = set(psutil.Process().children()) - before
    supervisor.Supervisor(Settings(), [], spare)
    await asyncio.to_thread(wait_until, lambda: not process.is_running())
    assert spare.take() is None


def test_a_spare_process_leaves_llama_cpp_until_its_threads_are_set():
    code = "import sys, layaway.worker.__main__; sys.exit('llama_cpp' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], stdin=subprocess.DEVNULL, check=True)


@pytest.mark.parametrize("flag", ["--help", "--no-such-flag", "--slots=0", "--device=nowhere"])
def test_a_serve_that_never_starts_leaves_no_process(tmp_path, flag):
    command = Process(tmp_path, "serve", flag, models=MODELS).command
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as serve:
        assert serve.wait(60) == (0 if flag == "--help" else 2)
        # A child would have inherited the pipe, which then wouldn't be at its end.
        os.set_blocking(serve.stderr.fileno(), False)
        assert b"Traceback" not in (serve.stderr.read() or b"")
        assert serve.stderr.read() == b""


def test_a_spare_process_ends_when_the_router_is_killed(tmp_path):
    with Process(tmp_path, "serve", models=MODELS) as server:
        (spare,) = children(server)
        server.stop(signal.SIGKILL)
        wait_until(lambda: gone(spare), what="the spare process to end")


def test_an_empty_worker_exits_and_its_state_is_still_there(tmp_path):
    def wait_for_exit():
        wait_until(lambda: not children(server) and health(server, "cpu") == "stopped")

    with Process(tmp_path, "serve", models=MODELS, idle_unload=0.2) as server:
        first = reply(server.stub, "A long opening. " * 20, session="s")
        wait_for_exit()
        stopped = summary(server, "cpu")
        assert (stopped.restarts, stopped.last_error) == (0, "")
        assert stopped.models[0].speed.step_seconds > 0
        request = greedy("A long opening. " * 20, session="s")
        server.stub.Unload(router_pb2.WorkerModelRequest())
        assert not children(server)

        assert save(server.stub, "m", "s")
        again = server.stub.GenerateOnce(request)
        assert again.route.candidates[0].cached_tokens > 50
        assert again.result.usage.reused_tokens >= first.usage.prompt_tokens - 1
        wait_for_exit()
        assert server.stub.ClearState(pb.ClearStateRequest(all=True)).cleared == 1
        assert not list(tmp_path.rglob("*.state"))


@pytest.mark.parametrize("blow", [signal.SIGTERM, signal.SIGINT])
def test_on_a_signal_it_turns_unready_finishes_its_stream_and_leaves_no_child(tmp_path, blow):
    server = Process(tmp_path, "serve", models=MODELS, preload=True, drain_delay=2).start()
    try:
        family = children(server)
        with held():
            stream = server.stub.Generate(greedy(max_tokens=150))
            begun = until_token(stream)
            server.popen.send_signal(blow)
            wait_until(lambda: http(server, "GET", "/health").status_code == 503)
            wait_until(lambda: not is_listening(server))
        done = Streamed([*begun, *stream])
        assert (len(done.ids), len(done.routes)) == (150, 1)
        assert server.popen.wait(60) == 0
        assert family and all(map(gone, family))
        assert "Traceback" not in server.log
    finally:
        server.stop(signal.SIGKILL)


def test_workers_come_and_go_beside_an_open_stream_with_no_hang_or_leak(tmp_path):
    """The rounds are few to keep the suite short; `benchmarks/faults.py` restarts 1,100 times."""
    with Process(
        tmp_path,
        "serve",
        models={"m": scripted(ctx=100_000, step_seconds=0.02)},
        device=[PINNED, "cpu"],
    ) as server:
        stream = server.stub.Generate(greedy(device=PINNED, max_tokens=-1))
        until_token(stream)
        descriptors = []
        for _ in range(3):
            reply(server.stub, device="cpu", max_tokens=1)
            descriptors.append(psutil.Process(server.pid).num_fds())
            child(server, "cpu").terminate()
            wait_until(lambda: len(children(server)) == 1)
        assert descriptors[-1] <= descriptors[0] + 1
        assert summary(server, "cpu").restarts == 0
        assert next(stream).HasField("token")
        stream.cancel()


def test_a_broken_model_or_worker_gets_a_clear_error_and_the_rest_serve_on(tmp_path):
    (tmp_path / "junk.gguf").write_bytes(b"not a model")
    models = MODELS | {"junk": {"source": str(tmp_path / "junk.gguf")}}
    with Process(tmp_path, "serve", models=models) as server:
        with refused("FAILED_PRECONDITION", "junk.gguf"):
            reply(server.stub, model="junk")
        assert reply(server.stub, model="m").usage.completion_tokens == 12
        assert summary(server, "cpu").restarts == 0
    with Process(tmp_path, "serve", models=MODELS, before_load=["nowhere:hook"]) as server:
        with refused("FAILED_PRECONDITION", "worker cpu can't start", "nowhere"):
            reply(server.stub)
        assert not children(server)


def test_a_worker_that_was_short_of_memory_is_asked_again_once_it_has_exited(tmp_path):
    settings = {"models": {"m": scripted(weight_bytes=2 << 20)}, "memory_budget": 1 << 20}
    with Process(tmp_path, "serve", idle_unload=0.2, **settings) as server:
        for _ in range(2):
            # These are the worker's words, so each request has started it.
            with refused("FAILED_PRECONDITION", "raise --memory-budget"):
                reply(server.stub)
            wait_until(lambda: not children(server) and health(server, "cpu") == "stopped")


def test_a_child_starts_though_a_library_prints_as_it_is_imported(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('a banner', flush=True)")
    env = {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"}
    with Process(tmp_path, "serve", models=MODELS, env=env) as server:
        assert reply(server.stub).usage.completion_tokens == 12


def test_after_a_restart_a_sessions_latest_turn_is_saved_and_not_an_older_copy(tmp_path):
    opening = "A long opening. " * 20
    for device, text in ((PINNED, opening), ("cpu", opening * 2)):
        with Process(tmp_path, "serve", models=MODELS, device=[device]) as server:
            reply(server.stub, text, session="s")
            latest = save(server.stub, "m", "s")
    with Process(tmp_path, "serve", models=MODELS, device=[PINNED, "cpu"]) as server:
        assert len(save(server.stub, "m", "s")) == len(latest)
