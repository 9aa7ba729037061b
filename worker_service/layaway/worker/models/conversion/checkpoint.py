"""Reads a Hugging Face checkpoint: its JSON files, and its tensors one at a time."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from layaway.shared.errors import FailedPrecondition

_INDEX = "model.safetensors.index.json"
_LENGTH_BYTES = 8


class NotConvertible(Exception):
    """Why a checkpoint can't be converted faithfully."""


@contextmanager
def refusing(name: str) -> Iterator[None]:
    try:
        yield
    except NotConvertible as reason:
        raise FailedPrecondition(
            f"can't convert {name} exactly: {reason}. "
            "Use a GGUF of this model instead: a file, or owner/repo:Q4_K_M from the hub"
        ) from None


@dataclass(frozen=True)
class Tensor:
    file: Path
    offset: int
    size_bytes: int
    dtype: str
    shape: tuple[int, ...]

    def stored(self) -> NDArray[np.uint8]:
        return np.fromfile(self.file, np.uint8, count=self.size_bytes, offset=self.offset)

    def values(self) -> NDArray[np.float32]:
        match self.dtype:
            case "F32":
                flat = self.stored().view("<f4")
            case "F16":
                flat = self.stored().view("<f2").astype(np.float32)
            case "BF16":
                # A bfloat16 is the upper half of a float32.
                flat = np.left_shift(self.stored().view("<u2"), 16, dtype=np.uint32).view("<f4")
            case _:
                raise NotConvertible(f"its weights are {self.dtype}, not F32, F16 or BF16")
        return flat.reshape(self.shape)


def read_json(path: Path, *, required: bool = True) -> dict[str, Any]:
    if not path.is_file():
        if required:
            raise NotConvertible(f"it has no {path.name}")
        return {}
    try:
        document = json.loads(path.read_bytes())
    except ValueError as error:
        raise FailedPrecondition(f"{path} is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise FailedPrecondition(f"{path} is not a JSON object")
    return document


def has_vision(folder: Path) -> bool:
    return "vision_config" in read_json(folder / "config.json", required=False)


def read_tensors(folder: Path) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for shard in _shards(folder):
        for name, tensor in _read_shard(shard):
            if name in tensors:
                raise NotConvertible(
                    f"{name} is in both {tensors[name].file.name} and {shard.name}"
                )
            tensors[name] = tensor
    return tensors


def _shards(folder: Path) -> list[Path]:
    if (whole := folder / "model.safetensors").is_file():
        return [whole]
    shard_of = read_json(folder / _INDEX, required=False).get("weight_map")
    if not isinstance(shard_of, dict):
        return sorted(folder.glob("*.safetensors"))
    # Only the base name is used, so that an index can't point outside its folder.
    return sorted({folder / Path(str(name)).name for name in shard_of.values()})


def _read_shard(path: Path) -> Iterator[tuple[str, Tensor]]:
    if not path.is_file():
        raise FailedPrecondition(f"{path} is missing, and {_INDEX} lists it")
    # The library checks the whole layout, but can't hand bfloat16 to numpy.
    try:
        with safe_open(path, "numpy"):
            pass
    except SafetensorError as error:
        raise FailedPrecondition(f"{path} is truncated or damaged: {error}") from None

    with path.open("rb") as file:
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        entries = json.loads(file.read(length))
    entries.pop("__metadata__", None)
    for name, entry in entries.items():
        start, end = entry["data_offsets"]
        offset = _LENGTH_BYTES + length + start
        yield name, Tensor(path, offset, end - start, entry["dtype"], tuple(entry["shape"]))
