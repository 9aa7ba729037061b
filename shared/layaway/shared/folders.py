"""Where Layaway keeps files, and how it replaces one."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, TypeVar

from platformdirs import user_cache_path

from layaway.shared.errors import ConfigurationError, FailedPrecondition

if TYPE_CHECKING:
    from pydantic import BaseModel

Record = TypeVar("Record", bound="BaseModel")


def cache_dir() -> Path:
    """Converted models and, by default, cached state and measured speeds. It may not exist yet."""
    override = os.environ.get("LAYAWAY_CACHE_DIR")
    return Path(override).expanduser() if override else user_cache_path("layaway")


@contextmanager
def open_atomically(path: Path, mode: int) -> Iterator[BinaryIO]:
    """A new file that replaces `path` when the block ends, so that nobody reads half of it."""
    partial = path.parent / f"{uuid.uuid4().hex}.partial"
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_private(path: Path, data: bytes) -> None:
    """Replaces a small file that only this user may read, and that must survive a power cut."""
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open_atomically(path, 0o600) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise FailedPrecondition(f"can't write {path}: {error.strerror}") from None


def read_record(path: Path, kind: type[Record]) -> Record | None:
    """A file of JSON that Layaway wrote, or None if there is none."""
    try:
        return kind.model_validate_json(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is damaged"
        raise ConfigurationError(f"can't read {path}: {cause}") from None
