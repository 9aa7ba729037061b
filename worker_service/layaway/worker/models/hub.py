"""Finds and downloads a model's files. They go to the hub client's own cache, so that other
programs' downloads serve us, and ours serve them."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from glob import escape
from pathlib import Path
from typing import Self

import httpx2
from huggingface_hub import HfApi, errors

from layaway.shared.errors import FailedPrecondition, NotFound, Unavailable
from layaway.worker.models.downloads import noting_downloads
from layaway.worker.models.header import SPLIT_SUFFIX
from layaway.worker.models.picking import models_among
from layaway.worker.models.progress import reporting_bars

_SETTINGS = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)
# Some repositories name their shards like model.safetensors-00001-of-00002.safetensors.
_WEIGHTS = re.compile(r"model((\.safetensors)?-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_LISTING_TIMEOUT_SECONDS = 30


def downloaded_copy(repository: str) -> Path | None:
    """The folder with whatever has been downloaded of a repository's main branch."""
    try:
        folder = HfApi().snapshot_download(repository, local_files_only=True, allow_patterns=[])
    except (OSError, errors.HFValidationError):
        return None
    return Path(str(folder))


@dataclass(frozen=True)
class Repository:
    name: str
    files: tuple[str, ...]
    offline_copy: Path | None = None
    """What was downloaded earlier, when the hub can't be reached."""
    commit: str = ""

    @classmethod
    def open(cls, name: str, *, may_be_offline: bool = True) -> Self:
        try:
            with _explained(name):
                info = HfApi().model_info(name, timeout=_LISTING_TIMEOUT_SECONDS)
        except Unavailable:
            if may_be_offline and (copy := downloaded_copy(name)):
                files = (path.relative_to(copy).as_posix() for path in copy.rglob("*"))
                offline = cls(name, tuple(files), copy)
                if offline.has_safetensors or offline.ggufs:
                    return offline
            raise
        return cls(
            name, tuple(file.rfilename for file in info.siblings or ()), commit=info.sha or ""
        )

    @property
    def has_safetensors(self) -> bool:
        return any(_WEIGHTS.fullmatch(file) for file in self.files)

    @property
    def ggufs(self) -> list[str]:
        return models_among(self.files)

    @contextmanager
    def blaming_outage(self) -> Iterator[None]:
        """What an offline copy lacks may be on the hub, so a later attempt may succeed."""
        try:
            yield
        except (NotFound, FailedPrecondition) as error:
            if not self.offline_copy:
                raise
            raise Unavailable(
                f"the hub can't be reached, and what was downloaded earlier isn't enough: {error}"
            ) from error

    def download_gguf(self, first_part: str) -> Path:
        def unnumbered(file: str) -> str:
            return SPLIT_SUFFIX.sub(r"-of-\g<count>", file)

        parts = [file for file in self.files if unnumbered(file) == unnumbered(first_part)]
        return self.download(parts) / first_part

    def download_settings(self) -> Path:
        """The configuration and the tokenizer. Returns their folder."""
        return self.download([file for file in self.files if file in _SETTINGS])

    def download_checkpoint(self) -> Path:
        """The settings and the weights, from one commit."""
        return self.download([f for f in self.files if f in _SETTINGS or _WEIGHTS.fullmatch(f)])

    def download(self, files: Iterable[str]) -> Path:
        if self.offline_copy:
            return self.offline_copy
        with _explained(self.name), noting_downloads(self.name):
            bars = reporting_bars(f"Downloading {self.name}")
            patterns = [escape(file) for file in files]
            folder = HfApi().snapshot_download(self.name, allow_patterns=patterns, tqdm_class=bars)
        return Path(str(folder))


@contextmanager
def _explained(repository: str) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError as error:
        raise FailedPrecondition(
            f"the hub repository {repository} is gated: accept its terms there, and set HF_TOKEN"
        ) from error
    except errors.HFValidationError as error:
        raise NotFound(f"no model at {repository}: {error}") from error
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        if status in (401, 403, 404):
            raise NotFound(
                f"no model at {repository}: there is no such file or folder, and the hub answers "
                f"{status}. A private repository needs HF_TOKEN"
            ) from error
        raise Unavailable(f"can't download {repository}: the hub answers {status}") from error
    except (httpx2.HTTPError, errors.LocalEntryNotFoundError, ConnectionError) as error:
        cause = error.__cause__ or error
        raise Unavailable(f"can't download {repository} from the hub: {cause}") from error
    except OSError as error:
        if error.errno:  # The disk's errors have a number. That of a short download has none.
            raise
        raise Unavailable(f"can't download {repository} from the hub: {error}") from error
