"""The files of the disk tier. They hold conversation content, so only their owner can read them."""

import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from layaway.shared.errors import InvalidArgument
from layaway.shared.folders import open_atomically
from layaway.worker.kv_cache import serialization
from layaway.worker.kv_cache.conversation import KvConversation, KvFormat, Snapshot

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StateFile:
    path: Path
    size: int
    kv_format: KvFormat
    conversation: KvConversation
    checkpoint_lengths: tuple[int, ...]


def write_cached(path: Path, parts: Iterable[bytes | memoryview]) -> None:
    """Writes atomically. No fsync is needed, because a torn file fails its checks when read."""
    path.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.parent.mkdir(mode=0o700, exist_ok=True)
    with open_atomically(path, 0o600) as file:
        file.writelines(parts)


def scan(folder: Path) -> Iterator[StateFile]:
    """Yields the files, least recently used first, and deletes unfinished and damaged ones."""
    dated = []
    with suppress(OSError):
        for partial in folder.glob("*.partial"):
            remove(partial)
        dated = sorted((path.stat().st_mtime_ns, path) for path in folder.glob("*.state"))
    for _, path in dated:
        try:
            with path.open("rb") as file:
                size = os.fstat(file.fileno()).st_size
                found = StateFile(path, size, *serialization.peek(file, size))
        except (OSError, InvalidArgument) as error:
            _discard(path, error)
        else:
            yield found


def read(path: Path) -> Snapshot | None:
    try:
        snapshot = serialization.unpack(path.read_bytes())
    except (OSError, InvalidArgument) as error:
        _discard(path, error)
        return None
    with suppress(OSError):
        os.utime(path)
    return snapshot


def remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


def _discard(path: Path, reason: Exception) -> None:
    log.warning("dropping %s: %s", path, reason)
    remove(path)
