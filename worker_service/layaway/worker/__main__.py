"""A worker as a child of `layaway serve`, or with `--upstream`, an upstream's adapter."""

import sys
from contextlib import suppress

from layaway.shared.runtime.importing import without_collections

# The imports come before the settings are read, because a spare process waits for those.
with without_collections():
    from layaway.shared.runtime.child import Parent, run_child
    from layaway.shared.settings import Settings

    # The command says what to install, in better words than a traceback from here.
    with suppress(ImportError):
        from layaway.worker.server import import_ahead

        import_ahead(upstream="--upstream" in sys.argv)


def _serve(settings: Settings, parent: Parent) -> None:
    from layaway.worker.server import serve

    serve(settings, on_listening=parent, source=parent)


run_child("worker", _serve)
