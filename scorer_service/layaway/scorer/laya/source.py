"""Finding the checkpoint that an operator named, and downloading it when it is on the hub."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from huggingface_hub import hf_hub_download

from layaway.scorer.laya.checkpoint import FILES
from layaway.shared.errors import FailedPrecondition

# The published checkpoints, each at a revision whose format this code was written for.
PUBLISHED = {
    "typed-decisions": (
        "convaiinnovations/laya-typed-decisions",
        "1a793eb568e6718f15941d08f85432581df534e3",
    ),
    "english": ("convaiinnovations/laya", "55cf4c4ebb4ebe31b2550e8bdf3bd21b99753851"),
    "multilingual": (
        "convaiinnovations/laya-multilingual",
        "e4e9ddf21a7b1903b7acffd8814ad4307bf63a67",
    ),
}

_HUB_ID = re.compile(
    r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(/(?P<folder>\w[\w.-]*))?(@(?P<revision>\S+))?", re.ASCII
)


class DownloadFailed(FailedPrecondition):
    """Unlike a damaged checkpoint, this may pass by itself."""


@dataclass(frozen=True)
class Source:
    """A local folder, or a folder of a hub repository."""

    name: str
    folder: Path
    repository: str | None = None
    revision: str | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read a published name, a local folder, or `owner/repo[/folder][@revision]`."""
        if text in PUBLISHED:
            return cls(text, Path(), *PUBLISHED[text])
        path = Path(text).expanduser()
        if path.is_dir():
            return cls(path.resolve().name, path)
        if (hub := _HUB_ID.fullmatch(text)) and not path.exists():
            revision = hub["revision"] or dict(PUBLISHED.values()).get(hub["repository"])
            return cls(text, Path(hub["folder"] or ""), hub["repository"], revision)
        raise FailedPrecondition(
            f"laya: {text!r} is not a folder, a hub id or one of {', '.join(PUBLISHED)}"
        )

    def fetch(self) -> Path:
        """The checkpoint's folder on this machine, after downloading what is not cached yet."""
        if self.repository is None:
            return self.folder
        paths = [self._download(self.repository, (self.folder / name).as_posix()) for name in FILES]
        return paths[0].parent

    def _download(self, repository: str, file: str) -> Path:
        try:
            return Path(hf_hub_download(repository, file, revision=self.revision))
        except Exception as error:  # The hub's client lets through those of its transports.
            reason = str(error).strip().partition("\n")[0] or type(error).__name__
            raise DownloadFailed(f"can't download {file} from {repository}: {reason}") from error
