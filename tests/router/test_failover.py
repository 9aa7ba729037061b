"""Replies outlive their workers."""

import json
import os
import signal

import psutil
import pytest

from benchmarks import faults
from layaway.v1 import generation_pb2 as pb
from tests.support.calls import greedy, refused, reply, save
from tests.support.holds import HOLDABLE, held
from tests.support.routing import (
    Streamed,
    child,
    fleet,
    health,
    status,
    streamed,
    summary,
    until_token,
    wait_idle,
    worker,
)
from tests.support.scripted import scripted
from tests.support.stack import Process, wait_until
from tests.support.vocabulary import HERMES

CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Paris"}}\n</tool_call>'
WEATHER = pb.Tool(
    name="weather",
    parameters=json.dumps({"type": "object", "properties": {"city": {"type": "string"}}}),
)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """One worker, so that it is the restarted one that goes on."""
    folder = tmp_path_factory.mktemp("failover")
    template = {"chat_template": HERMES}
    clock = {"chat_template": "{{ strftime_now('%c %z') }}" + HERMES}
    models = {
        "m": scripted(once=str(folder / "once"), step_seconds=0.005, settings=template),
        "dated": scripted("dated", once=str(folder / "once"), step_seconds=0.005, settings=clock),
        "always": scripted("always", step_seconds=0.005),
    }
    with Process(folder, "serve", models=models, stream_interval=0, stall_timeout=2) as server:
        yield server
        wait_idle(server)


def struck_once(server, request):
    """The reply, whose scripted fault comes once, and only after its first token has arrived."""
    (server.folder / "once").unlink(missing_ok=True)
    with held():
        stream = server.stub.Generate(request, timeout=120)
        begun = until_token(stream)
    return Streamed([*begun, *stream])


def test_every_worker_sees_the_time_and_seed_that_the_first_event_gave(server):
    request = greedy("die(20)", model="dated", max_tokens=40, speculation=False, time="")
    moved = struck_once(server, request)
    first = moved.events[0].route
    assert moved.routes[-1].failovers == 1
    assert (first.seed, first.time) == (moved.result.seed, moved.result.time)
    request.time = first.time
    assert streamed(server, request).text == moved.text
    request.time = "2001-12-31T23:59:00-11:00"
    assert streamed(server, request).text != moved.text


def test_timings_cover_every_worker_that_wrote_the_reply(server):
    result = struck_once(server, greedy("die(20)", max_tokens=40, speculation=False)).result
    timings, (died, finished) = result.timings, result.timings.attempts
    assert (died.outcome, finished.outcome) == ("unavailable", "ok")
    assert died.generated_tokens > 0
    assert died.generated_tokens + finished.generated_tokens == 40
    # The time from the first token to the last includes the restart.
    assert timings.decode_seconds > finished.queue_seconds + finished.elapsed_seconds / 2

    last = status(server).decisions[0]
    assert last.generated_tokens == finished.generated_tokens
    assert last.total_seconds > died.elapsed_seconds + finished.elapsed_seconds
    parts = timings.queue_seconds + timings.prefill_seconds + timings.decode_seconds
    assert parts == pytest.approx(last.total_seconds, abs=1e-3)


@pytest.mark.parametrize(
    ("content", "fields", "text"),
    [
        pytest.param("die(20)", {"max_tokens": 40}, None, id="plain text"),
        pytest.param(
            "die(20)", {"max_tokens": 40, "temperature": 1e-3, "seed": 1}, None, id="drawn"
        ),
        pytest.param("say(a🙂b) die(3)", {}, "a🙂b", id="half a character"),
        pytest.param("say(one abSTOP two) die(8)", {"stop": ["STOP"]}, "one ab", id="half a stop"),
        pytest.param("say(one abSTAY) die(8)", {"stop": ["STOP"]}, "one abSTAY", id="a near miss"),
        pytest.param(
            "say([1, 22, 333, 4444]) die(10)",
            {"constraint": {"json_schema": '{"type": "array", "items": {"type": "integer"}}'}},
            "[1, 22, 333, 4444]",
            id="a schema",
        ),
        pytest.param(f"say({CALL}) die(58)", {"tools": [WEATHER]}, "", id="a tool call"),
    ],
)
def test_the_client_sees_one_unbroken_reply(server, content, fields, text):
    request = greedy(content, **{"max_tokens": 200, "speculation": False} | fields)
    broken, whole = struck_once(server, request), streamed(server, request)
    assert [len(broken.routes), len(whole.routes)] == [2, 1]
    assert broken.events[1].HasField("token")
    assert (broken.text, broken.ids) == (whole.text, whole.ids)
    assert (broken.result.text, broken.result.ids) == (whole.text, whole.ids)
    assert broken.result.finish_reason == whole.result.finish_reason
    assert broken.text == text or len(broken.ids) == fields["max_tokens"]
    if request.tools:
        parts = [part for event in broken.events for part in event.token.tool_calls]
        assert json.loads("".join(part.arguments for part in parts)) == {"city": "Paris"}
        assert [part.id for part in parts if part.id] == [broken.result.tool_calls[0].id]


