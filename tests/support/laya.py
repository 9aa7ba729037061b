"""Stand-ins for Laya's checkpoints: the real format with seeded weights, and meaningless answers.

The `laya` package loads them too, which is what makes it an oracle.
"""

import json
import shutil
from pathlib import Path

import numpy as np
from filelock import FileLock
from huggingface_hub import snapshot_download
from platformdirs import user_cache_path
from safetensors.numpy import load_file, save_file

AGENT_CONFIG = {
    "encoder": "stand-in",
    "head_layers": 2,
    "max_len": 512,
    "head_max_len": 192,
    "act_costs": {"escalate": 0.5},
    "temperature": [1.3, 0.8, 1.1],
    # The last two lie outside the range to which temperatures are clamped.
    "temperature_by_options": {"choice:3-5": 1.7, "choice:11+": 0.1, "score:2": 9.0},
    "option_layout": "sequential",
}

BERT_TOKENS = {"cls": "[CLS]", "sep": "[SEP]", "pad": "[PAD]", "mask": "[MASK]", "unk": "[UNK]"}
GEMMA_TOKENS = {"cls": "<bos>", "sep": "<eos>", "pad": "<pad>", "mask": "<mask>", "unk": "<unk>"}

_MERGES = ["Ġ t", "h e", "i n", "e r", "o n", "Ġ a", "r e", "e s", "o r", "a n", "Ġt he", "Ġ o"]
_WIDTH, _INNER, _LAYERS = 128, 96, 4


def write_tiny_checkpoint(folder, seed=0, *, new_style=False, **agent_config):
    """Write a checkpoint of 4 MB that answers in milliseconds, and return its folder.

    `new_style` has what the multilingual checkpoint has: the newer spelling of the encoder's
    configuration, one theta, other special tokens and F16 tensors.
    """
    folder = Path(folder)
    agent = AGENT_CONFIG | agent_config
    ids = _write_tokenizer(folder, GEMMA_TOKENS if new_style else BERT_TOKENS)
    _write_json(folder / "rl_agent_config.json", agent)
    _write_json(folder / "encoder/config.json", _encoder_config(ids, new_style))
    random = np.random.RandomState(seed)
    shapes = _encoder_shapes(max(ids.values()) + 1) | _head_shapes(_WIDTH, agent)
    tensors = _seeded(shapes, random)
    dtype = np.float16 if new_style else np.float32
    save_file({k: v.astype(dtype) for k, v in tensors.items()}, folder / "model.safetensors")
    return folder


def modernbert_stand_in(size):
    """The real ModernBERT encoder, "base" or "large", under a seeded head. Built once."""
    folder = user_cache_path("layaway-tests", ensure_exists=True) / f"laya-stand-in-{size}"
    with FileLock(f"{folder}.lock"):
        if not (folder / "rl_agent_config.json").exists():
            _write_stand_in(folder, f"answerdotai/ModernBERT-{size}")
    return folder


def _write_stand_in(folder, repository):
    places = {
        "config.json": "encoder",
        "tokenizer.json": "tokenizer",
        "tokenizer_config.json": "tokenizer",
    }
    source = Path(snapshot_download(repository, allow_patterns=[*places, "model.safetensors"]))
    for name, place in places.items():
        (folder / place).mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, folder / place / name)
    encoder = {
        "encoder." + name.removeprefix("model."): tensor
        for name, tensor in load_file(source / "model.safetensors").items()
        if name.startswith("model.")
    }
    width = len(encoder["encoder.final_norm.weight"])
    head = _seeded(_head_shapes(width, AGENT_CONFIG), np.random.RandomState(0))
    save_file(encoder | head, folder / "model.safetensors")
    # Written last: it marks the folder as complete.
    _write_json(
        folder / "rl_agent_config.json", AGENT_CONFIG | {"encoder": repository, "max_len": 1024}
    )


