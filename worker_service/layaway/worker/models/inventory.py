"""What the model cache holds, and how to free it.

The hub client's cache is shared with other programs, so only what Layaway downloaded is deleted.
"""

import json
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock, Timeout

from layaway.shared.errors import FailedPrecondition, NotFound
from layaway.shared.settings.models import default_name
from layaway.worker.models.cache import ModelCacheEntry, models_folder
from layaway.worker.models.downloads import OwnDownloads, repository_of
from layaway.worker.models.header import split_parts

_WEIGHTS = (".gguf", ".safetensors")


@dataclass(frozen=True)
class CachedModel:
    entry: ModelCacheEntry
    quantization: str
    parts: list[Path]
    used_at: float

    @property
    def is_conversion(self) -> bool:
        return self.parts[0].parent == self.entry.folder

    @property
    def size(self) -> int:
        return sum(part.stat().st_size for part in self.parts)

    def is_named(self, name: str) -> bool:
        """A repository's name means each of its quantizations."""
        source = self.entry.source
        return name in (source, default_name(source), source.partition(":")[0])


def cached_models() -> list[CachedModel]:
    """The conversions and the downloads, latest used first. A user's own GGUF isn't one."""
    kept = (it for it in _recorded() if it.is_conversion or repository_of(it.parts[0]))
    return sorted(kept, key=lambda model: -model.used_at)


def prunable_bytes() -> int:
    downloads = OwnDownloads()
    unneeded = _unneeded(downloads)
    return _size(_leftovers(downloads)) + downloads.size(unneeded)


def remove_model(name: str) -> int:
    """Returns the bytes freed. A server that has the model loaded keeps it until it unloads it."""
    with _idle_cache():
        cached, downloads = cached_models(), OwnDownloads()
        chosen = [model for model in cached if model.is_named(name)]
        repositories = {name, *(model.entry.source.partition(":")[0] for model in chosen)}
        own = [file for file in downloads.files if repository_of(file) in repositories]
        if not (chosen or own):
            names = ", ".join(dict.fromkeys(model.entry.source for model in cached)) or "none"
            raise NotFound(f"the cache has no model {name!r}; it has {names}")
        for model in chosen:
            model.entry.forget()
        freed = _delete(part for model in chosen if model.is_conversion for part in model.parts)
        needed = _needed()
        return freed + downloads.delete([file for file in own if file not in needed])


def prune() -> int:
    """Deletes what no cached model needs, and returns the bytes freed."""
    with _idle_cache():
        downloads = OwnDownloads()
        return _delete(_leftovers(downloads)) + downloads.delete(_unneeded(downloads))


def _recorded() -> Iterator[CachedModel]:
    """Every record that still holds."""
    for record in sorted(models_folder().glob("records/*.json")):
        entry = ModelCacheEntry(models_folder(), record.stem)
        if file := entry.read():
            # A record of release 0.1.0 doesn't name its source.
            source = json.loads(record.read_bytes()).get("source")
            entry = replace(entry, source=source or repository_of(file.path) or record.stem)
            parts = split_parts(file.path)
            yield CachedModel(entry, file.quantization, parts, record.stat().st_mtime)


def _needed() -> set[Path]:
    """With their folders resolved, as the hub client lists them."""
    return {part.parent.resolve() / part.name for model in _recorded() for part in model.parts}


def _unneeded(downloads: OwnDownloads) -> list[Path]:
    """Checkpoints that have been converted, and the GGUFs of earlier commits."""
    needed = _needed()
    return [file for file in downloads.files if file.suffix in _WEIGHTS and file not in needed]


def _leftovers(downloads: OwnDownloads) -> list[Path]:
    """Unfinished files, and conversions whose checkpoints have changed or gone."""
    valid = {model.entry.record for model in _recorded()}
    stale = [record for record in models_folder().glob("records/*.json") if record not in valid]
    conversions = set(models_folder().resolve().glob("*.gguf")) - _needed()
    return [*stale, *conversions, *models_folder().glob("*.partial"), *downloads.unfinished]


def _size(files: Iterable[Path]) -> int:
    return sum(file.stat().st_size for file in files if file.is_file())


def _delete(files: Iterable[Path]) -> int:
    found = [file for file in files if file.is_file()]
    size = _size(found)
    for file in found:
        file.unlink()
    return size


@contextmanager
def _idle_cache() -> Iterator[None]:
    """A model that is being prepared has files that no record names yet."""
    with ExitStack() as held:
        try:
            for lock in models_folder().glob("records/*.lock"):
                held.enter_context(FileLock(lock, timeout=0))
            yield
        except Timeout:
            raise FailedPrecondition("a model is being fetched; try again afterwards") from None
        except OSError as error:
            raise FailedPrecondition(f"can't change the cache: {error}") from None
