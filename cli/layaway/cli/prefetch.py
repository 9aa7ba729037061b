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


def sources(settings: Settings) -> Iterator[tuple[str, str, str | None]]:
    """The model's name, a source that llama.cpp will need for it, and its quantization."""
    for name, model in settings.models.items():
        if model.backend == "llama":
            for source in filter(None, (model.source, model.draft)):
                yield name, source, model.given_quant


def _fetch_all(settings: Settings, _announce: object) -> None:
    from layaway.worker.models import fetch, fetch_projector

    missing = set()
    for name, source, quant in sources(settings):
        try:
            file, model = fetch(source, quant), settings.models[name]
            if source == model.source:
                fetch_projector(model.projector, file, quant)
        except LayawayError as error:
            complain(f"starting without the model {name} for now: {error}", "warning")
            missing.add(name)
    sys.exit(missing == settings.models.keys())


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        run_child("pull", _fetch_all)
