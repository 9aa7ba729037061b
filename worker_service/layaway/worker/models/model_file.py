"""What is known about a model before any of it is loaded."""

from dataclasses import dataclass
from pathlib import Path

EXPERTS = r"ffn_\w+exps\."
"""The pattern of the experts' tensors, after a layer's `blk.N.`."""


@dataclass(frozen=True)
class MemoryLayout:
    """What a sequence keeps, in numbers of values over all layers."""

    token_values: int = 0
    """Keys and values for each token, in the layers that attend to all tokens."""
    window: int = 0
    window_token_values: int = 0
    """The same in the layers that attend only to the last `window` tokens."""
    state_values: int = 0
    """The recurrent state, which doesn't grow."""


@dataclass(frozen=True)
class TensorLayout:
    """The sizes from which a model's share of a GPU is estimated."""

    input_bytes: int
    output_bytes: int
    layer_bytes: tuple[int, ...]
    expert_bytes: tuple[int, ...]
    """The part of each layer that is experts."""
    activation_values: int
    """About the most values that a layer holds at once for a token."""
    vocabulary: int
    """The logits of a token. An encoder has none."""
    heads: int


@dataclass(frozen=True)
class ModelFile:
    path: Path
    """The file to open: the first part, if the model is split."""
    size_bytes: int
    """Of all parts together."""
    fingerprint: str
    """Changes with any byte of the file. `fingerprints.py` has the definition."""
    source_fingerprint: str
    """Shared by every conversion and quantization of the same weights."""
    architecture: str
    parameters: int
    quantization: str
    """As llama.cpp names it: `Q8_0`, `Q4_K_M`, `F16`."""
    context_length: int
    """The context that the model was trained for, in tokens."""
    layers: int
    memory: MemoryLayout
    projector: str = ""
    """The source of the projector that comes with it, if one does."""
