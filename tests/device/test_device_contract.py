"""The worker's contract on the device."""

import pytest

from tests.support import ggufs
from tests.support.contract import Contract
from tests.support.stack import Process


@pytest.fixture(scope="module", params=["llama", "experts", "delta_net", "sliding_window"])
def process(request, tmp_path_factory, device):
    folder = tmp_path_factory.mktemp(request.param)
    path = getattr(ggufs, f"write_{request.param}")(folder / "m.gguf")
    with Process(folder, "worker", f"m={path}", ctx=256, device=[device.name]) as worker:
        yield worker


class TestContract(Contract):
    pass
