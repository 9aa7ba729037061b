import pytest

from tests.support.keyed import keyed_fleet
from tests.support.scripted import scripted


@pytest.fixture(scope="session")
def fleet(tmp_path_factory, tiny_llama):
    models = {"script": scripted(), "tiny": {"source": tiny_llama}}
    folder = tmp_path_factory.mktemp("security")
    with keyed_fleet(folder, models, log_format="json", log_level="debug") as fleet:
        yield fleet