def test_a_request_that_kills_three_workers_is_failed_and_a_bystander_is_not(server):
    restarts = summary(server, "cpu").restarts
    request = greedy(model="always", max_tokens=300)
    bystander = server.stub.Generate(request)
    begun = until_token(bystander)
    with refused("ABORTED", "3 times", "cpu died"):
        reply(server.stub, "die(0)", model="always")
    assert Streamed([*begun, *bystander]).text == streamed(server, request).text
    assert summary(server, "cpu").restarts == restarts + 3


def test_a_worker_that_dies_while_idle_is_started_again(server):
    reply(server.stub)
    pid = child(server, "cpu").pid
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: summary(server, "cpu").pid not in (0, pid))
    assert not psutil.pid_exists(pid)
    assert server.metric("layaway_router_worker_restarts_total", device="cpu") >= 1


def test_a_worker_that_answers_probes_but_hangs_is_replaced(server):
    (server.folder / "once").unlink(missing_ok=True)
    done = streamed(server, greedy("say(all is well) hang(4)"))
    assert (done.text, done.routes[-1].failovers) == ("all is well", 1)


def test_a_worker_that_fails_every_request_is_restarted_with_backoff(tmp_path):
    fault = tmp_path / "fault"
    with Process(tmp_path, "serve", models={"m": scripted(fault_file=str(fault))}) as server:
        reply(server.stub)
        pid = summary(server, "cpu").pid
        fault.write_text("fail")
        with refused("ABORTED", "the script says to fail"):
            reply(server.stub)
        assert "the script says to fail" in summary(server, "cpu").last_error
        assert not psutil.pid_exists(pid)
        fault.unlink()
        assert reply(server.stub).usage.completion_tokens == 12
        assert summary(server, "cpu").last_error == ""


def test_remote_workers_that_fail_freeze_and_die_are_left_and_taken_back(tmp_path):
    fault = tmp_path / "fault"
    a = worker(
        tmp_path, "a", {"m": scripted(step_seconds=0.002, fault_file=str(fault))}, preload=True
    )
    b = worker(tmp_path, "b", {"m": scripted(step_seconds=0.01)}, preload=True)
    request = greedy(max_tokens=150, speculation=False)
    with fleet(tmp_path, [a, b], stall_timeout=2) as router:
        expected = streamed(router, request).text

        def survives(blow):
            wait_until(lambda: health(router, "a") == "ready")
            with held():
                stream = router.stub.Generate(request)
                begun = until_token(stream)
                blow()
            done = Streamed([*begun, *stream])
            assert [route.worker for route in done.routes] == ["a", "b"]
            assert (done.text, done.result.worker) == (expected, "b")
            assert status(router).in_flight == 0

        def recover():
            wait_until(lambda: health(router, "a") == "ready")
            assert reply(router.stub, device="a").worker == "a"
            router.stub.ClearState(pb.ClearStateRequest(all=True))

        survives(lambda: fault.write_text("fail"))
        fault.unlink()
        recover()
        survives(lambda: a.popen.send_signal(signal.SIGSTOP))
        assert "silent" in summary(router, "a").last_error
        a.popen.send_signal(signal.SIGCONT)
        wait_until(lambda: health(router, "a") == "ready")
        assert summary(router, "a").last_error == ""
        recover()
        survives(lambda: a.stop(signal.SIGKILL))
        a.start()
        recover()
        assert router.metric("layaway_router_failovers_total", cause="died") == 2


