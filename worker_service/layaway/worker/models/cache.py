"""Converted models, and records of what was learnt about each source.

A record lists the files that it was made from, and holds only while none of them has changed.
It is written last, so work that was cut short is never trusted.
"""

import hashlib
import json
import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

from layaway.shared.errors import LayawayError
from layaway.shared.folders import cache_dir, open_atomically
from layaway.worker.models.model_file import MemoryLayout, ModelFile
from layaway.worker.models.sources import Folder, GgufFile, HubModel, Source

log = logging.getLogger(__name__)

# Raise this when conversions or records change, so that both are made again.
_VERSION = 1
_KV_VALUES = "kv_values_per_token"
"""Only release 0.1.0 reads this member of a record. It may share the cache."""


class Stamp(NamedTuple):
    path: str
    size: int
    modified_ns: int


def models_folder() -> Path:
    return cache_dir().absolute() / "models"


def stamps(paths: Iterable[Path]) -> list[Stamp]:
    return [Stamp(str(path), (stat := path.stat()).st_size, stat.st_mtime_ns) for path in paths]


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write, which then takes the place of `path` in one step.

    Its name is fixed, so that what a killed writer left is overwritten. Hold the entry's lock.
    """
    partial = path.with_name(f"{path.name}.partial")
    try:
        yield partial
        with partial.open("rb+") as written:
            os.fsync(written.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@dataclass(frozen=True)
class ModelCacheEntry:
    """The place in the cache of one source at one quantization."""

    folder: Path
    name: str
    source: str = ""
    """As an operator would write it."""

    @classmethod
    def of(cls, source: Source, quant: str) -> Self:
        match source:
            case GgufFile(path):
                label, identity, text = path.stem, str(path), str(path)
            case Folder(path):
                label, identity, text = f"{path.name}-{quant}", f"{path} {quant}", str(path)
            case HubModel(repository, tag):
                variant = (tag or quant).lower()
                label = f"{repository.partition('/')[2]}-{variant}"
                identity = f"{repository}:{variant} {tag is None}"
                text = f"{repository}:{tag}" if tag else repository
        digest = hashlib.sha256(os.fsencode(identity)).hexdigest()[:12]
        name = f"{label.replace('/', '-')[:60]}-{digest}"
        return cls(models_folder(), name, text)

    def picked(self, quant: str | None) -> "ModelCacheEntry":
        """Where to record the GGUF that was picked from a hub repository with no tag.

        No `quant` and `q8_0` convert alike, so they share an entry, but they pick different files.
        Release 0.1.0 recorded its pick in the shared entry, so that is read too.
        """
        return replace(self, name=f"{self.name}-{'asked' if quant else 'default'}")

    @property
    def for_projector(self) -> "ModelCacheEntry":
        """One source may give both a model and its projector."""
        return replace(self, name=f"{self.name}-projector")

    @property
    def gguf(self) -> Path:
        """Where a conversion goes."""
        return self.folder / f"{self.name}.gguf"

    @property
    def record(self) -> Path:
        return self.folder / "records" / f"{self.name}.json"

    @property
    def commit(self) -> str | None:
        """The hub's commit that it was made from, if that was recorded."""
        with suppress(OSError, ValueError):
            return json.loads(self.record.read_bytes()).get("commit") or None
        return None

    def forget(self) -> None:
        self.record.unlink(missing_ok=True)

    def note_use(self) -> None:
        """A record's own modification time is that of the model's last use."""
        with suppress(OSError):
            os.utime(self.record)

    def read(self) -> ModelFile | None:
        try:
            record = json.loads(self.record.read_bytes())
            recorded = [Stamp(*stamp) for stamp in record["files"]]
            current = stamps(Path(stamp.path) for stamp in recorded)
            if record["version"] != _VERSION or current != recorded:
                return None
            fields = record["model"] | {"path": Path(record["model"]["path"])}
            del fields[_KV_VALUES]
            memory = record.get("memory") or self._add_memory(record, fields["path"])
            projector = record.get("projector", "")
            return ModelFile(**fields, memory=MemoryLayout(**memory), projector=projector)
        except (OSError, ValueError, KeyError, TypeError, LayawayError):
            return None

    def _add_memory(self, record: dict[str, object], gguf: Path) -> dict[str, int]:
        """Completes a record from before memory layouts, without fetching its model again."""
        from layaway.worker.models.describing import describe_memory

        memory = asdict(describe_memory(gguf))
        with suppress(OSError), open_atomically(self.record, 0o666) as file:
            file.write(json.dumps(record | {"memory": memory}, indent=1).encode())
        return memory

    def write(self, model: ModelFile, files: list[Stamp], commit: str = "") -> None:
        fields = asdict(model)
        # Release 0.1.0 refuses a model with members that it doesn't know.
        later = {name: fields.pop(name) for name in ("memory", "projector")}
        fields[_KV_VALUES] = model.memory.token_values + model.memory.window_token_values
        record = {"version": _VERSION, "files": files, "model": fields, **later}
        record |= {"source": self.source, "commit": commit}
        try:
            with replacing(self.record) as partial:
                partial.write_text(json.dumps(record, indent=1, default=str))
        except OSError as error:
            log.warning("%s will be checked again at every start: %s", model.path, error)

    @contextmanager
    def lock(self) -> Iterator[None]:
        from filelock import FileLock  # It imports asyncio, which a cached model doesn't need.

        with ExitStack() as held:
            # A read-only cache needs no lock, and a GGUF can be run without writing to it.
            with suppress(OSError):
                self.record.parent.mkdir(parents=True, exist_ok=True)
                held.enter_context(FileLock(self.record.with_name(f"{self.name}.lock")))
            yield
