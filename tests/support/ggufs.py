"""Tiny seeded GGUFs that llama.cpp loads and runs, one for each kind of cache.

Their text is noise, but their logits depend on the whole context, so a wrong cache shows. Control
tokens always get the logit 0, so a greedy reply doesn't end by itself.

A seed gives the same bytes on any machine. A saved-state fixture depends on `write_llama`'s.
"""

import hashlib
import math
from pathlib import Path

import gguf
import numpy as np
from gguf.vocab import bytes_to_unicode

CONTROL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
END_OF_TEXT, IM_START, IM_END = range(3)
# Ġ is a space.
MERGES = [
    *("Ġ t", "h e", "Ġt he", "Ġ a", "i n", "e r", "o n", "r e", "a t", "e n", "Ġ s", "o r"),
    *("Ġ w", "e s", "Ġ c", "i s", "i t", "a n", "Ġ o", "Ġo f", "n d", "Ġa nd", "in g", "Ġt o"),
    *("Ġ in", "Ġ is", "o u", "a r", "a l", "l e", "Ġ b", "Ġ f", "Ġ p", "Ġ m", "Ġ d", "Ġ h"),
    *("u s", "us er", "a s", "s t", "l l", "ll o", "e d", "i c", "i on", "Ġ l", "Ġ n", "o m"),
    *("en t", "r o", "c t", "Ġ e", "Ġ g", "e t", "l y", "Ġ y", "Ġy ou", "v e", "Ġ Ġ", '" :', '{ "'),
]
# The token of byte b is len(CONTROL_TOKENS) + b.
TOKENS = [
    *CONTROL_TOKENS,
    *(bytes_to_unicode()[byte] for byte in range(256)),
    *(merge.replace(" ", "") for merge in MERGES),
]
VOCAB_SIZE = len(TOKENS)
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
_TURN = "{{ '<|im_start|>' + message['role'] + '\\n' + %s + '<|im_end|>\\n' }}"
THINKING_TEMPLATE = (
    "{% set last = namespace(user=0) %}"
    "{% for message in messages %}"
    "{% if message['role'] == 'user' %}{% set last.user = loop.index0 %}{% endif %}"
    "{% endfor %}"
    "{% for message in messages %}"
    "{% set recent = message['role'] == 'assistant' and loop.index0 > last.user %}"
    + _TURN
    % "('<think>\\n\\n</think>\\n\\n' if recent else '') + message['content'] | trim"
    + "{% endfor %}"
    "{% if add_generation_prompt %}"
    "{{ '<|im_start|>assistant\\n<think>\\n\\n</think>\\n\\n' }}"
    "{% endif %}"
)
"""Like Qwen3.5's, it keeps think tags only in the turns after the last user message."""
CHANNEL_TEMPLATE = (
    "{% for message in messages %}" + _TURN % "message['content'] | trim" + "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n[thought]\\n[/]' }}{% endif %}"
)
"""Like Gemma 4's, it opens a reply with an empty thought, which no earlier turn has."""
RERANK_TEMPLATE = "<|im_start|>user\nQuery: {query}\nDocument: {document}<|im_end|>\n"

# Heads of 64 suit flash attention on every device, and quantized KV types.
WIDTH, KV_HEADS, HEAD_WIDTH, INNER, LAYERS = 128, 1, 64, 128, 2
SSM_INNER, SSM_STATE, SSM_RANK, SSM_KERNEL = 2 * WIDTH, 16, 8, 4


def noise(seed, name, shape):
    """Uniform in [-1, 1), from a hash: numpy's generators may change between releases."""
    data = hashlib.shake_256(f"{seed} {name}".encode()).digest(2 * math.prod(shape))
    return (np.frombuffer(data, "<i2").astype(np.float32) / 32768).reshape(shape)


def write_llama(path, seed=0, context=2048, *, metadata=None, tensors_per_part=0):
    """`metadata` overrides keys, or with None drops them. A split model returns its first part."""
    model = _Model("llama", seed, context)
    for layer in range(LAYERS):
        model.attention(layer)
        model.feed_forward(layer)
    model.head()
    return model.write(path, metadata, tensors_per_part)


