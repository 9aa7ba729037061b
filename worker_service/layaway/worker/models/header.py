"""Reads the header of a GGUF that may be damaged.

`gguf.GGUFReader` takes seconds over a large vocabulary and believes every count, and ggml's reader
only logs why it refuses a file.
"""

import math
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from gguf.constants import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGUFValueType

from layaway.shared.errors import FailedPrecondition, NotFound

# Strings stay bytes, as tokens needn't be valid UTF-8.
Scalar = int | float | bytes
Value = Scalar | list[Scalar]

SPLIT_SUFFIX = re.compile(r"-(?P<number>\d{5})-of-(?P<count>\d{5})\.gguf$")

_VERSIONS = (2, 3)
_MAX_DIMENSIONS = 4
_BLOCKS = {int(kind): sizes for kind, sizes in GGML_QUANT_SIZES.items()}
_FORMATS: dict[int, str] = {
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.FLOAT64: "d",
    GGUFValueType.BOOL: "?",
}


class Damaged(Exception):
    """What is wrong with a GGUF. The message is appended to the file's name."""


@dataclass(frozen=True)
class TensorInfo:
    name: str
    elements: int
    ggml_type: int
    offset: int

    @property
    def size_bytes(self) -> int:
        """0 for a type that is newer than the `gguf` package, which llama.cpp then judges."""
        block_elements, block_bytes = _BLOCKS.get(self.ggml_type, (1, 0))
        return self.elements // block_elements * block_bytes


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Value]
    tensors: list[TensorInfo]
    data_start: int
    """The place in the file from which tensors' offsets count."""


def split_parts(path: Path) -> list[Path]:
    """All the files of the model that `path` is one of, in order."""
    suffix = SPLIT_SUFFIX.search(path.name)
    count = int(suffix["count"]) if suffix else 0
    if not suffix or not count:
        return [path]
    stem = path.name[: suffix.start()]
    parts = [path.with_name(f"{stem}-{n:05}-of-{count:05}.gguf") for n in range(1, count + 1)]
    for part in parts:
        if not part.is_file():
            raise NotFound(f"{path} is one of {count} parts, and {part.name} is missing")
    return parts


def read_header(path: Path) -> Header:
    with naming_damage(path), path.open("rb") as file:
        return _Reader(file, path.stat().st_size).header()


@contextmanager
def naming_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except Damaged as damage:
        raise FailedPrecondition(f"{path} {damage}") from None


class _Reader:
    def __init__(self, file: BinaryIO, size: int) -> None:
        self._file = file
        self._size = size
        self._position = 0

    def header(self) -> Header:
        magic = self._take(min(4, self._size))
        if magic != b"GGUF":
            found = f"it starts with {magic!r}" if magic else "it is empty"
            raise Damaged(f"is not a GGUF file: {found}")
        version = self._integer(4)
        if version not in _VERSIONS:
            raise Damaged(f"is GGUF version {version}, and only versions 2 and 3 can be read")

        tensor_count, key_count = self._count(), self._count()
        metadata = {self._name(): self._value() for _ in range(key_count)}
        tensors = [self._tensor() for _ in range(tensor_count)]

        alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        if not isinstance(alignment, int) or alignment < 1 or alignment.bit_count() != 1:
            raise Damaged("is damaged: general.alignment is not a power of two")
        data_start = self._position + -self._position % alignment
        needed = max((data_start + t.offset + t.size_bytes for t in tensors), default=0)
        if needed > self._size:
            raise Damaged(f"is truncated: it has {self._size} bytes, and its tensors need {needed}")
        return Header(metadata, tensors, data_start)

    def _tensor(self) -> TensorInfo:
        name, dimensions = self._name(), self._integer(4)
        if dimensions > _MAX_DIMENSIONS:
            raise Damaged(f"is damaged: a tensor has {dimensions} dimensions")
        elements = math.prod(self._integer(8) for _ in range(dimensions))
        return TensorInfo(name, elements, ggml_type=self._integer(4), offset=self._integer(8))

    def _value(self) -> Value:
        kind = self._integer(4)
        if kind == GGUFValueType.ARRAY:
            return self._scalars(kind=self._integer(4), count=self._count())
        return self._scalars(kind, 1)[0]

    def _scalars(self, kind: int, count: int) -> list[Scalar]:
        if kind == GGUFValueType.STRING:
            return [self._take(self._integer(8)) for _ in range(count)]
        if kind not in _FORMATS:
            raise Damaged(f"is damaged: a value before byte {self._position} has type {kind}")
        layout = struct.Struct(f"<{count}{_FORMATS[kind]}")
        return list(layout.unpack(self._take(layout.size)))

    def _name(self) -> str:
        name = self._take(self._integer(8))
        if not name:
            raise Damaged(f"is damaged: the name before byte {self._position} is empty")
        return name.decode(errors="replace")

    def _count(self) -> int:
        """A number of items that follow, none of which is shorter than a byte."""
        count = self._integer(8)
        self._require(count)
        return count

    def _integer(self, size: int) -> int:
        return int.from_bytes(self._take(size), "little")

    def _take(self, size: int) -> bytes:
        self._require(size)
        self._position += size
        return self._file.read(size)

    def _require(self, size: int) -> None:
        if self._position + size > self._size:
            raise Damaged(
                f"is truncated or damaged: it has {self._size} bytes, "
                f"and its header runs on to byte {self._position + size}"
            )
