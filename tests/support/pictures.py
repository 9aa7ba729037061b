"""Generated pictures, and seeded projectors that let the seeded models see them."""

import base64
import io
import struct
import zlib

import numpy as np
from PIL import Image, ImageDraw

from tests.support import ggufs

_WIDTH, _PATCH = 64, 4


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def shape(colour, kind, format="PNG", size=(512, 128)):
    """A circle, square or triangle on white. SmolVLM cuts a wide picture into the fewest tiles."""
    image = Image.new("RGB", size, "white")
    centre, radius = (size[0] // 2, size[1] // 2), min(size) * 2 // 5
    if kind == "circle":
        ImageDraw.Draw(image).circle(centre, radius, colour)
    else:
        sides = {"triangle": 3, "square": 4}[kind]
        ImageDraw.Draw(image).regular_polygon((centre, radius), sides, fill=colour)
    return saved(image, format)


def noise(seed, size=(64, 48)):
    values = np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8)
    return saved(Image.fromarray(values))


def declaring(width, height):
    """A PNG of a few bytes, whose header claims this size."""
    data = noise(0, (8, 8))
    return data[:8] + _chunk(b"IHDR", struct.pack(">II", width, height) + data[24:29]) + data[33:]


def with_palette(**chunks):
    """A PNG of one pixel, which is colour 0. These chunks come before the pixel."""
    header = struct.pack(">IIBBBBB", 1, 1, 8, 3, 0, 0, 0)
    every = {"IHDR": header, **chunks, "IDAT": zlib.compress(bytes(2)), "IEND": b""}
    return noise(0)[:8] + b"".join(_chunk(name.encode(), data) for name, data in every.items())


def _chunk(name, data):
    return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))


def data_url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def write_qwen(path, seed=0, context=2048):
    """Qwen2-VL's language model: attention in every layer, with M-RoPE."""
    model = ggufs._Model("qwen2vl", seed, context)
    model.settings({"rope.dimension_sections": [8, 12, 12, 0]})
    for layer in range(ggufs.LAYERS):
        model.attention(layer)
        model.feed_forward(layer)
    model.head()
    return model.write(path)


def write_qwen_projector(path, seed=0):
    """An image takes a token for each 8 by 8 pixels, but only max(rows, columns) positions."""
    model = _encoder("qwen2vl_merger", seed)
    model.random("v.patch_embd.weight.1", (_WIDTH, 3, _PATCH, _PATCH), 1 / 4)
    _linear(model, "mm.0", 4 * _WIDTH, 4 * _WIDTH)
    _linear(model, "mm.2", ggufs.WIDTH, 4 * _WIDTH)
    return model.write(path)


def write_gemma_projector(path, seed=0):
    """An image takes 64 tokens, which all attend to each other."""
    model = _encoder("gemma3", seed)
    model.settings({"vision.projector.scale_factor": 2})
    model.random("v.position_embd.weight", (256, _WIDTH))
    model.norm("mm.soft_emb_norm")
    model.matrix("mm.input_projection", _WIDTH, ggufs.WIDTH)
    return model.write(path)


def _encoder(kind, seed):
    model = ggufs._Model("clip", seed, 0, _WIDTH)
    model.metadata, model.tensors = {}, {}
    model.settings({"has_vision_encoder": True, "projector_type": kind, "use_gelu": True})
    vision = {
        "embedding_length": _WIDTH,
        "feed_forward_length": _WIDTH,
        "block_count": 1,
        "attention.head_count": 1,
        "attention.layer_norm_epsilon": 1e-6,
        "projection_dim": ggufs.WIDTH,
        "image_size": 64,
        "patch_size": _PATCH,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
    model.settings({f"vision.{key}": value for key, value in vision.items()})
    model.random("v.patch_embd.weight", (_WIDTH, 3, _PATCH, _PATCH), 1 / 4)
    for name in ("attn_q", "attn_k", "attn_v", "attn_out", "ffn_up", "ffn_down"):
        _linear(model, f"v.blk.0.{name}", _WIDTH, _WIDTH)
    for name in ("ln1", "ln2"):
        model.norm(f"v.blk.0.{name}")
    return model


def _linear(model, name, rows, columns):
    model.matrix(name, rows, columns)
    model.random(f"{name}.bias", (rows,), 1 / 8)
