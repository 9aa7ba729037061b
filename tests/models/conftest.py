import pytest


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """An empty model cache of the test's own."""
    monkeypatch.setenv("LAYAWAY_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "models"