def write_experts(path, seed=0, context=2048, *, layers=4, experts=16):
    """Mixtral: two experts for each token. They are most of the file."""
    model = _Model("llama", seed, context)
    model.settings({"block_count": layers, "expert_count": experts, "expert_used_count": 2})
    for layer in range(layers):
        model.attention(layer)
        model.norm(f"blk.{layer}.ffn_norm")
        model.matrix(f"blk.{layer}.ffn_gate_inp", experts, WIDTH, gain=4)
        for name in ("gate", "up", "down"):
            shape = (experts, WIDTH, WIDTH)
            model.random(f"blk.{layer}.ffn_{name}_exps.weight", shape, math.sqrt(3 / WIDTH))
    model.head()
    return model.write(path)


def write_recurrent(path, seed=0, context=2048):
    """Mamba: one state for each sequence, and no KV cache."""
    model = _Model("mamba", seed, context)
    model.settings({"attention.head_count": 0, "attention.head_count_kv": 0})
    for layer in range(LAYERS):
        model.state_space(layer)
    model.head()
    return model.write(path)


def write_hybrid(path, seed=0, context=2048):
    """Jamba: a Mamba layer, then an attention layer."""
    model = _Model("jamba", seed, context)
    model.settings({"attention.head_count_kv": [0, KV_HEADS]})
    model.state_space(0)
    for name, width in (("dt", SSM_RANK), ("b", SSM_STATE), ("c", SSM_STATE)):
        model.norm(f"blk.0.ssm_{name}_norm", width)
    model.attention(1)
    for layer in range(LAYERS):
        model.feed_forward(layer)
    model.head()
    return model.write(path)


def write_delta_net(
    path, seed=0, context=2048, *, layers=LAYERS, width=WIDTH, letters=False, metadata=None
):
    """Qwen3.5: gated delta-net layers, with an attention layer after each.

    With `letters`, a greedy reply has only those.
    """
    model = _Model("qwen35", seed, context, width)
    heads, conv = width // HEAD_WIDTH, 3 * width
    model.settings(
        {
            "block_count": layers,
            "full_attention_interval": 2,
            "rope.dimension_sections": [11, 11, 10, 0],
            "ssm.conv_kernel": SSM_KERNEL,
            "ssm.inner_size": width,
            "ssm.state_size": HEAD_WIDTH,
            "ssm.time_step_rank": heads,
            "ssm.group_count": heads,
        }
    )
    for layer in range(layers):
        block = f"blk.{layer}"
        model.feed_forward(layer, norm="post_attention_norm")
        if layer % 2:
            model.attention(layer)
            model.matrix(f"{block}.attn_q", 2 * width, width, gain=2)  # With a gate for each head.
            for name in ("attn_q_norm", "attn_k_norm"):
                model.norm(f"{block}.{name}", HEAD_WIDTH)
            continue
        model.norm(f"{block}.attn_norm")
        model.norm(f"{block}.ssm_norm", HEAD_WIDTH)
        for name, rows in (("attn_qkv", conv), ("attn_gate", width), ("ssm_out", width)):
            model.matrix(f"{block}.{name}", rows, width)
        for name in ("ssm_alpha", "ssm_beta"):
            model.matrix(f"{block}.{name}", heads, width)
        model.matrix(f"{block}.ssm_conv1d", conv, SSM_KERNEL)
        model.random(f"{block}.ssm_dt.bias", (heads,), mean=-2)
        model.random(f"{block}.ssm_a", (heads,), scale=1 / 64, mean=-1 / 32)
    model.head()
    if letters:
        model.tensors["output.weight"][[not (it.isascii() and it.isalpha()) for it in TOKENS]] = 0
    return model.write(path, metadata)


