"""Builds each example and runs it against a live stack. packages.txt lists what that takes."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from layaway.client import Client
from layaway.shared.cores import core_budget
from tests.support.holds import held
from tests.support.scripted import scripted
from tests.support.slow_link import SlowLink
from tests.support.stack import ROOT, Process, wait_until

EXAMPLES = ROOT / "client/examples"


def run(*command, cwd=None, **variables):
    done = subprocess.run(
        command, cwd=cwd, env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def build_node(folder):
    run("npm", "install", "--no-audit", "--no-fund", cwd=EXAMPLES / "node")
    return ["node", EXAMPLES / "node/main.js"]


def build_go(folder):
    """In GOPATH mode, against Debian's libraries, so that it needs no module proxy."""
    source = shutil.copytree(EXAMPLES / "go", folder / "src/layaway/example")
    variables = {"GO111MODULE": "off", "GOPATH": f"{folder}:/usr/share/gocode", "CGO_ENABLED": "0"}
    run("go", "generate", cwd=source, LAYAWAY_PROTOS=str(ROOT / "protos"), **variables)
    run("go", "build", "-o", folder / "example", cwd=source, **variables)
    return [folder / "example"]


def build_cpp(folder):
    run("make", f"-j{core_budget()}", f"BUILD={folder}", cwd=EXAMPLES / "cpp")
    return [folder / "example"]


@pytest.mark.parametrize("build", [build_node, build_go, build_cpp])
def test_an_example_streams_cancels_handles_an_error_and_restores(stack, tmp_path, build):
    with Client(stack.address, api_key="key") as client:
        client.clear_state(None)
        output = run(*build(tmp_path), stack.address, LAYAWAY_API_KEY="key")
        wait_until(lambda: client.status().in_flight == 0)
    steps = re.fullmatch(
        r"worker: cpu\n.*Paris.*\ncancelled\nnot found: .*no-such-model.*\n"
        r"restored: (\d+) tokens\n.+\nreused: (\d+) tokens\n",
        output,
        re.DOTALL,
    )
    assert steps, output
    assert int(steps[2]) >= int(steps[1]) - 1 > 0


def test_the_go_example_resumes_a_reply_whose_router_is_lost(tmp_path):
    example, models = build_go(tmp_path), {"m": scripted(step_seconds=0.02)}
    with (
        Process(tmp_path, "serve", "--device=cpu", models=models, stream_interval=0) as server,
        SlowLink(server.grpc_port, 1e9) as first,
        Client(server.address) as client,
    ):
        command = [*example, f"{first.address},{server.address}"]
        with held(10) as release, subprocess.Popen(command, stdout=subprocess.PIPE) as running:
            assert running.stdout.readline() == b"worker: cpu\n"
            opening = running.stdout.read(3)
            first.cut()
            release()
            said = (opening + running.stdout.readline()).decode()
            running.stdout.read()
        assert running.returncode == 0
        assert client.status().decisions[-1].outcome == "cancelled"
        whole = client.generate("What is the capital of France?", temperature=0, max_tokens=32)
    assert said == whole.text + "\n"


def test_the_demo_shows_where_each_prompt_went(smol):
    output = run(sys.executable, ROOT / "scripts/demo.py", smol)
    assert "Paris" in output
    assert len(re.findall(r"ran on \S+: ", output)) == 4
