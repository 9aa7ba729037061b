"""Finds a tokenizer for a model that has none of its own."""

from pathlib import Path

from layaway.shared.errors import NotFound
from layaway.worker.models import hub
from layaway.worker.models.sources import Folder, GgufFile, HubModel, parse_source


def fetch_tokenizer(source: str) -> Path:
    """The folder that holds `tokenizer.json`. The hub is asked only the first time."""
    match parse_source(source):
        case Folder(path):
            folder = path
        case GgufFile(path):
            raise NotFound(f"the tokenizer {path} is a file: name its folder, or a hub id")
        case HubModel(repository):
            copy = hub.downloaded_copy(repository)
            needed = ("tokenizer.json", "tokenizer_config.json")
            if copy and all((copy / name).is_file() for name in needed):
                return copy
            folder = hub.Repository.open(repository).download_settings()
    if not (folder / "tokenizer.json").is_file():
        raise NotFound(f"the tokenizer {source} has no tokenizer.json")
    return folder
