"""What a joined machine is told of a model: hashes in place of paths, and settings that are data.

Both sides go by the list here, so a setting that is added later stays at home until it is listed.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

from layaway.shared.errors import InvalidArgument
from layaway.shared.settings.models import ModelSettings
from layaway.v1 import fleet_pb2 as pb

CHUNK_BYTES = 4 << 20

SHARED_SETTINGS = frozenset(
    {
        *("aliases", "devices", "ctx", "slots", "kv_tokens", "batch", "prefill_chunk"),
        *("kv_type_k", "kv_type_v", "flash_attention", "keep_warm", "sampling"),
        *("chat_template", "template_kwargs", "continue_final_message"),
    }
)
FILE_SETTINGS = frozenset({"source", "draft", "projector"})


def can_be_shared(model: ModelSettings) -> bool:
    """Any other backend is code, or a library."""
    return model.backend == "llama"


def write_settings(model: ModelSettings) -> str:
    return model.model_dump_json(include=set(SHARED_SETTINGS), exclude_defaults=True)


def read_settings(model: pb.FleetModel, paths: Mapping[str, Path]) -> ModelSettings:
    """`paths` has the machine's own copy of each file. Even the router can't name any other."""
    try:
        table = dict(json.loads(model.settings))
        if refused := (table.keys() - SHARED_SETTINGS) | (model.files.keys() - FILE_SETTINGS):
            raise ValueError(f"a machine takes no {', '.join(sorted(refused))} from its fleet")
        own = {setting: str(path) for setting, path in paths.items()}
        return ModelSettings.model_validate({"projector": "off"} | table | own)
    except (ValueError, TypeError) as error:
        raise InvalidArgument(f"its settings are refused: {error}") from None


def parts_of(model: pb.FleetModel) -> list[pb.FleetFile]:
    return [part for gguf in model.files.values() for part in gguf.parts]


def hash_file(path: Path) -> pb.FleetFile:
    file = pb.FleetFile()
    with path.open("rb") as opened:
        while chunk := opened.read(CHUNK_BYTES):
            file.chunks.append(hashlib.sha256(chunk).digest())
            file.size += len(chunk)
    file.sha256 = hashlib.sha256(b"".join(file.chunks)).digest()
    return file


def is_chunk(file: pb.FleetFile, index: int, data: bytes) -> bool:
    return hashlib.sha256(data).digest() == file.chunks[index]


def read_chunk(path: Path, index: int) -> bytes:
    with path.open("rb") as opened:
        opened.seek(index * CHUNK_BYTES)
        return opened.read(CHUNK_BYTES)
