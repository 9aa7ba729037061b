import ctypes
import gc
import os
from ctypes.util import find_library

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("tests.support")

os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


_LIBM, _FLOATING_POINT_MODE = ctypes.CDLL(find_library("m")), ctypes.create_string_buffer(64)
_LIBM.fegetenv(_FLOATING_POINT_MODE)


def pytest_runtest_teardown():
    """The scorer has ONNX Runtime flush denormals on this thread, which Hypothesis refuses."""
    _LIBM.fesetenv(_FLOATING_POINT_MODE)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """`make test` runs two files at a time. Those with a trained model take turns at the cores."""
    trained = {item.path for item in items if "smol" in item.fixturenames}
    for item in items:
        group = "trained" if item.path in trained else f"{item.path.parent.name}-{item.path.stem}"
        item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(scope="session", autouse=True)
def _hold_file(tmp_path_factory):
    """Every process that a test starts inherits it."""
    from tests.support.holds import VARIABLE

    os.environ[VARIABLE] = str(tmp_path_factory.mktemp("holds") / "held")


@pytest.fixture(scope="module", autouse=True)
def _short_collections():
    """A full collection would stop a test for as long as it takes to walk all earlier ones."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def smol():
    """The path of SmolLM2-135M-Instruct as Q8_0. The first run downloads and converts it."""
    from layaway.worker.models import fetch

    return fetch("HuggingFaceTB/SmolLM2-135M-Instruct").path


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """The path of a seeded GGUF that runs in microseconds and writes nonsense."""
    from tests.support.ggufs import write_llama

    return write_llama(tmp_path_factory.mktemp("models") / "tiny.gguf")
