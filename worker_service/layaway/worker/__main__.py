"""A worker as a child of `layaway serve`."""

from layaway.shared.runtime.child import run_child
from layaway.worker.server import serve

run_child("worker", lambda settings, parent: serve(settings, on_listening=parent, source=parent))
