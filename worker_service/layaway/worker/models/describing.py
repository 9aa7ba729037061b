"""Checks a GGUF's metadata for what would abort llama.cpp, and sums the model up."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from gguf.constants import GGMLQuantizationType, LlamaFileType

from layaway.shared.errors import FailedPrecondition
from layaway.worker.models import fingerprints
from layaway.worker.models.header import Damaged, TensorInfo, Value, read_header
from layaway.worker.models.model_file import ModelFile

# llama.cpp keeps per-layer settings in arrays of this length.
MAX_LAYERS = 512
_MAX_INT32 = 2**31 - 1
_FILE_TYPES = {int(kind): kind.name.partition("_")[2] for kind in LlamaFileType}
_TENSOR_TYPES = {int(kind): kind.name for kind in GGMLQuantizationType}


def describe(parts: list[Path], origin: str | None = None) -> ModelFile:
    """`origin` is the source fingerprint for a file that doesn't carry one."""
    headers = [read_header(part) for part in parts]
    metadata = _Metadata(headers[0].metadata)
    tensors = [tensor for header in headers for tensor in header.tensors]
    try:
        _check_kind(metadata, len(parts), tensors)
        _check_vocabulary(metadata)
        _check_experts(metadata)
        layers = metadata.integer("{arch}.block_count", low=1, high=MAX_LAYERS)
        context_length = metadata.integer("{arch}.context_length", low=1)
        kv_values_per_token = _kv_values_per_token(metadata, layers)
    except Damaged as damage:
        raise FailedPrecondition(f"{parts[0]} {damage}") from None

    fingerprint = fingerprints.of_files(parts)
    return ModelFile(
        path=parts[0],
        size_bytes=sum(part.stat().st_size for part in parts),
        fingerprint=fingerprint,
        source_fingerprint=metadata.text(fingerprints.SOURCE_KEY) or origin or fingerprint,
        architecture=metadata.architecture,
        parameters=sum(tensor.elements for tensor in tensors),
        quantization=_quantization(metadata, tensors),
        context_length=context_length,
        layers=layers,
        kv_values_per_token=kv_values_per_token,
    )


@dataclass(frozen=True)
class _Metadata:
    """Typed access to a header's values. `{arch}` in a key stands for the architecture."""

    values: dict[str, Value]

    @property
    def architecture(self) -> str:
        return self.text("general.architecture")

    def get(self, key: str) -> Value | None:
        return self.values.get(self._expand(key))

    def text(self, key: str) -> str:
        value = self.values.get(key)
        return value.decode(errors="replace") if isinstance(value, bytes) else ""

    def integer(
        self, key: str, default: int | None = None, *, low: int = 0, high: int = _MAX_INT32
    ) -> int:
        value = self.get(key)
        if value is None and default is not None:
            return default
        return self._in_range(key, value, low, high)

    def per_layer(self, key: str, default: list[int]) -> list[int]:
        """A setting that is either one number, or one for each layer."""
        value = self.get(key)
        if value is None:
            return default
        values = value if isinstance(value, list) else [value] * len(default)
        if len(values) != len(default):
            raise Damaged(
                f"is damaged: {self._expand(key)} has {len(values)} values "
                f"for {len(default)} layers"
            )
        return [self._in_range(key, each, 0, _MAX_INT32) for each in values]

    def _in_range(self, key: str, value: Value | None, low: int, high: int) -> int:
        if isinstance(value, int) and low <= value <= high:
            return value
        found = "missing" if value is None else f"{value!r:.40}"
        raise Damaged(
            f"is damaged: {self._expand(key)} is {found}, and must be from {low} to {high}"
        )

    def _expand(self, key: str) -> str:
        return key.replace("{arch}", self.architecture)


def _check_kind(metadata: _Metadata, parts: int, tensors: list[TensorInfo]) -> None:
    declared_parts = max(1, metadata.integer("split.count", 1))
    if declared_parts != parts:
        raise Damaged(
            f"is one of {declared_parts} parts, which must be in one folder "
            f"with names that end like -00001-of-{declared_parts:05}.gguf"
        )
    if not metadata.architecture:
        raise Damaged("is not a model: general.architecture is missing")
    if metadata.architecture == "clip":
        raise Damaged("is a multimodal projector, not a language model")
    if metadata.text("general.type") == "adapter":
        raise Damaged("is an adapter, not a whole model")
    if not tensors:
        raise Damaged("holds no weights")


def _check_vocabulary(metadata: _Metadata) -> None:
    tokens = metadata.get("tokenizer.ggml.tokens")
    if not isinstance(tokens, list) or not tokens or not isinstance(tokens[0], bytes):
        raise Damaged("has no vocabulary: tokenizer.ggml.tokens is not a list of strings")
    # llama.cpp gives empty tokens names of their own.
    for token, count in Counter(filter(None, tokens)).most_common(1):
        if count > 1:
            raise Damaged(f"is damaged: the token {token!r:.40} is in its vocabulary {count} times")


def _check_experts(metadata: _Metadata) -> None:
    experts = metadata.integer("{arch}.expert_count", 0)
    if not isinstance(metadata.get("{arch}.expert_used_count"), list):
        low = min(1, experts)
        metadata.integer("{arch}.expert_used_count", None if experts else 0, low=low, high=experts)


def _kv_values_per_token(metadata: _Metadata, layers: int) -> int:
    """An upper bound for models whose layers share or compress their cache."""
    width = metadata.integer("{arch}.embedding_length", low=1)
    heads = metadata.per_layer("{arch}.attention.head_count", [0] * layers)
    kv_heads = metadata.per_layer("{arch}.attention.head_count_kv", heads)
    if not any(heads) or metadata.get("{arch}.attention.causal") is False:
        return 0
    head_width = width // max(heads)
    key_width = metadata.integer("{arch}.attention.key_length", head_width, low=1)
    value_width = metadata.integer("{arch}.attention.value_length", head_width, low=1)
    # Some hybrids attend in every n-th layer only, and don't say so in their head counts.
    interval = metadata.integer("{arch}.full_attention_interval", 1, low=1)
    return sum(kv_heads[interval - 1 :: interval]) * (key_width + value_width)


def _quantization(metadata: _Metadata, tensors: list[TensorInfo]) -> str:
    declared = metadata.get("general.file_type")
    if isinstance(declared, int) and (name := _FILE_TYPES.get(declared)):
        return name
    elements: Counter[int] = Counter()
    for tensor in tensors:
        elements[tensor.ggml_type] += tensor.elements
    return _TENSOR_TYPES.get(elements.most_common(1)[0][0], "unknown")
