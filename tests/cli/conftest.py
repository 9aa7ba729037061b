import os
import subprocess

import pytest

from tests.support.scripted import scripted
from tests.support.stack import LAYAWAY, Process


@pytest.fixture(scope="session")
def stack(tmp_path_factory):
    slow = scripted(step_seconds=0.02, ctx=100_000, settings={"aliases": ["tortoise"]})
    models = {"toy": scripted(), "[bold]slow": slow}
    folder = tmp_path_factory.mktemp("cli")
    with Process(folder, "serve", "--device=cpu", models=models, operator_key="key") as process:
        yield process


@pytest.fixture
def environment(stack):
    return os.environ | {"LAYAWAY_ADDRESS": stack.address, "LAYAWAY_API_KEY": "key"}


@pytest.fixture
def layaway(environment, tmp_path):
    """Runs the command against the stack, and checks its exit code."""

    def run(*arguments, code=0, input="", **variables):
        done = subprocess.run(
            [LAYAWAY, *map(str, arguments)],
            env=environment | variables,
            input=input,
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert done.returncode == code, done.stderr
        assert "Traceback" not in done.stderr
        return done

    return run
