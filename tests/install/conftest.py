import sys

import pytest
from packaging.requirements import Requirement

from tests.install.environments import PYPROJECT, requirements, run, write_floors
from tests.support.stack import ROOT


@pytest.fixture(autouse=True)
def outside_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    """Built from the source distribution, by the oldest build backend that is allowed."""
    folder = tmp_path_factory.mktemp("dist")
    backend = map(Requirement, PYPROJECT["build-system"]["requires"])
    floors = write_floors(folder / "floors.txt", backend)
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT, PIP_CONSTRAINT=str(floors))
    (path,) = folder.glob("*.whl")
    return path


@pytest.fixture(scope="session")
def with_llama(tmp_path_factory):
    """Arguments that give pip a llama.cpp that is compiled once, or taken from PIP_FIND_LINKS."""
    folder = tmp_path_factory.mktemp("llama")
    (llama,) = (each for each in requirements("worker") if each.name == "llama-cpp-python")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, llama)
    return "--find-links", folder
