"""The entry point: answer from the cache, or do the work once."""

import logging
from typing import TYPE_CHECKING

from layaway.shared.errors import FailedPrecondition, NotFound
from layaway.worker.models.cache import ModelCacheEntry
from layaway.worker.models.model_file import ModelFile
from layaway.worker.models.quants import DEFAULT_QUANT, DIRECT
from layaway.worker.models.sources import parse_source

if TYPE_CHECKING:
    from layaway.shared.settings.models import ModelSettings

log = logging.getLogger(__name__)


def fetch(
    source: str, quant: str | None = None, *, may_install: bool = False, refresh: bool = False
) -> ModelFile:
    """Download, convert and check `source`, as far as an earlier call hasn't.

    `quant` is what safetensors are converted to, and which GGUF of a hub repository is taken
    when the source names none. A GGUF always runs as it is. With `may_install`, llama.cpp's
    converter is installed if the model needs it. With `refresh`, the hub is asked whether it has a
    later commit. Any number of threads and processes may call this at once: one works while the
    others wait.
    """
    parsed, quant = parse_source(source), quant.lower() if quant else None
    entry = ModelCacheEntry.of(parsed, quant or DEFAULT_QUANT)

    def cached() -> ModelFile | None:
        for each in (entry.picked(quant), entry):
            if model := each.read():
                each.note_use()
                return model
        return None

    if not refresh and (model := cached()):
        return model

    # Imported late, so that a cached model starts without numpy and the hub's client.
    from layaway.worker.models.preparing import Preparation

    try:
        with entry.lock():
            preparation = Preparation(entry, quant, may_install)
            if (model := cached()) is None:
                return preparation.run(parsed)
            return (refresh and preparation.refresh(parsed)) or model
    except OSError as error:
        raise FailedPrecondition(f"can't prepare the model {source}: {error}") from error


def fetch_projector(
    setting: str | None,
    model: ModelFile,
    quant: str | None = None,
    *,
    may_install: bool = False,
    refresh: bool = False,
) -> ModelFile | None:
    """The projector that `setting` names, or else the one that comes with the model.

    A model is still served, for text, if its own projector turns out to be unusable.
    """
    source = setting or model.projector
    if source in ("", "off"):
        return None
    try:
        return _fetch_projector(source, (quant or "").lower(), may_install, refresh)
    except (FailedPrecondition, NotFound) as error:
        if setting:
            raise
        log.warning("%s will read only text: %s", model.path.name, error)
        return None


def fetch_all(model: "ModelSettings", refresh: bool = False) -> dict[str, ModelFile]:
    """Each GGUF that a model needs, by the setting that names it."""
    sources, quant = {"source": model.source, "draft": model.draft}, model.given_quant
    files = {key: fetch(each, quant, refresh=refresh) for key, each in sources.items() if each}
    if projector := fetch_projector(model.projector, files["source"], quant, refresh=refresh):
        files["projector"] = projector
    return files


def _fetch_projector(source: str, quant: str, may_install: bool, refresh: bool) -> ModelFile:
    # llama.cpp's quantizer takes no projector, so the smaller types aren't on offer.
    parsed, quant = parse_source(source), quant if quant in DIRECT else DEFAULT_QUANT
    entry = ModelCacheEntry.of(parsed, quant).for_projector
    if not refresh and (projector := entry.read()):
        entry.note_use()
        return projector

    from layaway.worker.models.projectors import ProjectorPreparation

    try:
        with entry.lock():
            preparation = ProjectorPreparation(entry, quant, may_install)
            if (cached := entry.read()) and not (refresh and preparation.is_stale(parsed)):
                return cached
            return preparation.run(parsed)
    except OSError as error:
        raise FailedPrecondition(f"can't prepare the projector {source}: {error}") from error
