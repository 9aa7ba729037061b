"""Builds each example and runs it against a live stack. packages.txt lists what that takes."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from layaway.client import Client
from layaway.shared.cores import core_budget
from tests.support.stack import ROOT, wait_until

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


def test_the_demo_shows_where_each_prompt_went(smol):
    output = run(sys.executable, ROOT / "scripts/demo.py", smol)
    assert "Paris" in output
    assert len(re.findall(r"ran on \S+: ", output)) == 4
