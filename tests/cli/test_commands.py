import json
import socket
import subprocess
import sys

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from layaway.cli.commands import app
from layaway.cli.tables import print_status
from layaway.cli.terminal import printable
from layaway.client import Client
from layaway.shared.proto_json import to_plain
from layaway.v1 import router_pb2
from tests.support.scripted import scripted
from tests.support.stack import LAYAWAY, Process, toml, wait_until

ANY_PORTS = ("--grpc-port=0", "--http-port=0")

WITH_BASE_PACKAGES_ONLY = """
import sys
for name in ("numpy", "llama_cpp", "starlette", "uvicorn", "uvloop", "prometheus_client", "httpx2",
             "grpc_health", "grpc_reflection", "psutil", "huggingface_hub", "filelock"):
    sys.modules[name] = None
from layaway.cli.main import main
main()
"""


@pytest.mark.parametrize("command", [*get_command(app).commands, "scorer train", "scorer eval"])
def test_every_command_has_help(command):
    result = CliRunner().invoke(app, [*command.split(), "--help"])
    assert result.exit_code == 0
    assert "Usage" in result.output


def test_models_changes_a_state_and_status_shows_it(layaway):
    assert layaway("models", "activate", "toy").stdout == "toy is active\n"
    [worker] = json.loads(layaway("status", "--json").stdout)["workers"]
    assert (worker["name"], worker["device"], worker["in_flight"]) == ("cpu", "cpu", 0)
    assert worker["pid"] > 0
    assert (worker["models"][0]["name"], worker["models"][0]["state"]) == ("toy", "active")
    assert layaway("models", "unload", "toy").stdout == "toy is cold on cpu\n"
    assert layaway("models").stdout.splitlines()[1].split()[:2] == ["toy", "cold"]


@pytest.mark.parametrize(
    ("figures", "cells"),
    [
        ({"total_seconds": 7, "generated_tokens": 4}, ["4", "7.0", "s"]),
        ({}, ["18", "0.1", "s"]),
    ],
    ids=["after queueing and a failover", "from an older router"],
)
def test_status_shows_a_requests_whole_time_and_the_workers_own_tokens(capsys, figures, cells):
    decision = router_pb2.RoutingDecision(
        route={"worker": "cpu"}, outcome="ok", elapsed_seconds=0.1, completion_tokens=18, **figures
    )
    print_status(to_plain(router_pb2.RouterStatus(decisions=[decision])))
    assert capsys.readouterr().out.split()[-4:] == ["ok", *cells]


def test_watching_prints_a_table_again_and_again(environment):
    command = [LAYAWAY, "status", "--watch"]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as watch:
        rows = (line for line in watch.stdout if "[bold]slow" in line)
        try:
            assert next(rows) and next(rows)
        finally:
            watch.kill()


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (("chat", "--model=absent", "Hi"), 1, "absent"),
        (("chat", "--temperature=-1", "Hi"), 2, "temperature"),
        (("chat", "--resume=absent.json"), 2, "can't read absent.json"),
        (("status", "--api-key=wrong"), 4, "--api-key"),
        (("serve", "--polcy=laya"), 2, "--policy"),
        (("worker", "m.gguf", "--ctx=3", *ANY_PORTS), 2, "ctx"),
        (("serve", "m.gguf", "--device=cuda99", *ANY_PORTS), 2, "cuda99"),
        (("route", "--laya=off", "--state=-"), 2, "line 1"),
    ],
)
def test_an_error_is_one_line_and_an_exit_code(layaway, arguments, code, message):
    [line] = layaway(*arguments, code=code, input="not JSON").stderr.splitlines()
    assert line.startswith("error: ")
    assert message in line


@pytest.mark.parametrize("command", [["status"], ["chat", "Hi"]])
def test_a_failed_handshake_is_one_line_too(layaway, command):
    [line] = layaway(*command, "--tls", code=3).stderr.splitlines()
    assert "TLS failed" in line


def test_with_no_server_it_says_how_to_start_one(layaway):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        assert "layaway serve" in layaway("status", "--address", address, code=3).stderr


def test_the_base_install_can_chat_and_names_the_extra_for_the_rest(environment):
    def run(*arguments):
        command = [sys.executable, "-c", WITH_BASE_PACKAGES_ONLY, *arguments]
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)

    assert run("chat", "say(x)").stdout == "x\n"
    assert "toy" in run("status").stdout
    assert "pip install '.[router]'" in run("router", *ANY_PORTS).stderr


def test_route_answers_a_line_for_each_line(layaway):
    texts = ["Write a Python function that reverses a list.", "word " * 400]
    lines = "".join(f"{json.dumps(text)}\n" for text in texts)
    done = layaway("route", "--laya=off", "--devices=cuda0,cpu", "--json", "--state=-", input=lines)
    answers = [json.loads(line) for line in done.stdout.splitlines()]
    assert [answer["class"] for answer in answers] == ["code", "long_doc"]
    assert answers[0].keys() == {"device", "class", "confidence", "source"}


def test_route_and_serve_refuse_a_rule_with_an_unknown_class_alike(layaway, tmp_path):
    rule = {"class": "CODE", "device": "cpu"}
    (tmp_path / "rules.toml").write_text(toml({"models": {"toy": scripted()}, "rules": [rule]}))
    route = layaway("route", "--config=rules.toml", "--laya=off", "--state=Hi", code=2)
    serve = layaway("serve", "--config=rules.toml", "--device=cpu", *ANY_PORTS, code=2)
    assert "there is no class 'CODE'; the classes are code, prose" in route.stderr
    assert route.stderr == serve.stderr


def test_route_takes_text_that_is_not_valid_unicode(layaway):
    for state in ("caf\udce9", "-"):
        done = layaway("route", "--laya=off", "--state", state, input='"cut \\ud83d"')
        assert done.stdout.startswith("cpu: ")


def test_devices_lists_the_cpu_and_pull_prints_a_path(layaway, tiny_llama):
    assert "cpu" in [line.split()[0] for line in layaway("devices").stdout.splitlines()]
    assert layaway("pull", tiny_llama).stdout.splitlines()[-1] == str(tiny_llama)


def test_serve_reports_a_missing_model_and_serves_the_rest_over_tls(layaway, tmp_path):
    certificate, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=router"
    subprocess.run([*make.split(), "-out", certificate, "-keyout", key], check=True)
    flags = ("./absent.gguf", "--device=cpu", "--tls-cert", certificate, "--tls-key", key)
    server = Process(tmp_path, "serve", *flags, models={"toy": scripted()})
    server.start(wait=False)
    try:
        wait_until(lambda: "listening" in server.log or server.popen.poll())
        assert "absent.gguf" in server.log
        with Client(server.address, tls_ca=certificate, tls_server_name="router") as client:
            assert not client.status().workers[0].HasField("pid")
        secure = ("--address", server.address, "--tls-ca", certificate)
        done = layaway("chat", *secure, "--tls-server-name=router", "--model=toy", "say(x)")
        assert done.stdout == "x\n"
        assert "TLS" in layaway("status", *secure, code=3).stderr
    finally:
        assert server.stop() == 0


def test_a_reply_cant_drive_the_terminal():
    assert printable("a\x1b[2J\x9b\rb\n\tc") == "a[2Jb\n\tc"


def test_a_drained_workers_name_cant_drive_the_terminal(monkeypatch):
    monkeypatch.setattr(Client, "drain", lambda self, worker, undo: 2)
    result = CliRunner().invoke(app, ["drain", "\x1b]0;title\x07cpu"], color=True)
    assert result.output == "]0;titlecpu is drained; 2 moved\n"
