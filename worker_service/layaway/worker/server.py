"""Starts a worker."""

from importlib import import_module

from layaway.shared.errors import ConfigurationError
from layaway.shared.runtime.server import OnListening, run
from layaway.shared.settings import Settings
from layaway.shared.settings.source import SettingsSource
from layaway.worker.devices import default_spec, find_device
from layaway.worker.threads import limit_library_threads, prepare_threads


def import_ahead(upstream: bool) -> None:
    """Imports all that doesn't depend on the settings, which is nearly all but llama.cpp."""
    limit_library_threads()
    import_module("layaway.worker.upstream.service" if upstream else "layaway.worker.api.service")


def serve(
    settings: Settings,
    on_listening: OnListening | None = None,
    source: SettingsSource | None = None,
) -> None:
    """With no device named, it takes the first GPU, or else the CPU."""
    if settings.upstreams:
        _serve_upstream(settings, on_listening, source)
        return
    if len(settings.devices) > 1:
        raise ConfigurationError(
            f"a worker has one --device, not {' and '.join(settings.devices)}; join cards as "
            "cuda0+cuda1, or use `layaway serve` for a worker on each"
        )
    prepare_threads(settings)
    spec = settings.devices[0] if settings.devices else default_spec()
    device = find_device(spec, settings.threads)

    from layaway.worker.api.service import WorkerService

    run(lambda: WorkerService(settings, device), settings, on_listening, source)


def _serve_upstream(
    settings: Settings, on_listening: OnListening | None, source: SettingsSource | None
) -> None:
    if len(settings.upstreams) + len(settings.devices) > 1:
        raise ConfigurationError(
            "a worker has one --upstream or one --device; use `layaway serve` for several"
        )
    limit_library_threads()

    from layaway.worker.upstream.service import AdapterService

    run(lambda: AdapterService(settings), settings, on_listening, source)
