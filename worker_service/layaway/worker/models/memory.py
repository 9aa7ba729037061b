"""Estimates from a GGUF's header what llama.cpp keeps for a sequence, and for each layer.

Where the header doesn't tell, a layer counts as one that attends to every token.
"""

import re

from layaway.worker.models.header import TensorInfo
from layaway.worker.models.metadata import Metadata
from layaway.worker.models.model_file import EXPERTS, MemoryLayout, TensorLayout

_LAYER = re.compile(rf"blk\.(\d+)\.({EXPERTS})?")
_WINDOW_PERIODS = {
    "afmoe": 4,
    "cohere2": 4,
    "gemma2": 2,
    "gemma3": 6,
    "gemma3n": 5,
    "gpt-oss": 2,
    "llama4": 4,
    "olmo2": 4,
    "plamo3": 8,
}
"""Every n-th layer attends to all tokens. llama.cpp assumes these when a header has no pattern."""


def read_memory_layout(metadata: Metadata, layers: int) -> MemoryLayout:
    if metadata.get("{arch}.attention.causal") is False:
        return MemoryLayout()
    heads = metadata.per_layer("{arch}.attention.head_count", [0] * layers)
    kv_heads = _kv_heads(metadata, heads)
    # The last layers may only predict further tokens, or read the KV of earlier ones.
    used = layers - metadata.integer("{arch}.nextn_predict_layers", 0)
    cached = used - metadata.integer("{arch}.attention.shared_kv_layers", 0, high=used)
    window = metadata.integer("{arch}.attention.sliding_window", 0)
    windowed = _windowed_layers(metadata, layers) if window else [False] * layers
    in_window = sum(kv_heads[layer] for layer in range(cached) if windowed[layer])

    head_width = metadata.integer("{arch}.embedding_length", low=1) // max(*heads, 1)
    key = metadata.integer("{arch}.attention.key_length", head_width, low=1)
    value = metadata.integer("{arch}.attention.value_length", head_width, low=1)
    if metadata.get("{arch}.attention.key_length_mla"):
        value = 0  # Latent attention reads its values from the keys.
    window_width = metadata.integer("{arch}.attention.key_length_swa", key)
    window_width += metadata.integer("{arch}.attention.value_length_swa", value)
    return MemoryLayout(
        token_values=(sum(kv_heads[:cached]) - in_window) * (key + value),
        window=window if in_window else 0,
        window_token_values=in_window * window_width,
        state_values=_recurrent_layers(metadata, kv_heads[:used]) * _state_values(metadata, heads),
    )


def read_tensor_layout(metadata: Metadata, tensors: list[TensorInfo]) -> TensorLayout:
    layers = metadata.integer("{arch}.block_count")
    layer_bytes, expert_bytes, other = [0] * layers, [0] * layers, {}
    for tensor in tensors:
        if (found := _LAYER.match(tensor.name)) and int(found[1]) < layers:
            layer_bytes[int(found[1])] += tensor.size_bytes
            expert_bytes[int(found[1])] += tensor.size_bytes if found[2] else 0
        else:
            other[tensor.name] = tensor.size_bytes
    input_bytes = sum(size for name, size in other.items() if "token_embd" in name)
    # A model with no output matrix gets a second copy of its input embeddings.
    tied_bytes = 0 if "output.weight" in other else other.get("token_embd.weight", 0)

    def most(key: str) -> int:
        return max(metadata.per_layer(f"{{arch}}.{key}", [0] * layers), default=0)

    width, inner = most("embedding_length"), most("feed_forward_length")
    routed = most("expert_used_count") * max(most("expert_feed_forward_length") or inner, width)
    embedded = (each.elements for each in tensors if each.name == "token_embd.weight")
    has_logits = metadata.get("{arch}.attention.causal") is not False
    return TensorLayout(
        input_bytes=input_bytes,
        output_bytes=sum(other.values()) - input_bytes + tied_bytes,
        layer_bytes=tuple(layer_bytes),
        expert_bytes=tuple(expert_bytes),
        activation_values=4 * width + 3 * max(inner, routed, 3 * most("ssm.inner_size")),
        vocabulary=next(embedded, 0) // max(width, 1) if has_logits else 0,
        heads=most("attention.head_count"),
    )


def _kv_heads(metadata: Metadata, heads: list[int]) -> list[int]:
    """Zero for a layer without attention. Some hybrids don't show that in their head counts."""
    counts = metadata.per_layer("{arch}.attention.head_count_kv", heads)
    interval = metadata.integer("{arch}.full_attention_interval", 1, low=1)
    by_interval = [int((layer + 1) % interval != 0) for layer in range(len(heads))]
    recurrent = metadata.per_layer("{arch}.attention.recurrent_layers", by_interval)
    return [0 if skip or not any(heads) else n for n, skip in zip(counts, recurrent, strict=True)]


def _windowed_layers(metadata: Metadata, layers: int) -> list[bool]:
    key = "{arch}.attention.sliding_window_pattern"
    if isinstance(pattern := metadata.get(key), list):
        return [layer < len(pattern) and bool(pattern[layer]) for layer in range(layers)]
    period = metadata.integer(key, _WINDOW_PERIODS.get(metadata.architecture, 1))
    return [period == 0 or (layer + 1) % period != 0 for layer in range(layers)]


def _recurrent_layers(metadata: Metadata, kv_heads: list[int]) -> int:
    """In a hybrid whose layers all attend, each is recurrent too."""
    widths = metadata.get("{arch}.feed_forward_length")
    if metadata.architecture.startswith("nemotron_h") and isinstance(widths, list):
        return sum(not (count or width) for count, width in zip(kv_heads, widths, strict=False))
    return kv_heads.count(0) or len(kv_heads)


def _state_values(metadata: Metadata, heads: list[int]) -> int:
    """One recurrent layer's state, with the inputs that its convolution remembers."""

    def read(key: str, default: int = 0) -> int:
        return metadata.integer(f"{{arch}}.{key}", default)

    width, remembered = read("embedding_length"), max(read("ssm.conv_kernel") - 1, 0)
    if head := read("wkv.head_size"):
        return width * (read("token_shift_count", 2) + head)
    if length := read("shortconv.l_cache"):
        return width * (length - 1)
    if head := read("kda.head_dim"):
        return max(heads) * head * (3 * (remembered or 3) + head)
    inner, state = read("ssm.inner_size"), read("ssm.state_size")
    return remembered * (inner + 2 * read("ssm.group_count") * state) + inner * state
