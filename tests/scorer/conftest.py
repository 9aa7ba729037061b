import pytest

from tests.support.laya import write_tiny_checkpoint


@pytest.fixture(scope="session")
def tiny_laya(tmp_path_factory):
    """Shared, so tests that change a checkpoint write their own."""
    return write_tiny_checkpoint(tmp_path_factory.mktemp("scorer") / "tiny")


@pytest.fixture(autouse=True, scope="module")
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LAYAWAY_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield
