"""The programs that install-tools.sh installs."""

import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.stack import ROOT

DEPLOY = ROOT / "deploy"
CHART = DEPLOY / "helm/layaway"
HERE = ROOT / "tests/deploy"

_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
_PATH = f"{_CACHE / 'layaway/deploy-tools/bin'}{os.pathsep}{os.environ['PATH']}"


def find(program):
    path = shutil.which(program, path=_PATH)
    return path or pytest.fail(f"{program} is missing; run tests/deploy/install-tools.sh")


class ToolError(Exception):
    pass


def run(program, *arguments, stdin="", env=None):
    """Returns what it printed."""
    command = [find(program), *map(str, arguments)]
    environment = os.environ | (env or {})
    done = subprocess.run(command, input=stdin, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise ToolError(done.stdout + done.stderr)
    return done.stdout


@contextmanager
def daemon(folder, program, flags):
    """Yields a check that it still runs. Its data is the test's, so it is killed at the end."""
    log = folder / f"{program}.log"
    command = [find(program), *(f"--{flag}={value}" for flag, value in flags.items())]
    with log.open("wb") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, cwd=folder)

    def check():
        assert process.poll() is None, log.read_text()[-3000:]

    try:
        yield check
    finally:
        process.kill()
        process.wait()