def _encoder_config(ids, new_style):
    config = {
        "model_type": "modernbert",
        "vocab_size": max(ids.values()) + 1,
        "hidden_size": _WIDTH,
        "intermediate_size": _INNER,
        "num_hidden_layers": _LAYERS,
        "num_attention_heads": 4,
        "local_attention": 32,
        "norm_eps": 1e-5,
        "max_position_embeddings": 8192,
        "bos_token_id": ids["cls"],
        "eos_token_id": ids["sep"],
    } | {f"{role}_token_id": ids[role] for role in ("cls", "sep", "pad")}
    if not new_style:
        return config | {
            "global_attn_every_n_layers": 3,
            "global_rope_theta": 160000.0,
            "local_rope_theta": 10000.0,
        }
    kinds = ["full_attention", "sliding_attention"]
    return config | {
        "layer_types": kinds * (_LAYERS // 2),
        "rope_parameters": {kind: {"rope_type": "default", "rope_theta": 160000} for kind in kinds},
    }


def _encoder_shapes(vocabulary):
    shapes = {
        "encoder.embeddings.tok_embeddings.weight": (vocabulary, _WIDTH),
        "encoder.embeddings.norm.weight": (_WIDTH,),
        "encoder.final_norm.weight": (_WIDTH,),
    }
    for layer in range(_LAYERS):
        parts = {
            "attn_norm": (_WIDTH,),
            "attn.Wqkv": (3 * _WIDTH, _WIDTH),
            "attn.Wo": (_WIDTH, _WIDTH),
            "mlp_norm": (_WIDTH,),
            "mlp.Wi": (2 * _INNER, _WIDTH),
            "mlp.Wo": (_WIDTH, _INNER),
        }
        shapes |= {f"encoder.layers.{layer}.{part}.weight": shape for part, shape in parts.items()}
    del shapes["encoder.layers.0.attn_norm.weight"]
    return shapes


def _head_shapes(width, agent):
    with_bias = {
        "scorer.0.": (width,),
        "scorer.1.": (width, width),
        "scorer.3.": (1, width),
        "act_head.0.": (256, width + 4),
        "act_head.2.": (len(agent["act_costs"]) + 1, 256),
    }
    for layer in range(agent["head_layers"]):
        parts = {
            "self_attn.in_proj_": (3 * width, width),
            "self_attn.out_proj.": (width, width),
            "linear1.": (4 * width, width),
            "linear2.": (width, 4 * width),
            "norm1.": (width,),
            "norm2.": (width,),
        }
        with_bias |= {f"head.layers.{layer}.{part}": shape for part, shape in parts.items()}
    shapes = {"type_emb.weight": (3, width), "temperature": (3,)}
    for prefix, shape in with_bias.items():
        shapes |= {f"{prefix}weight": shape, f"{prefix}bias": shape[:1]}
    return shapes


def _seeded(shapes, random):
    tensors = {}
    for name, shape in shapes.items():
        noise = random.standard_normal(shape)
        if len(shape) == 2:
            # Sharp attention and wide logits, so that the answer depends on the state.
            gain = 3 if name.endswith(("Wqkv.weight", "scorer.3.weight")) else 1
            tensor = gain * noise / np.sqrt(shape[1])
        else:
            tensor = 0.1 * noise + (0 if name.endswith("bias") else 1)
        tensors[name] = tensor.astype(np.float32)
    return tensors


def _write_tokenizer(folder, special):
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    alphabet = [chr(code) for code in [*printable, *range(256, 512 - len(printable))]]
    pieces = [*alphabet, *(merge.replace(" ", "") for merge in _MERGES)]
    ids = {role: len(pieces) + index for index, role in enumerate(special)}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    byte_level = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": True,
        "use_regex": True,
    }
    tokenizer = {
        "version": "1.0",
        "added_tokens": [
            {"id": ids[role], "content": text, "special": True} | flags
            for role, text in special.items()
        ],
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": byte_level,
        "post_processor": None,
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "vocab": {piece: index for index, piece in enumerate(pieces)},
            "merges": [merge.split() for merge in _MERGES],
        },
    }
    _write_json(folder / "tokenizer/tokenizer.json", tokenizer)
    _write_json(
        folder / "tokenizer/tokenizer_config.json",
        {"tokenizer_class": "PreTrainedTokenizerFast"}
        | {f"{role}_token": text for role, text in special.items()},
    )
    return ids


def _write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value, indent=1))
