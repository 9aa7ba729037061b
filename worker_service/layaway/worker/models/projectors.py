"""Downloads or converts a projector: the second GGUF, with which a model reads images."""

from dataclasses import dataclass
from pathlib import Path

from layaway.shared.errors import NotFound
from layaway.worker.models import picking
from layaway.worker.models.cache import ModelCacheEntry, Stamp, replacing, stamps
from layaway.worker.models.conversion.checkpoint import has_vision
from layaway.worker.models.describing import describe_projector
from layaway.worker.models.hf_to_gguf import converter, staging
from layaway.worker.models.hub import Repository
from layaway.worker.models.model_file import ModelFile
from layaway.worker.models.preparing import checkpoint_stamps, installed_converter
from layaway.worker.models.sources import Folder, GgufFile, HubModel, Source


@dataclass(frozen=True)
class ProjectorPreparation:
    """The caller holds the entry's lock."""

    entry: ModelCacheEntry
    quant: str
    may_install: bool

    def run(self, source: Source) -> ModelFile:
        match source:
            case GgufFile(path):
                return self._record(path, [])
            case Folder(path):
                if not has_vision(path):
                    raise NotFound(f"the folder {path} has no checkpoint with a vision encoder")
                return self._convert(path, str(path), checkpoint_stamps(path))
            case HubModel(name, tag):
                repository = Repository.open(name)
                with repository.blaming_outage():
                    return self._from_hub(repository, tag)

    def is_stale(self, source: Source) -> bool:
        """Whether the hub has a later commit than the one in the cache."""
        if not isinstance(source, HubModel):
            return False
        return Repository.open(source.repository, may_be_offline=False).commit != self.entry.commit

    def _from_hub(self, repository: Repository, tag: str | None) -> ModelFile:
        if file := picking.pick_projector(repository.files, tag):
            return self._record(repository.download_gguf(file), [], repository.commit)
        if tag or not (repository.has_safetensors and has_vision(repository.download_settings())):
            raise NotFound(f"the hub repository {repository.name} has no {tag or 'projector'}")
        repository.download(filter(staging.is_settings_file, repository.files))
        return self._convert(
            repository.download_checkpoint(), repository.name, [], repository.commit
        )

    def _convert(
        self, checkpoint: Path, name: str, inputs: list[Stamp], commit: str = ""
    ) -> ModelFile:
        installation = installed_converter(name, "it has a vision encoder", None, self.may_install)
        self.entry.folder.mkdir(parents=True, exist_ok=True)
        with replacing(self.entry.gguf) as unfinished:
            converter.convert(installation, checkpoint, name, unfinished, self.quant, "--mmproj")
        return self._record(self.entry.gguf, inputs, commit)

    def _record(self, gguf: Path, inputs: list[Stamp], commit: str = "") -> ModelFile:
        files = inputs + stamps([gguf])
        projector = describe_projector(gguf)
        self.entry.write(projector, files, commit)
        return projector
