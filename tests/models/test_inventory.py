"""`layaway cache` frees what Layaway downloaded and converted, and nothing else."""

import json
import os

import huggingface_hub
import pytest
from filelock import FileLock

from layaway.cli.commands import app
from layaway.shared.errors import FailedPrecondition, NotFound, Unavailable
from layaway.worker.models import fetch, inventory
from tests.support.checkpoints import write_checkpoint
from tests.support.ggufs import write_llama


@pytest.fixture
def layaway(hub, capsys):
    def run(*arguments):
        capsys.readouterr()
        app(list(arguments), standalone_mode=False)
        return capsys.readouterr().out

    return run


def test_prune_frees_converted_checkpoints_and_earlier_commits(hub, tmp_path, layaway):
    hub.publish("acme/converted", write_checkpoint(tmp_path / "checkpoint"))
    hub.publish("acme/moving", {"m-Q8_0.gguf": write_llama(tmp_path / "1.gguf", seed=1)})
    converted, first = fetch("acme/converted"), fetch("acme/moving")
    hub.downloads.clear()
    assert fetch("acme/converted", refresh=True) == converted
    hub.publish("acme/moving", {"m-Q8_0.gguf": write_llama(tmp_path / "2.gguf", seed=2)})
    assert fetch("acme/moving") == first
    second = fetch("acme/moving", refresh=True)
    assert hub.downloads == ["m-Q8_0.gguf"]

    weights = (tmp_path / "checkpoint/model.safetensors").stat().st_size
    assert inventory.prunable_bytes() == inventory.prune() == weights + first.size_bytes

    hub.requests.clear()
    assert (fetch("acme/moving"), fetch("acme/converted")) == (second, converted)
    assert not hub.requests
    for model in inventory.cached_models():
        os.utime(model.entry.record, (0, 1e9))
    fetch("acme/moving")
    listed = json.loads(layaway("cache", "list", "--json"))["models"]
    assert [(it["source"], it["bytes"], it["last_used"] > "2002") for it in listed] == [
        ("acme/moving", second.size_bytes, True),
        ("acme/converted", converted.size_bytes, False),
    ]
    assert "acme/converted  Q8_0" in layaway("cache", "list")

    assert layaway("cache", "remove", "converted").startswith("Freed ")
    assert not converted.path.exists()
    assert not list(tmp_path.glob("hub/models--acme--converted/blobs/*"))


def test_another_programs_download_and_a_users_file_are_never_deleted(hub, tiny_llama):
    hub.publish("acme/theirs", {"m-Q8_0.gguf": tiny_llama})
    huggingface_hub.HfApi().snapshot_download("acme/theirs")
    theirs, own = fetch("acme/theirs"), fetch(str(tiny_llama))

    assert inventory.remove_model("acme/theirs") == inventory.prune() == 0
    with pytest.raises(NotFound, match="the cache has no model"):
        inventory.remove_model(str(tiny_llama))
    assert theirs.path.exists()
    assert own.path.exists()


def test_one_quantization_is_removed_and_the_other_stays(hub, tmp_path):
    files = {
        f"m-{q}.gguf": write_llama(tmp_path / q, seed=n) for n, q in enumerate(["Q8_0", "F16"])
    }
    hub.publish("acme/two", files)
    gone, kept = fetch("acme/two:Q8_0"), fetch("acme/two:F16")

    assert inventory.remove_model("acme/two:Q8_0") == gone.size_bytes
    assert (gone.path.exists(), kept.path.exists()) == (False, True)


def test_nothing_is_deleted_while_a_model_is_being_fetched(hub, cache):
    lock = cache / "records/busy.lock"
    with FileLock(lock), pytest.raises(FailedPrecondition, match="being fetched"):
        inventory.prune()


def test_an_update_fails_rather_than_pass_off_the_old_commit(hub, tiny_llama, monkeypatch):
    hub.publish("acme/offline", {"m-Q8_0.gguf": tiny_llama})
    fetch("acme/offline")
    monkeypatch.setattr(hub, "is_down", True)
    with pytest.raises(Unavailable):
        fetch("acme/offline", refresh=True)
