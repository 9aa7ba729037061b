"""The kinds of place that a model comes from, and how one is told from another."""

from dataclasses import dataclass
from pathlib import Path

from layaway.shared.errors import NotFound
from layaway.shared.settings.models import split_hub_id


@dataclass(frozen=True)
class GgufFile:
    path: Path


@dataclass(frozen=True)
class Folder:
    path: Path


@dataclass(frozen=True)
class HubModel:
    repository: str
    tag: str | None = None
    """A quantization, or the name of one GGUF in the repository."""


Source = GgufFile | Folder | HubModel


def parse_source(text: str) -> Source:
    """Something on disk wins over a hub id that is spelt the same."""
    if not text:
        raise NotFound("the model's source is empty: give a GGUF file, a folder or a hub id")
    try:
        # Links stay unresolved: the parts of a split model are found by their names.
        path = Path(text).expanduser().absolute()
        if path.is_dir():
            return Folder(path)
        if path.is_file():
            return Folder(path.parent) if path.suffix == ".safetensors" else GgufFile(path)
    except (OSError, RuntimeError) as error:
        raise NotFound(f"can't look for the model {text}: {error}") from error

    if hub_id := split_hub_id(text):
        return HubModel(*hub_id)
    raise NotFound(
        f"no model at {text}: there is no such file or folder, "
        "and it isn't a hub id such as owner/repo or owner/repo:Q4_K_M"
    )
