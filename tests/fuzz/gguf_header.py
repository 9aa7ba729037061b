"""A file is described as a model, or refused with a reason."""

import tempfile
from contextlib import suppress
from pathlib import Path

import gguf
import numpy as np

from layaway.shared.errors import FailedPrecondition
from layaway.worker.models.describing import describe

FOLDER = tempfile.TemporaryDirectory()
PATH = Path(FOLDER.name, "model.gguf")

COMMON = {
    "context_length": 64,
    "block_count": 2,
    "embedding_length": 8,
    "attention.head_count": 2,
    "attention.head_count_kv": [1, 2],
}
ARCHITECTURES = {
    "llama": {"expert_count": 4, "expert_used_count": 2, "rope.scaling.type": "yarn"},
    "gemma3": {"attention.sliding_window": 4, "attention.sliding_window_pattern": 2},
    "gemma4": {
        "attention.sliding_window": 4,
        "attention.sliding_window_pattern": [True, False],
        "attention.shared_kv_layers": 1,
        "attention.key_length_swa": 2,
    },
    "qwen35": {"full_attention_interval": 2, "ssm.conv_kernel": 4, "nextn_predict_layers": 1},
    "nemotron_h": {"feed_forward_length": [0, 8], "ssm.inner_size": 8, "ssm.state_size": 2},
    "rwkv7": {"wkv.head_size": 4, "attention.recurrent_layers": [1, 1]},
    "lfm2": {"shortconv.l_cache": 3},
    "kimi-linear": {"kda.head_dim": 4},
    "bert": {"attention.causal": False},
}


def seeds():
    """Far smaller than models that can run, so that most changes fall in the header."""
    for architecture, settings in ARCHITECTURES.items():
        writer = gguf.GGUFWriter(PATH, architecture)
        adders = {
            bool: writer.add_bool,
            int: writer.add_uint32,
            str: writer.add_string,
            list: writer.add_array,
        }
        for key, value in (COMMON | settings).items():
            adders[type(value)](f"{architecture}.{key}", value)
        writer.add_custom_alignment(8)
        writer.add_file_type(gguf.LlamaFileType.ALL_F32)
        writer.add_tokenizer_model("llama")
        writer.add_token_list(["a", "\n"])
        writer.add_tensor("token_embd.weight", np.zeros((2, 2), np.float32))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        describe([PATH])
        yield PATH.read_bytes()


def check(data):
    PATH.unlink(missing_ok=True)
    PATH.write_bytes(data)
    with suppress(FailedPrecondition):
        memory = describe([PATH]).memory
        assert min(memory.token_values, memory.window_token_values, memory.state_values) >= 0
