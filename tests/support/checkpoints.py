"""Tiny seeded Llama checkpoints in the Hugging Face layout, with the vocabulary of `ggufs`."""

import json
import math

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from tests.support import ggufs

DTYPES = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": ggufs.VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1000.0,
    "tie_word_embeddings": False,
    "bos_token_id": ggufs.END_OF_TEXT,
    "eos_token_id": ggufs.IM_END,
}
# Each changes the arithmetic in a way that a converter could overlook.
VARIANTS = {
    "plain": {},
    "tied": {"tie_word_embeddings": True},
    "wide heads": {"head_dim": 32},
    "no grouping": {"num_key_value_heads": 4},
    "padded vocabulary": {"vocab_size": ggufs.VOCAB_SIZE + 32},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "linear rope": {"rope_scaling": {"type": "linear", "factor": 4.0}},
    "llama3 rope": {
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        }
    },
    "rope parameters": {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}},
    "mistral": {
        "architectures": ["MistralForCausalLM"],
        "model_type": "mistral",
        "sliding_window": None,
    },
}
PROBE = [3 + index * 37 % 300 for index in range(48)]
"""The tokens whose logits are compared with transformers'."""


def write_checkpoint(folder, seed=0, *, dtype="F32", shards=1, tokenizer=None, edit=None, **config):
    """`config` and `tokenizer` override top-level keys, and `edit` may change the tensors' dict."""
    folder.mkdir(parents=True, exist_ok=True)
    tensors = _tensors(CONFIG | config, seed)
    if edit:
        edit(tensors)
    stored = {
        name: values.astype(DTYPES[dtype]) if values.dtype == np.float32 else values
        for name, values in tensors.items()
    }
    if shards == 1:
        save_file(stored, folder / "model.safetensors", {"format": "pt"})
    else:
        files = [f"model-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)]
        file_of = {name: files[index % shards] for index, name in enumerate(stored)}
        for file in files:
            shard = {name: values for name, values in stored.items() if file_of[name] == file}
            save_file(shard, folder / file, {"format": "pt"})
        _write(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": file_of})

    _write(folder / "config.json", CONFIG | config)
    _write(folder / "tokenizer.json", _tokenizer() | (tokenizer or {}))
    _write(
        folder / "tokenizer_config.json",
        {"eos_token": "<|im_end|>", "chat_template": ggufs.CHAT_TEMPLATE},
    )
    return folder


def bpe(**overrides):
    vocab = {token: index for index, token in enumerate(ggufs.TOKENS)}
    merges = [merge.split(" ") for merge in ggufs.MERGES]
    return {"type": "BPE", "vocab": vocab, "merges": merges} | overrides


def _write(path, document):
    path.write_text(json.dumps(document))


def _tokenizer():
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": index, "content": text, "special": True, **flags}
            for index, text in enumerate(ggufs.CONTROL_TOKENS)
        ],
        "normalizer": None,
        "pre_tokenizer": BYTE_LEVEL,
        "post_processor": None,
        "decoder": BYTE_LEVEL,
        "model": bpe(),
    }


def _tensors(config, seed):
    width, inner, vocab = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    head_dim = config.get("head_dim", width // config["num_attention_heads"])
    queries = head_dim * config["num_attention_heads"]
    keys = head_dim * config["num_key_value_heads"]
    tensors = {}

    def linear(name, rows, columns, gain=1, bias=False):
        scale = np.float32(gain * math.sqrt(3 / columns))
        tensors[f"{name}.weight"] = ggufs.noise(seed, name, (rows, columns)) * scale
        if bias:
            tensors[f"{name}.bias"] = ggufs.noise(seed, f"{name}.bias", (rows,))

    def norm(name):
        tensors[f"{name}.weight"] = 1 + ggufs.noise(seed, name, (width,)) / 4

    linear("model.embed_tokens", vocab, width, gain=4)
    for index in range(config["num_hidden_layers"]):
        layer, bias = f"model.layers.{index}", config.get("attention_bias")
        norm(f"{layer}.input_layernorm")
        linear(f"{layer}.self_attn.q_proj", queries, width, gain=2, bias=bias)
        linear(f"{layer}.self_attn.k_proj", keys, width, bias=bias)
        linear(f"{layer}.self_attn.v_proj", keys, width, bias=bias)
        linear(f"{layer}.self_attn.o_proj", width, queries, gain=4, bias=bias)
        norm(f"{layer}.post_attention_layernorm")
        linear(f"{layer}.mlp.gate_proj", inner, width, bias=config.get("mlp_bias"))
        linear(f"{layer}.mlp.up_proj", inner, width, bias=config.get("mlp_bias"))
        linear(f"{layer}.mlp.down_proj", width, inner, bias=config.get("mlp_bias"))
    norm("model.norm")
    if not config["tie_word_embeddings"]:
        linear("lm_head", vocab, width, gain=3)
        # As in `ggufs`, a greedy reply doesn't end by itself.
        tensors["lm_head.weight"][: len(ggufs.CONTROL_TOKENS)] = 0
    return tensors
