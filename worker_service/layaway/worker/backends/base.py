"""What a backend implements: tokens in, logits out. All else is written once, above it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Protocol, TypeAlias, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from layaway.shared.errors import ContextLimit

Rows: TypeAlias = NDArray[np.float32]
"""One row a token: logits, or hidden states."""
Buffer: TypeAlias = NDArray[np.uint8]


class Capability(Enum):
    """The names are those of `layaway.v1.Capability`, which says what each means."""

    KV_CACHE = auto()
    HIDDEN_STATE = auto()
    STREAMING = auto()
    RAW_COMPLETION = auto()
    GRAMMAR = auto()
    MULTI_SEQUENCE = auto()
    TOKENIZER = auto()
    LOGPROBS = auto()
    SPECULATION = auto()
    PROMPT_CACHING = auto()
    EMBEDDINGS = auto()
    VISION = auto()
    RERANKING = auto()


class Pooling(Enum):
    MEAN = auto()
    FIRST = auto()
    LAST = auto()
    RANK = auto()
    """A reranker's: one score, and not a vector."""


@dataclass(frozen=True)
class Facts:
    """What can be known of a model without loading its weights."""

    format: str
    architecture: str
    parameters: int
    quantization: str
    context: int
    """The longest sequence in tokens, with the settings applied."""
    slots: int
    weight_bytes: int
    kv_token_bytes: int
    fingerprint: str
    """Of the file that is run."""
    source_fingerprint: str
    """The same for every conversion and quantization of one model."""
    capabilities: frozenset[Capability] = frozenset()
    pooling: Pooling = Pooling.MEAN
    state_bytes: int = 0
    """The recurrent state and sliding windows of all sequences, which don't grow with them."""
    least_cells: int = 0
    """If set, activation needs room for this many cells, and not for one full context.

    Unless `ctx` is set, the worker then lowers `context` to what its memory budget can hold.
    """
    context_limit: ContextLimit | None = None
    """What sets `context`."""
    shape: str = ""
    """Its architecture, dimensions and vocabulary, in words. Routers never mix two shapes."""
    compute_bytes: int = 0
    """An estimate of the buffers that a step computes in, where they count in the budget."""
    sees: bool = False
    """Its context is a `VisionContext`, which `backends/vision.py` describes."""

    def __post_init__(self) -> None:
        """Two capabilities follow from other facts, since an older backend may claim them all."""
        implied = {Capability.VISION: self.sees, Capability.RERANKING: self.pooling is Pooling.RANK}
        held = {each for each in Capability if implied.get(each, each in self.capabilities)}
        object.__setattr__(self, "capabilities", frozenset(held))

    @property
    def is_encoder(self) -> bool:
        """It reads each input whole, and generates nothing."""
        return Capability.STREAMING not in self.capabilities

    @property
    def required_bytes(self) -> int:
        """The least memory in which all of the model can be ACTIVE."""
        return self.bytes_with(self.least_cells or self.context)

    def bytes_with(self, cells: int) -> int:
        fixed = self.weight_bytes + self.state_bytes + self.compute_bytes
        return fixed + cells * self.kv_token_bytes

    def partial_context(self, memory: int) -> int:
        """The context of a model that is too large for a GPU: what a third of its memory holds."""
        return min(self.context, memory // 3 // self.kv_token_bytes)


@dataclass(frozen=True)
class MemoryUse:
    """What a model holds on one card or in host memory, in bytes."""

    device: str
    weights: int
    cache: int
    compute: int

    @property
    def total(self) -> int:
        return self.weights + self.cache + self.compute


@dataclass(frozen=True)
class Fit:
    """What went where. `layaway.v1.ModelFit` says what each field means."""

    memory: tuple[MemoryUse, ...]
    measured: bool
    layers: int
    gpu_layers: int
    cpu_expert_layers: int


@dataclass(frozen=True)
class Geometry:
    """The limits of a context. The engine stays inside them, so a backend needn't check."""

    cells: int
    """Tokens that the KV cache holds. A prefix shared through `copy` counts once."""
    sequences: int
    """Sequence ids run from 0 to one below this."""
    batch: int
    """The most tokens in a step."""
    outputs: int
    """The most rows that a step returns."""
    state_format: str
    """Two contexts can read each other's saved payloads only if this is equal."""
    device_bytes: int
    checkpoint_bytes: int = 0
    """If set, the context is a `CheckpointingContext`, and a checkpoint has about this size."""
    most_cells: int = 0
    """If set, the context is a `ResizableContext` that may grow to this many cells."""
    cell_bytes: int = 0
    """The device memory that each further cell takes."""
    pools: bool = False
    """The context is a `PoolingContext`, which `backends/pooling.py` describes."""
    fit: Fit | None = None


@dataclass(frozen=True, slots=True)
class Chunk:
    """Tokens to append to one sequence."""

    sequence: int
    start: int
    """The position of the first token, which is the sequence's length so far."""
    tokens: Sequence[int]
    outputs: int
    """Rows are wanted for this many of the last tokens."""


@dataclass(frozen=True)
class ChatHints:
    """What else a model's files say about chatting with it."""

    user_defined_tokens: frozenset[int] = frozenset()
    """Tokens that `tokenize` produces from their spelling, even without `parse_special`."""
    tool_template: str | None = None
    """The chat template for conversations with tools, if the model has a separate one."""
    sampling: Mapping[str, float] = field(default_factory=dict)
    """The sampling that the model's authors recommend, by the names in `layaway.v1.Params`."""


@dataclass(frozen=True)
class InfillTokens:
    """The tokens with which a code model is asked to fill in the middle of a file."""

    prefix: int
    suffix: int
    middle: int
    repository: int | None = None
    file: int | None = None
    """Opens each file, for a model that was trained on whole repositories."""


class Vocabulary(Protocol):
    """A tokenizer. Any thread may use it, even after its model has been unloaded.

    It may also have the attributes `chat_hints`, a `ChatHints`, and `infill`, `InfillTokens`.
    """

    @property
    def size(self) -> int: ...

    @property
    def bos(self) -> int | None: ...

    @property
    def eos(self) -> int | None:
        """The token that a chat template calls `eos_token`."""

    @property
    def end_tokens(self) -> frozenset[int]:
        """Every token that ends a reply."""

    @property
    def adds_bos(self) -> bool: ...

    @property
    def control_tokens(self) -> frozenset[int]:
        """The tokens that only `parse_special` produces."""

    @property
    def chat_template(self) -> str | None: ...

    def tokenize(
        self, text: str, *, parse_special: bool = False, add_special: bool = False
    ) -> list[int]:
        """`add_special` adds the tokens that the model opens and closes a text with."""

    def piece(self, token: int) -> bytes:
        """A token's bytes, a control token's spelling included. InvalidArgument if out of range."""

    def detokenize(self, tokens: Sequence[int]) -> str:
        """The inverse of `tokenize`, which may differ from the joined pieces in its spaces."""


def chat_hints(vocabulary: Vocabulary) -> ChatHints:
    return getattr(vocabulary, "chat_hints", ChatHints())


def infill_tokens(vocabulary: Vocabulary) -> InfillTokens | None:
    return getattr(vocabulary, "infill", None)


class Context(Protocol):
    """An ACTIVE model's sequences. Only the device's thread calls it.

    An exception fails the running requests and unloads the model.
    """

    @property
    def geometry(self) -> Geometry: ...

    def decode(self, chunks: Sequence[Chunk]) -> Rows:
        """The logits wanted, in order. They may be overwritten by the next call."""

    def embed(self, chunk: Chunk) -> Rows:
        """Like `decode`, but hidden states. Called only with the capability EMBEDDINGS."""

    def trim(self, sequence: int, length: int) -> bool:
        """Keeps the first `length` tokens. False if it can't go on from there; 0 always works."""

    def copy(self, source: int, target: int, length: int) -> bool:
        """Gives an empty sequence another's first tokens. False leaves it empty."""

    def save(self, sequence: int) -> bytes | memoryview:
        """Called only with the capability KV_CACHE."""

    def restore(self, sequence: int, payload: bytes | memoryview, length: int) -> bool:
        """Fills an empty sequence with `length` tokens. False leaves it empty."""

    def verify(self) -> None:
        """Called as each reply ends. Raises if the model's memory is damaged."""

    def close(self) -> None:
        """Gives back the device's memory."""


class CheckpointingContext(Context, Protocol):
    """Optional, for a model that overwrites part of its state as it reads."""

    def shortest_prefix(self, sequence: int) -> int:
        """The least length, other than 0, for which `trim` and `copy` work now."""

    def checkpoint(self, sequence: int) -> bytes | memoryview:
        """The part of the sequence's state that later tokens overwrite."""

    def branch(self, source: int, target: int, checkpoint: bytes | memoryview, length: int) -> bool:
        """Like `copy`, given a checkpoint of those `length` tokens. `target` may be `source`."""


class ResizableContext(Context, Protocol):
    """Optional, for a KV pool that follows use."""

    def resize(self, cells: int) -> bool:
        """Keeps every sequence, and updates `geometry`. False, with no change, if out of memory."""


@runtime_checkable
class BufferSavingContext(Protocol):
    """Optional, for a context that can save into memory that was made ready on another thread."""

    def save_into(self, sequence: int, buffer: Buffer) -> bytes | memoryview:
        """Like `save`, but writes the state to the start of `buffer` if it fits there."""


class Backend(Protocol):
    """One model on one device. Calls never overlap, and fail with a `LayawayError`."""

    def inspect(self) -> Facts:
        """Fetches and checks the files, and holds nothing. It comes before any other call."""

    def load(self) -> Vocabulary:
        """To WARM. When the model is already WARM or ACTIVE, only returns its vocabulary."""

    def activate(self, memory: int) -> Context:
        """COLD or WARM to ACTIVE, in at most `memory` bytes of the device.

        It is followed by `load`, so that from COLD the weights can go straight to the device.
        """

    def unload(self) -> None:
        """To COLD, after the context has been closed. Safe twice, and after a failure."""
