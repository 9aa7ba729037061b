"""A child of the router that fetches and checks one model, so that no bad model reaches a worker.

It answers with lines of progress, and last with the model's fingerprint and files. With the
argument `refresh`, it asks the hub for later commits. With `unchecked`, it loads no backend.
"""

import sys

from layaway.shared.errors import FailedPrecondition, LayawayError
from layaway.shared.runtime.child import Parent, run_child
from layaway.shared.settings import Settings
from layaway.shared.settings.models import ModelSettings
from layaway.worker.models import fetch_all, progress
from layaway.worker.models.header import split_parts


def _pull(settings: Settings, parent: Parent) -> None:
    def tell(step: str, completed: int, total: int) -> None:
        parent.answer(step=step, completed_bytes=completed, total_bytes=total)

    progress.listener.set(tell)
    model = settings.model(next(iter(settings.models)))
    files = fetch_all(model, refresh="refresh" in sys.argv) if model.backend == "llama" else {}
    fingerprint = "" if "unchecked" in sys.argv else _check(model)
    paths = {setting: list(map(str, split_parts(it.path))) for setting, it in files.items()}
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


if __name__ == "__main__":
    run_child("pull", _pull)
