"""A child process of `layaway serve` that downloads and converts its models.

It exits with status 1 if it could get none of them.
"""

import contextlib
import sys
from collections.abc import Iterator

from layaway.cli.terminal import complain
from layaway.shared.errors import LayawayError
from layaway.shared.runtime.child import run_child
from layaway.shared.settings import Settings


def sources(settings: Settings) -> Iterator[str]:
    """Those of the models and draft models that llama.cpp will run."""
    for model in settings.models.values():
        if model.backend == "llama":
            yield from filter(None, (model.source, model.draft))


def _prefetch(settings: Settings, _announce: object) -> None:
    from layaway.worker.models import fetch_all

    missing = set()
    for name, model in settings.models.items():
        try:
            if model.backend == "llama":
                fetch_all(model)
        except LayawayError as error:
            complain(f"starting without the model {name} for now: {error}", "warning")
            missing.add(name)
    sys.exit(missing == settings.models.keys())


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        run_child("pull", _prefetch)