def write_sliding_window(path, seed=0, context=2048, window=16, embedder=False):
    """Gemma 3: a layer that sees the last `window` tokens, then one that sees them all.

    As an `embedder` it is EmbeddingGemma, an encoder whose header doesn't say so.
    """
    model = _Model("gemma-embedding" if embedder else "gemma3", seed, context)
    model.settings({"pooling_type": int(gguf.PoolingType.MEAN) if embedder else None})
    model.settings({"attention.sliding_window": window, "attention.sliding_window_pattern": 2})
    # Gemma multiplies its embeddings by the square root of their width.
    model.tensors["token_embd.weight"] /= 16
    for layer in range(LAYERS):
        model.attention(layer)
        model.feed_forward(layer)
        for name in ("attn_q_norm", "attn_k_norm"):
            model.norm(f"blk.{layer}.{name}", HEAD_WIDTH)
        for name in ("post_attention_norm", "post_ffw_norm"):
            model.norm(f"blk.{layer}.{name}")
    model.head()
    return model.write(path)


def write_causal_reranker(path, seed=0, context=512):
    """Qwen3-Reranker: a language model with a template for pairs, and a head for yes and no."""
    model = _Model("qwen3", seed, context)
    model.settings({"pooling_type": int(gguf.PoolingType.RANK)})
    model.settings({"classifier.output_labels": ["yes", "no"]})
    model.metadata["tokenizer.chat_template.rerank"] = RERANK_TEMPLATE
    for layer in range(LAYERS):
        model.attention(layer)
        model.feed_forward(layer)
        for name in ("attn_q_norm", "attn_k_norm"):
            model.norm(f"blk.{layer}.{name}", HEAD_WIDTH)
    model.head()
    model.matrix("cls.output", 2, WIDTH)
    return model.write(path)


def write_encoder(path, seed=0, context=512, pooling=gguf.PoolingType.CLS):
    """BERT: embeddings only, pooled its own way. With no `pooling` it is a reranker."""
    model = _Model("bert", seed, context)
    model.metadata["tokenizer.ggml.token_type_count"] = 2
    del model.metadata["tokenizer.chat_template"]
    model.settings(
        {
            "attention.causal": False,
            "attention.layer_norm_epsilon": 1e-5,
            "pooling_type": pooling and int(pooling),
        }
    )
    if pooling is None:
        model.matrix("cls", WIDTH, WIDTH)
        model.matrix("cls.output", 1, WIDTH)
    model.random("token_types.weight", (2, WIDTH))
    model.random("position_embd.weight", (context, WIDTH))
    norms = ["token_embd_norm"]
    for layer in range(LAYERS):
        model.attention(layer, normed=False)
        model.random(f"blk.{layer}.attn_output.bias", (WIDTH,), 1 / 8)
        model.matrix(f"blk.{layer}.ffn_up", INNER, WIDTH)
        model.matrix(f"blk.{layer}.ffn_down", WIDTH, INNER)
        norms += [f"blk.{layer}.attn_output_norm", f"blk.{layer}.layer_output_norm"]
    for name in norms:
        model.norm(name)
        model.random(f"{name}.bias", (WIDTH,), 1 / 8)
    return model.write(path)


