import pytest

from tests.support.ck import build_model


@pytest.fixture(scope="session")
def compiled(tmp_path_factory):
    """The settings of a sound compiled model."""
    return build_model(tmp_path_factory.mktemp("compiled"), context=256)
