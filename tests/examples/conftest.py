import pytest

from tests.support.scripted import scripted
from tests.support.stack import Process


@pytest.fixture(scope="session")
def stack(tmp_path_factory, smol):
    models = {
        "smol": {"source": smol, "ctx": 2048},
        "<i>toy</i>": scripted(step_seconds=0.005, ctx=100_000),
    }
    folder = tmp_path_factory.mktemp("examples")
    with Process(folder, "serve", "--device=cpu", models=models, api_key="key") as process:
        yield process