class _Model:
    def __init__(self, architecture, seed, context, width=WIDTH):
        self.width = width
        self.architecture = architecture
        self.seed = seed
        self.tensors = {}
        types = [gguf.TokenType.CONTROL] * len(CONTROL_TOKENS)
        types += [gguf.TokenType.NORMAL] * (VOCAB_SIZE - len(types))
        self.metadata = {
            "tokenizer.ggml.model": "gpt2",
            "tokenizer.ggml.pre": "gpt-2",
            "tokenizer.ggml.tokens": TOKENS,
            "tokenizer.ggml.token_type": [int(kind) for kind in types],
            "tokenizer.ggml.merges": MERGES,
            "tokenizer.ggml.bos_token_id": END_OF_TEXT,
            "tokenizer.ggml.eos_token_id": IM_END,
            "tokenizer.ggml.add_bos_token": False,
            "tokenizer.chat_template": CHAT_TEMPLATE,
        }
        self.settings(
            {
                "context_length": context,
                "block_count": LAYERS,
                "embedding_length": self.width,
                "feed_forward_length": self.width,
                "attention.head_count": width // HEAD_WIDTH,
                "attention.head_count_kv": KV_HEADS,
                "attention.layer_norm_rms_epsilon": 1e-5,
            }
        )
        self.random("token_embd.weight", (VOCAB_SIZE, self.width))

    def settings(self, values):
        self.metadata |= {f"{self.architecture}.{key}": value for key, value in values.items()}

    def random(self, name, shape, scale=1.0, mean=0.0):
        self.tensors[name] = noise(self.seed, name, shape) * np.float32(scale) + np.float32(mean)

    def matrix(self, name, rows, columns, gain=1.0):
        """With a gain of 1, the outputs are as large as the inputs."""
        self.random(f"{name}.weight", (rows, columns), gain * math.sqrt(3 / columns))

    def norm(self, name, width=None):
        self.random(f"{name}.weight", (width or self.width,), scale=1 / 4, mean=1)

    def attention(self, layer, normed=True):
        if normed:
            self.norm(f"blk.{layer}.attn_norm")
        self.matrix(f"blk.{layer}.attn_q", self.width, self.width, gain=2)
        self.matrix(f"blk.{layer}.attn_k", KV_HEADS * HEAD_WIDTH, self.width)
        self.matrix(f"blk.{layer}.attn_v", KV_HEADS * HEAD_WIDTH, self.width)
        # What is read from the context outweighs the current token.
        self.matrix(f"blk.{layer}.attn_output", self.width, self.width, gain=4)

    def feed_forward(self, layer, norm="ffn_norm"):
        self.norm(f"blk.{layer}.{norm}")
        self.matrix(f"blk.{layer}.ffn_gate", self.width, self.width)
        self.matrix(f"blk.{layer}.ffn_up", self.width, self.width)
        self.matrix(f"blk.{layer}.ffn_down", self.width, self.width)

    def state_space(self, layer):
        self.settings(
            {
                "ssm.conv_kernel": SSM_KERNEL,
                "ssm.inner_size": SSM_INNER,
                "ssm.state_size": SSM_STATE,
                "ssm.time_step_rank": SSM_RANK,
            }
        )
        block = f"blk.{layer}"
        self.norm(f"{block}.attn_norm")
        self.matrix(f"{block}.ssm_in", 2 * SSM_INNER, WIDTH)
        self.matrix(f"{block}.ssm_conv1d", SSM_INNER, SSM_KERNEL)
        self.random(f"{block}.ssm_conv1d.bias", (SSM_INNER,), 1 / 8)
        self.matrix(f"{block}.ssm_x", SSM_RANK + 2 * SSM_STATE, SSM_INNER)
        self.matrix(f"{block}.ssm_dt", SSM_INNER, SSM_RANK)
        self.random(f"{block}.ssm_dt.bias", (SSM_INNER,), mean=-2)
        # The state decays over hundreds of tokens.
        self.random(f"{block}.ssm_a", (SSM_INNER, SSM_STATE), scale=1 / 64, mean=-1 / 64)
        self.random(f"{block}.ssm_d", (SSM_INNER,))
        self.matrix(f"{block}.ssm_out", WIDTH, SSM_INNER)

    def head(self):
        self.norm("output_norm")
        self.matrix("output", VOCAB_SIZE, self.width, gain=3)
        self.tensors["output.weight"][: len(CONTROL_TOKENS)] = 0

    def write(self, path, metadata=None, tensors_per_part=0):
        writer = gguf.GGUFWriter(Path(path), self.architecture, split_max_tensors=tensors_per_part)
        adders = {
            bool: writer.add_bool,
            int: writer.add_uint32,
            float: writer.add_float32,
            str: writer.add_string,
            list: writer.add_array,
        }
        for key, value in (self.metadata | (metadata or {})).items():
            if value is not None:
                adders[type(value)](key, value)
        for name, values in self.tensors.items():
            writer.add_tensor(name, values)
        first_part = writer.format_shard_names(Path(path))[0]
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return first_part
