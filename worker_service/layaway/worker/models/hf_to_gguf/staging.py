"""Makes a copy of a checkpoint that holds data and nothing else.

llama.cpp's converter tells transformers to trust a model's own code. So it never sees the model's
folder, only a copy with no code, no pickle, and no `auto_map`, which is how a model names code.
"""

import json
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file

from layaway.shared.errors import FailedPrecondition
from layaway.worker.models.conversion.checkpoint import Tensor

_SUFFIXES = (".json", ".jinja", ".model", ".tiktoken", ".txt")
_HEAD_SHARD = "model-head.safetensors"
_IN_SUBFOLDERS = ("additional_chat_templates/*.jinja", "*_Pooling/config.json")


def is_settings_file(name: str) -> bool:
    """Configuration, a tokenizer or a template. `name` is the path within the checkpoint."""
    path = PurePosixPath(name)
    if len(path.parts) == 1:
        return path.suffix in _SUFFIXES
    return len(path.parts) == 2 and any(map(path.match, _IN_SUBFOLDERS))


def settings_files(checkpoint: Path) -> list[Path]:
    return [
        path
        for path in sorted([*checkpoint.glob("*"), *checkpoint.glob("*/*")])
        if is_settings_file(path.relative_to(checkpoint).as_posix()) and path.is_file()
    ]


def stage(checkpoint: Path, tensors: Mapping[str, Tensor], copy: Path) -> None:
    copy.mkdir(parents=True)
    for file in settings_files(checkpoint):
        target = copy / file.relative_to(checkpoint)
        target.parent.mkdir(exist_ok=True)
        target.write_bytes(_without_auto_map(file) if file.suffix == ".json" else file.read_bytes())

    # The index is ours, since the converter would follow the checkpoint's to any path.
    shard_of = {name: f"{tensor.file.stem}.safetensors" for name, tensor in tensors.items()}
    if head := _bert_head(tensors):
        save_file(head, copy / _HEAD_SHARD)
        shard_of |= dict.fromkeys(head, _HEAD_SHARD)
    (copy / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    for shard in {tensor.file for tensor in tensors.values()}:
        (copy / f"{shard.stem}.safetensors").symlink_to(shard.absolute())


def _bert_head(tensors: Mapping[str, Tensor]) -> dict[str, NDArray[np.float32]]:
    """A BERT reranker's scores pass through its pooler, which the converter drops.

    RoBERTa has the same layer under another name, and under that name the converter keeps it.
    """
    if not {"bert.pooler.dense.weight", "classifier.weight"} <= tensors.keys():
        return {}
    return {
        name.replace("bert.pooler.", "classifier."): tensor.values()
        for name, tensor in tensors.items()
        if name.startswith("bert.pooler.dense.")
    }


def _without_auto_map(file: Path) -> bytes:
    def cleaned(members: dict[str, Any]) -> dict[str, Any]:
        # With a number, it is a token in a vocabulary.
        if not isinstance(members.get("auto_map", 0), int):
            del members["auto_map"]
        return members

    try:
        return json.dumps(json.loads(file.read_bytes(), object_hook=cleaned)).encode()
    except (ValueError, RecursionError) as error:
        raise FailedPrecondition(f"{file} is not valid JSON: {error}") from None
