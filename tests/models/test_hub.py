import shutil

import pytest

from layaway.shared.errors import FailedPrecondition, NotFound, Unavailable
from layaway.worker.models import fetch, fetch_projector
from layaway.worker.models.picking import model_name
from layaway.worker.models.tokenizer_folder import fetch_tokenizer
from tests.support import ggufs
from tests.support.checkpoints import write_checkpoint
from tests.support.pictures import write_qwen_projector


def test_a_tag_downloads_that_file_alone_and_only_once(hub, publish):
    publish("tiny-Q4_K.gguf", "tiny-Q4_K_M.gguf", "tiny-Q8_0.gguf", "mmproj-tiny-Q4_K.gguf")

    model = fetch("acme/tiny-GGUF:q4_k")

    assert hub.downloads == [model.path.name] == ["tiny-Q4_K.gguf"]
    hub.requests.clear()
    assert fetch("acme/tiny-GGUF:Q4_K") == model
    assert hub.requests == []


def test_quantizations_of_one_model_share_a_source_fingerprint(publish):
    publish("small-Q8_0.gguf", "small-F16.gguf", "big-Q4_0.gguf")

    q8, f16, big = (fetch(f"acme/tiny-GGUF:{tag}") for tag in ("Q8_0", "F16", "Q4_0"))

    assert q8.fingerprint != f16.fingerprint
    # Saved states hold this value: its definition may never change.
    assert q8.source_fingerprint == f16.source_fingerprint == "af367fcd63ae3b82955a2fa1815262a5"
    assert big.source_fingerprint != q8.source_fingerprint


@pytest.mark.parametrize(
    "file",
    [
        "Tiny-3.2-1B-Q4_K_M.gguf",
        "Tiny-3.2-1B.IQ4_XS.gguf",
        "Tiny-3.2-1B-UD-Q4_K_XL.gguf",
        "Tiny-3.2-1B_fp16.gguf",
        "BF16/Tiny-3.2-1B-BF16-00001-of-00002.gguf",
    ],
)
def test_a_files_name_is_told_from_its_quantization(file):
    assert model_name(file) == "Tiny-3.2-1B"


def test_every_part_of_a_split_model_is_downloaded(hub, tmp_path):
    ggufs.write_llama(tmp_path / "tiny-F32.gguf", tensors_per_part=8)
    hub.publish("acme/split", {f"F32/{path.name}": path for path in tmp_path.glob("*.gguf")})

    model = fetch("acme/split:F32")

    assert model.path.name == "tiny-F32-00001-of-00003.gguf"
    assert (len(hub.downloads), model.parameters) == (3, 279_168)


def test_safetensors_convert_as_they_would_from_a_folder(hub, tmp_path):
    folder = write_checkpoint(tmp_path / "tiny", shards=2)
    (folder / "pytorch_model.bin").write_text("the same weights again")
    hub.publish("acme/tiny", folder)

    assert fetch("acme/tiny").fingerprint == fetch(str(folder)).fingerprint
    assert fetch("acme/tiny:F16").quantization == "F16"
    assert "pytorch_model.bin" not in hub.downloads


def test_a_model_that_needs_llama_cpps_converter_says_to_pull_it(hub, tmp_path, cache):
    hub.publish("acme/gemma", write_checkpoint(tmp_path / "g", architectures=["GemmaForCausalLM"]))

    with pytest.raises(FailedPrecondition, match=r"GemmaForCausalLM.*`layaway pull acme/gemma`"):
        fetch("acme/gemma")
    with pytest.raises(FailedPrecondition, match=r"`layaway pull acme/gemma --quant q4_0`"):
        fetch("acme/gemma", "q4_0")
    assert "model.safetensors" not in hub.downloads
    assert not (cache.parent / "converter").exists()


def test_a_published_gguf_is_taken_before_a_converter_is_installed(hub, tmp_path):
    folder = write_checkpoint(tmp_path / "g", architectures=["GemmaForCausalLM"])
    ggufs.write_llama(folder / "gemma-Q4_0.gguf")
    hub.publish("acme/gemma", folder)

    assert fetch("acme/gemma").path.name == "gemma-Q4_0.gguf"
    with pytest.raises(FailedPrecondition, match="layaway pull"):
        fetch("acme/gemma", "f16")


