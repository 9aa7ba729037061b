"""Builds a `ModelFile` from a GGUF's header."""

from collections import Counter
from pathlib import Path

from gguf.constants import GGMLQuantizationType, LlamaFileType

from layaway.shared.errors import FailedPrecondition
from layaway.worker.models import fingerprints
from layaway.worker.models.checks import check_model
from layaway.worker.models.header import TensorInfo, naming_damage, read_header, split_parts
from layaway.worker.models.memory import read_memory_layout, read_tensor_layout
from layaway.worker.models.metadata import Metadata
from layaway.worker.models.model_file import MemoryLayout, ModelFile, TensorLayout

_FILE_TYPES = {int(kind): kind.name.partition("_")[2] for kind in LlamaFileType}
_TENSOR_TYPES = {int(kind): kind.name for kind in GGMLQuantizationType}


def describe(parts: list[Path], source_fingerprint: str | None = None) -> ModelFile:
    """`source_fingerprint` is used if the file doesn't carry its own."""
    headers = [read_header(part) for part in parts]
    metadata = Metadata(headers[0].metadata)
    tensors = [tensor for header in headers for tensor in header.tensors]
    with naming_damage(parts[0]):
        check_model(metadata, len(parts), tensors)
        layers = metadata.integer("{arch}.block_count")
        context_length = metadata.integer("{arch}.context_length", low=1)
        memory = read_memory_layout(metadata, layers)

    fingerprint = fingerprints.of_files(parts)
    return ModelFile(
        path=parts[0],
        size_bytes=sum(part.stat().st_size for part in parts),
        fingerprint=fingerprint,
        source_fingerprint=metadata.text(fingerprints.SOURCE_KEY)
        or source_fingerprint
        or fingerprint,
        architecture=metadata.architecture,
        parameters=sum(tensor.elements for tensor in tensors),
        quantization=_quantization(metadata, tensors),
        context_length=context_length,
        layers=layers,
        memory=memory,
    )


def describe_projector(path: Path) -> ModelFile:
    header = read_header(path)
    metadata = Metadata(header.metadata)
    if metadata.architecture != "clip" or not metadata.get("clip.has_vision_encoder"):
        raise FailedPrecondition(f"{path} is not a projector for images")
    fingerprint = fingerprints.of_files([path])
    return ModelFile(
        path=path,
        size_bytes=path.stat().st_size,
        fingerprint=fingerprint,
        source_fingerprint=fingerprint,
        architecture=metadata.architecture,
        parameters=sum(tensor.elements for tensor in header.tensors),
        quantization=_quantization(metadata, header.tensors) if header.tensors else "",
        context_length=0,
        layers=0,
        memory=MemoryLayout(),
    )


def describe_memory(first_part: Path) -> MemoryLayout:
    metadata = Metadata(read_header(first_part).metadata)
    with naming_damage(first_part):
        return read_memory_layout(metadata, metadata.integer("{arch}.block_count"))


def describe_tensors(first_part: Path) -> TensorLayout:
    headers = [read_header(part) for part in split_parts(first_part)]
    tensors = [tensor for header in headers for tensor in header.tensors]
    with naming_damage(first_part):
        return read_tensor_layout(Metadata(headers[0].metadata), tensors)


def _quantization(metadata: Metadata, tensors: list[TensorInfo]) -> str:
    declared = metadata.get("general.file_type")
    if isinstance(declared, int) and (name := _FILE_TYPES.get(declared)):
        return name
    elements: Counter[int] = Counter()
    for tensor in tensors:
        elements[tensor.ggml_type] += tensor.elements
    return _TENSOR_TYPES.get(elements.most_common(1)[0][0], "unknown")