def occupy(full):
    """Takes the only place on a worker, behind the router's back."""
    stream = full.stub.Generate(greedy(max_tokens=1000))
    until_token(stream)
    return stream


def overloads(full):
    return full.metric("layaway_worker_requests_total", outcome="resource_exhausted")


def test_a_reply_that_lost_its_worker_waits_for_one_that_is_full(tmp_path):
    """The rule has `full` refuse the request once before it begins, too."""
    full = worker(tmp_path, "full", {"m": scripted(step_seconds=0.03)}, max_waiting=1)
    dying = worker(tmp_path, "dying", {"m": scripted(step_seconds=0.03)})
    with fleet(tmp_path, [full, dying], rules=[{"device": "full"}]) as router:
        for each in (full, dying):
            expected = reply(each.stub, max_tokens=60, activate=True).text
        occupant = occupy(full)
        with held():
            stream = router.stub.Generate(greedy(max_tokens=60, speculation=False))
            begun = until_token(stream)
            assert overloads(full) == 1
            dying.stop(signal.SIGKILL)
        wait_until(lambda: overloads(full) >= 2)
        occupant.cancel()
        done = Streamed([*begun, *stream])
    assert (done.text, done.result.worker) == (expected, "full")


def test_a_reply_that_lost_its_worker_passes_a_full_one_for_a_free_one(tmp_path):
    models = {"m": scripted(step_seconds=0.03)}
    full = worker(tmp_path, "full", models, preload=True, max_waiting=1)
    others = {name: worker(tmp_path, name, models, preload=True) for name in "ab"}
    with fleet(tmp_path, [full, *others.values()], rules=[{"device": "full"}]) as router:
        occupant = occupy(full)
        with held():
            stream = router.stub.Generate(greedy(max_tokens=60))
            begun = until_token(stream)
            others.pop(Streamed(begun).routes[-1].worker).stop(signal.SIGKILL)
        assert [Streamed(list(stream)).result.worker] == list(others)
        assert overloads(full) == 2
        occupant.cancel()


def test_saving_a_session_whose_worker_is_down_says_so_and_gives_no_older_copy(tmp_path):
    a, b = (worker(tmp_path, name, {"m": scripted()}) for name in "ab")
    with fleet(tmp_path, [a, b]) as router:
        reply(router.stub, "A long opening. " * 20, session="s", device="a")
        reply(b.stub, "A long opening. ", session="s")
        # Any ClearState returns with the router's view of every worker up to date.
        router.stub.ClearState(pb.ClearStateRequest(session="another"))
        a.stop(signal.SIGKILL)
        wait_until(lambda: not summary(router, "a").pid)
        with refused("UNAVAILABLE", "worker a is down"):
            save(router.stub, "m", "s")
        with refused("NOT_FOUND"):
            save(router.stub, "m", "another")


def test_no_reply_is_lost_or_altered_by_kills_and_freezes_under_load(tmp_path):
    tally = faults.run(tmp_path, kills=4, freezes=1)
    assert (tally.kills, tally.freezes) == (4, 1)
    assert tally.resumed >= 3
    assert (tally.lost, tally.altered, tally.in_flight_after) == (0, 0, 0)


def test_a_real_model_goes_on_with_valid_json_after_a_kill(tmp_path, smol):
    schema = {
        "type": "object",
        "properties": {name: {"type": "string", "maxLength": 60} for name in ("city", "a", "b")},
        "required": ["city", "a", "b"],
        "additionalProperties": False,
    }
    request = greedy(
        "Describe the capital of France as JSON.",
        max_tokens=200,
        constraint={"json_schema": json.dumps(schema)},
    )
    with Process(tmp_path, "serve", smol, ctx=512, threads=1, **HOLDABLE) as server:
        with held():
            stream = server.stub.Generate(request)
            begun = until_token(stream)
            child(server, "cpu").kill()
        done = Streamed([*begun, *stream])
    assert done.routes[-1].failovers == 1
    assert done.text == done.result.text
    assert list(json.loads(done.text)) == ["city", "a", "b"]
