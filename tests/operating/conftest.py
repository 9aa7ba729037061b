import os
import subprocess

import pytest

from tests.support.hub import Hub
from tests.support.stack import LAYAWAY


@pytest.fixture(scope="module")
def hub():
    with Hub() as hub:
        yield hub


@pytest.fixture(scope="module")
def home(hub, tmp_path_factory):
    """The variables of a machine with empty caches, whose hub is the local one."""
    folder = tmp_path_factory.mktemp("home")
    return hub.variables(folder / "hf") | {"LAYAWAY_CACHE_DIR": str(folder / "cache")}


@pytest.fixture(scope="module")
def layaway(home):
    def run(*arguments, code=0, cwd=None):
        command = [LAYAWAY, *map(str, arguments)]
        done = subprocess.run(
            command, env=os.environ | home, cwd=cwd, capture_output=True, text=True, timeout=120
        )
        assert done.returncode == code, done.stdout + done.stderr
        return done.stderr if code else done.stdout

    return run
