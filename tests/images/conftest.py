import pytest

from tests.support import ggufs, pictures
from tests.support.scripted import scripted
from tests.support.stack import Process


@pytest.fixture(scope="package")
def models(tmp_path_factory):
    """One that can't see, and one for each way in which models take images."""
    folder = tmp_path_factory.mktemp("seeing")
    qwen = pictures.write_qwen_projector(folder / "mmproj-qwen.gguf")
    gemma = pictures.write_gemma_projector(folder / "mmproj-gemma.gguf")
    files = {
        "mrope": (pictures.write_qwen(folder / "qwen.gguf", context=4096), qwen),
        "hybrid": (ggufs.write_delta_net(folder / "hybrid.gguf", context=4096), qwen),
        "window": (ggufs.write_sliding_window(folder / "gemma.gguf", 0, 4096, window=80), gemma),
    }
    # A batch of 64 splits Qwen's larger images, and just holds Gemma's.
    exact = {"threads": 1, "batch": 64, "kv_type_k": "f32", "kv_type_v": "f32"}
    exact["flash_attention"] = False
    seeing = {
        name: {"source": source, "projector": projector, **exact}
        for name, (source, projector) in files.items()
    }
    seeing["hybrid"]["chat_template"] = ggufs.THINKING_TEMPLATE
    seeing["tight"] = seeing["mrope"] | {"ctx": 512, "kv_tokens": 512}
    return {"blind": scripted(), **seeing, "unsighted": seeing["mrope"] | {"projector": "off"}}


@pytest.fixture(scope="package")
def server(tmp_path_factory, models):
    with Process(tmp_path_factory.mktemp("serve"), "serve", models=models, stream_interval=0) as it:
        yield it