def test_unknown_empty_and_gated_repositories_say_what_to_do(hub, publish):
    publish("tiny-Q8_0.gguf")
    hub.gated.add("acme/tiny-GGUF")
    hub.publish("acme/empty", {})

    with pytest.raises(NotFound, match=r"acme/nothing.*404"):
        fetch("acme/nothing")
    with pytest.raises(NotFound, match="no GGUF and no safetensors"):
        fetch("acme/empty")
    with pytest.raises(FailedPrecondition, match=r"gated.*HF_TOKEN"):
        fetch("acme/tiny-GGUF")


def test_what_was_downloaded_serves_when_the_hub_is_down(hub, publish, tmp_path, cache):
    publish("tiny-Q8_0.gguf", "tiny-F16.gguf")
    hub.publish("acme/tiny", write_checkpoint(tmp_path / "tiny"))
    published, converted = fetch("acme/tiny-GGUF"), fetch("acme/tiny")
    hub.stop()
    shutil.rmtree(cache)

    assert (fetch("acme/tiny-GGUF"), fetch("acme/tiny")) == (published, converted)
    with pytest.raises(Unavailable, match="acme/other"):
        fetch("acme/other")


def test_what_an_earlier_download_lacks_is_blamed_on_the_outage(hub, publish, tmp_path, cache):
    publish("tiny-Q8_0.gguf", "tiny-F16.gguf")
    hub.publish("acme/tiny", write_checkpoint(tmp_path / "tiny", shards=2))
    fetch("acme/tiny-GGUF:Q8_0"), fetch("acme/tiny")
    hub.stop()
    next(tmp_path.glob("hub/*/snapshots/*/model-00002-*")).unlink()

    with pytest.raises(Unavailable, match=r"can't be reached.*no F16 GGUF"):
        fetch("acme/tiny-GGUF:F16")
    with pytest.raises(Unavailable, match=r"can't be reached.*model-00002"):
        fetch("acme/tiny:F16")


def test_a_tokenizer_comes_without_its_weights_and_only_once(hub, tmp_path):
    hub.publish("acme/tiny", write_checkpoint(tmp_path / "tiny"))

    folder = fetch_tokenizer("acme/tiny")

    assert sorted(hub.downloads) == ["config.json", "tokenizer.json", "tokenizer_config.json"]
    hub.requests.clear()
    assert (fetch_tokenizer("acme/tiny"), hub.requests) == (folder, [])
    hub.stop()
    with pytest.raises(Unavailable, match="acme/tiny"):
        fetch("acme/tiny")


def test_a_repositorys_projector_comes_with_its_model_unless_it_is_turned_off(hub, tmp_path):
    files = {
        "tiny-Q4_K_M.gguf": ggufs.write_llama(tmp_path / "model.gguf"),
        "mmproj-F16.gguf": write_qwen_projector(tmp_path / "f16.gguf"),
        "mmproj-F32.gguf": write_qwen_projector(tmp_path / "f32.gguf", seed=1),
    }
    hub.publish("acme/seer", files)

    assert fetch_projector("off", fetch("acme/seer")) is None
    assert hub.downloads == ["tiny-Q4_K_M.gguf"]
    projector = fetch_projector(None, fetch("acme/seer"))
    assert hub.downloads[1:] == [projector.path.name] == ["mmproj-F16.gguf"]
    hub.requests.clear()
    assert fetch_projector(None, fetch("acme/seer")) == projector
    assert hub.requests == []
    assert fetch_projector("acme/seer:F32", fetch("acme/seer")).path.name == "mmproj-F32.gguf"


def test_an_unusable_projector_is_an_error_only_if_it_was_asked_for(publish, caplog):
    publish("tiny-Q4_K_M.gguf", "mmproj-F16.gguf")
    model = fetch("acme/tiny-GGUF")

    assert fetch_projector(None, model) is None
    assert "will read only text" in caplog.text
    with pytest.raises(FailedPrecondition, match="is not a projector for images"):
        fetch_projector("acme/tiny-GGUF", model)


def test_a_refresh_takes_the_projector_of_the_latest_commit(hub, tmp_path):
    def publish(seed):
        files = {
            "tiny-Q4_K_M.gguf": ggufs.write_llama(tmp_path / "model.gguf", seed),
            "mmproj-F16.gguf": write_qwen_projector(tmp_path / "mmproj.gguf", seed),
        }
        hub.publish("acme/seer", files)

    publish(0)
    first = fetch_projector(None, fetch("acme/seer"))
    publish(1)
    model = fetch("acme/seer", refresh=True)
    assert fetch_projector(None, model, refresh=True).fingerprint != first.fingerprint
