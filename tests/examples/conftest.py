import pytest

from tests.support.stack import Process


@pytest.fixture(scope="session")
def stack(tmp_path_factory, smol):
    models = {
        "smol": {"source": smol, "ctx": 2048},
    }
    folder = tmp_path_factory.mktemp("examples")
    with Process(folder, "serve", "--device=cpu", models=models, api_key="key") as process:
        yield process
