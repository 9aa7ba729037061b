"""What hangs is given up, and what was only suspended is not. The processes are real."""

import time
from pathlib import Path

import psutil
import pytest

from layaway.v1.generation_pb2 import ApplyTemplateRequest
from tests.support.calls import greedy, refused, reply
from tests.support.holds import held
from tests.support.routing import Streamed, child, streamed, summary, until_token, wait_idle
from tests.support.scripted import scripted
from tests.support.stack import Process, wait_until

# With a stall_timeout of 2, a step may stand still for about 3 s, and a load for 8.
IMPATIENT = """
import sys
from layaway.cli.main import main
from layaway.router.fleet import stalls
stalls._STEP_PATIENCE, stalls._LOAD_PATIENCE = 1.5, 4
del sys.argv[0]
main()
"""
LOOPS_ON_REQUEST = """
{% for message in messages %}{{ message.content }}{% if message.content == "loop" %}
{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}
{% endif %}{% endfor %}
"""
REQUEST = greedy(model="m", max_tokens=150, speculation=False)


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hangs")
    models = {
        "m": scripted(step_seconds=0.005, step_gate=str(folder / "steps")),
        "loops": scripted("loops", settings={"chat_template": LOOPS_ON_REQUEST}),
        **{name: scripted(name, load_gate=str(folder / name)) for name in ("stuck", "beside")},
    }
    server = Process(folder, "serve", models=models, device=["cpu"], stall_timeout=2)
    server.launcher = [Path(server.command[0]).with_name("python"), "-c", IMPATIENT]
    with server:
        yield server


@pytest.fixture
def server(running):
    (running.folder / "steps").touch()
    running.expected = streamed(running, REQUEST).text
    yield running
    wait_idle(running)


def stop_in_a_step(server):
    """Returns a function that lets steps go on, reads the rest of the reply, and checks it."""
    with held():
        stream = server.stub.Generate(REQUEST, timeout=60)
        begun = until_token(stream)
        (server.folder / "steps").unlink()

    def finish():
        (server.folder / "steps").touch()
        done = Streamed([*begun, *stream])
        assert done.text == server.expected
        return done

    return finish


def error_of(server, model):
    return next(each for each in summary(server, "cpu").models if each.name == model).last_error


def test_nobody_is_blamed_when_the_router_and_its_worker_are_suspended(server):
    worker, finish = child(server, "cpu"), stop_in_a_step(server)
    both = (psutil.Process(server.pid), worker)
    time.sleep(0.1)
    for each in both:
        each.suspend()
    time.sleep(4)
    for each in both:
        each.resume()
    time.sleep(1.2)  # The next status shows a step that has taken longer than the limit.
    assert finish().routes[-1].failovers == 0
    assert child(server, "cpu") == worker


def test_a_load_that_hangs_is_given_up_and_charged_to_its_model(server):
    worker = child(server, "cpu")
    waiting = server.stub.GenerateOnce.future(greedy(model="stuck"), timeout=60)
    wait_until(lambda: not worker.is_running(), what="the load to be given up")
    assert "loading stuck has made no progress" in error_of(server, "stuck")
    assert error_of(server, "m") == ""
    (server.folder / "stuck").touch()
    assert waiting.result().result.text


def test_a_step_that_hangs_is_noticed_while_another_model_loads(server):
    worker, finish = child(server, "cpu"), stop_in_a_step(server)
    waiting = server.stub.GenerateOnce.future(greedy(model="beside"), timeout=60)
    wait_until(lambda: not worker.is_running(), what="the hang to be noticed")
    assert "a step has made no progress" in server.log
    assert error_of(server, "beside") == ""
    (server.folder / "beside").touch()
    assert finish().routes[-1].failovers == 1
    assert waiting.result().result.text


def test_a_template_that_loops_fails_its_request_and_spares_the_worker(server):
    """It only renders, since a busy machine could take longer than the shortened step limit."""
    worker = child(server, "cpu")
    request = ApplyTemplateRequest(model="loops", messages=greedy("loop").messages)
    with refused("FAILED_PRECONDITION", "template"):
        server.stub.ApplyTemplate(request, timeout=60)
    assert reply(server.stub, model="m").text
    assert child(server, "cpu") == worker
