"""A child of the router that fetches and checks one model, so that no bad model reaches a worker.

It answers with lines of progress, and last with the model's fingerprint and files. With the
argument `refresh`, it asks the hub for later commits. With `unchecked`, it loads no backend.
"""

import sys
from pathlib import Path

from layaway.shared.errors import FailedPrecondition, LayawayError
from layaway.shared.runtime.child import Parent, run_child
from layaway.shared.settings import Settings
from layaway.shared.settings.models import ModelSettings
from layaway.worker.models import fetch, fetch_projector, progress
from layaway.worker.models.header import split_parts


def _pull(settings: Settings, parent: Parent) -> None:
    def tell(step: str, completed: int, total: int) -> None:
        parent.answer(step=step, completed_bytes=completed, total_bytes=total)

    progress.listener.set(tell)
    model = settings.model(next(iter(settings.models)))
    files = _fetch_files(model, refresh="refresh" in sys.argv) if model.backend == "llama" else {}
    fingerprint = "" if "unchecked" in sys.argv else _check(model)
    paths = {setting: list(map(str, split_parts(path))) for setting, path in files.items()}
    parent.answer(done=True, fingerprint=fingerprint, files=paths)


def _check(model: ModelSettings) -> str:
    """Has its backend read it, and returns its fingerprint."""
    from layaway.worker.backends.registry import open_backend
    from layaway.worker.devices import find_device

    try:
        return open_backend(model, find_device("cpu")).inspect().fingerprint
    except LayawayError:
        raise
    except Exception as error:
        raise FailedPrecondition(f"{type(error).__name__}: {error}") from error


def _fetch_files(model: ModelSettings, refresh: bool) -> dict[str, Path]:
    """Each GGUF, by the setting that names it."""
    sources = {"source": model.source, "draft": model.draft}
    quant = model.given_quant
    files = {key: fetch(each, quant, refresh=refresh) for key, each in sources.items() if each}
    if projector := fetch_projector(model.projector, files["source"], quant, refresh=refresh):
        files["projector"] = projector
    return {setting: file.path for setting, file in files.items()}


if __name__ == "__main__":
    run_child("pull", _pull)
