"""The slow path, taken once for each source: download, convert, check, record."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from layaway.shared.errors import FailedPrecondition, NotFound
from layaway.worker.models import fingerprints, picking, quants
from layaway.worker.models.cache import ModelCacheEntry, Stamp, replacing, stamps
from layaway.worker.models.conversion import llama
from layaway.worker.models.conversion.checkpoint import has_vision, read_tensors
from layaway.worker.models.conversion.quantizer import quantize
from layaway.worker.models.describing import describe
from layaway.worker.models.header import split_parts
from layaway.worker.models.hf_to_gguf import converter, staging
from layaway.worker.models.hf_to_gguf.installation import Installation
from layaway.worker.models.hub import Repository
from layaway.worker.models.model_file import ModelFile
from layaway.worker.models.sources import Folder, GgufFile, HubModel, Source


@dataclass(frozen=True)
class Preparation:
    """The caller holds the entry's lock."""

    entry: ModelCacheEntry
    quant: str | None
    may_install: bool

    def run(self, source: Source) -> ModelFile:
        match source:
            case GgufFile(path):
                return _record(self.entry, path, [])
            case Folder(path):
                return self._from_folder(path)
            case HubModel(name, tag):
                repository = Repository.open(name)
                with repository.blaming_outage():
                    return self._from_hub(repository, tag)

    def refresh(self, source: Source) -> ModelFile | None:
        """Prepares a hub model's latest commit. None if that is the one in the cache."""
        if not isinstance(source, HubModel):
            return None
        repository = Repository.open(source.repository, may_be_offline=False)
        picked = self.entry.picked(self.quant)
        if repository.commit == (picked if picked.read() else self.entry).commit:
            return None
        model = self._from_hub(repository, source.tag)
        if picked.read() != model:
            picked.forget()
        return model

    def _from_folder(self, folder: Path) -> ModelFile:
        quant = self.quant or quants.DEFAULT_QUANT
        quants.check_quant(quant)
        _require_weights(folder)
        inputs, installation = checkpoint_stamps(folder), None
        if refusal := llama.refusal(folder, str(folder)):
            installation = installed_converter(str(folder), refusal, self.quant, self.may_install)
        return self._convert(folder, str(folder), quant, installation, inputs)

    def _from_hub(self, repository: Repository, tag: str | None) -> ModelFile:
        if repository.ggufs and (tag or not repository.has_safetensors):
            return self._download(repository, tag)
        if not repository.has_safetensors:
            raise NotFound(f"the hub repository {repository.name} has no GGUF and no safetensors")
        quant = (tag or self.quant or quants.DEFAULT_QUANT).lower()
        quants.check_quant(quant)

        # The small files come first, so that a model is refused before its weights are downloaded.
        installation = None
        if refusal := llama.refusal(repository.download_settings(), repository.name):
            if picking.with_tag(repository.ggufs, quant) if self.quant else repository.ggufs:
                return self._download(repository, tag)
            source = f"{repository.name}:{tag}" if tag else repository.name
            installation = installed_converter(source, refusal, self.quant, self.may_install)
            repository.download(filter(staging.is_settings_file, repository.files))
        checkpoint = repository.download_checkpoint()
        return self._convert(
            checkpoint, repository.name, quant, installation, [], repository.commit
        )

    def _download(self, repository: Repository, tag: str | None) -> ModelFile:
        file = picking.pick(repository.name, repository.files, tag, self.quant)
        source_fingerprint = fingerprints.of_hub_gguf(repository.name, picking.model_name(file))
        entry = self.entry if tag else self.entry.picked(self.quant)
        projector = picking.pick_projector(repository.files, model=file)
        projector = f"{repository.name}:{projector}" if projector else ""
        gguf = repository.download_gguf(file)
        return _record(entry, gguf, [], source_fingerprint, repository.commit, projector)

    def _convert(
        self,
        checkpoint: Path,
        name: str,
        quant: str,
        installation: Installation | None,
        inputs: list[Stamp],
        commit: str = "",
    ) -> ModelFile:
        """By our own converter, unless llama.cpp's `installation` is given."""
        convert = partial(converter.convert, installation) if installation else llama.convert
        _write(partial(convert, checkpoint, name), quant, self.entry.gguf)
        # Only our converter writes the checkpoint's fingerprint into the GGUF.
        source_fingerprint = (
            fingerprints.of_checkpoint(read_tensors(checkpoint)) if installation else None
        )
        projector = name if has_vision(checkpoint) else ""
        return _record(self.entry, self.entry.gguf, inputs, source_fingerprint, commit, projector)


def checkpoint_stamps(folder: Path) -> list[Stamp]:
    """The folder's own stamp changes when a file is added to it."""
    return stamps([folder, *staging.settings_files(folder), *folder.glob("*.safetensors")])


def installed_converter(
    source: str, refusal: str, quant: str | None, may_install: bool
) -> Installation:
    """llama.cpp's converter, for a model that ours refuses."""
    installation = Installation.in_cache()
    if installation.is_complete:
        return installation
    if not may_install:
        command = ["layaway", "pull", source, *(["--quant", quant] if quant else [])]
        raise FailedPrecondition(
            f"can't convert {source} exactly: {refusal}. Use a GGUF of this model, or run "
            f"`{shlex.join(command)}`, which installs llama.cpp's own converter"
        )
    installation.install()
    return installation


def _require_weights(folder: Path) -> None:
    if any(folder.glob("*.safetensors")):
        return
    if gguf := min(folder.glob("*.gguf"), default=None):
        raise FailedPrecondition(f"{folder} is a folder: name one GGUF in it, such as {gguf}")
    raise NotFound(f"the folder {folder} has no safetensors and no GGUF")


def _write(convert: Callable[[Path, str], None], quant: str, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with replacing(target) as unfinished:
        if quant in quants.DIRECT:
            convert(unfinished, quant)
            return
        unquantized = target.with_suffix(".f16.partial")
        try:
            convert(unquantized, "f16")
            quantize(unquantized, unfinished, quant)
        finally:
            unquantized.unlink(missing_ok=True)


def _record(
    entry: ModelCacheEntry,
    gguf: Path,
    inputs: list[Stamp],
    source_fingerprint: str | None = None,
    commit: str = "",
    projector: str = "",
) -> ModelFile:
    parts = split_parts(gguf)
    # Stamped before it is read, so that a file still being written doesn't match afterwards.
    files = inputs + stamps(parts)
    model = replace(describe(parts, source_fingerprint), projector=projector)
    entry.write(model, files, commit)
    return model
