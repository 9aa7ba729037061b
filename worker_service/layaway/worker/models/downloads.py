"""Remembers which files of the hub client's shared cache Layaway itself downloaded.

Only those may be deleted. Each has an empty file of its name under `models/downloads/`.
"""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from huggingface_hub import constants, scan_cache_dir
from huggingface_hub.file_download import repo_folder_name

from layaway.worker.models.cache import models_folder


class OwnDownloads:
    """Layaway's files in the hub client's cache, by their paths in its snapshots."""

    def __init__(self) -> None:
        folder = Path(constants.HF_HUB_CACHE)
        self._cache = scan_cache_dir(folder) if folder.is_dir() else None
        self.files = {
            file.file_path: file
            for repository in (self._cache.repos if self._cache else ())
            for revision in repository.revisions
            for file in revision.files
            if file.file_path.is_symlink() and _marker_of(file.file_path).exists()
        }

    @property
    def unfinished(self) -> list[Path]:
        markers = _markers().glob("*/*/*.incomplete")
        return [_blobs(str(it.parent.relative_to(_markers()))) / it.name for it in markers]

    def size(self, paths: Iterable[Path]) -> int:
        """What deleting them would free. Snapshots share the files that are the same in both."""
        plan = self._cache and self._cache.delete_files(*(self.files[path] for path in paths))
        return plan.expected_freed_size if plan else 0

    def delete(self, paths: Collection[Path]) -> int:
        if not (self._cache and paths):
            return 0
        blobs = {_marker_of(path): self.files[path].blob_path for path in paths}
        plan = self._cache.delete_files(*(self.files[path] for path in paths))
        plan.execute()
        for marker, blob in blobs.items():
            if not blob.exists():
                marker.unlink()
        return plan.expected_freed_size


def repository_of(path: Path) -> str | None:
    """The repository that a file of the hub client's cache belongs to."""
    folders = (each.name for each in path.parents if (each / "snapshots").is_dir())
    name = next((each for each in folders if each.startswith("models--")), None)
    return name and name.removeprefix("models--").replace("--", "/")


@contextmanager
def noting_downloads(repository: str) -> Iterator[None]:
    """Marks what the block adds to a repository's files, even if it fails halfway."""
    blobs = _blobs(repository)
    before = set(blobs.glob("*"))
    try:
        yield
    finally:
        with suppress(OSError):
            for blob in set(blobs.glob("*")) - before:
                path = _markers() / repository / blob.name
                path.parent.mkdir(parents=True, exist_ok=True)
                path.touch()


def _blobs(repository: str) -> Path:
    folder = repo_folder_name(repo_id=repository, repo_type="model")
    return Path(constants.HF_HUB_CACHE, folder, "blobs")


def _markers() -> Path:
    return models_folder() / "downloads"


def _marker_of(link: Path) -> Path:
    return _markers() / (repository_of(link) or "") / link.readlink().name
