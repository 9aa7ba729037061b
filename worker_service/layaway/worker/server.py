"""Starts a worker."""

import gc
import os

from layaway.shared.cores import pinned_cores
from layaway.shared.errors import ConfigurationError
from layaway.shared.runtime.server import OnListening, run
from layaway.shared.settings import Settings
from layaway.worker.devices import default_spec, find_device


def serve(settings: Settings, on_listening: OnListening | None = None) -> None:
    """With no device named, it takes the first GPU, or else the CPU."""
    if len(settings.devices) > 1:
        raise ConfigurationError(
            f"a worker has one --device, not {' and '.join(settings.devices)}; join cards as "
            "cuda0+cuda1, or use `layaway serve` for a worker on each"
        )
    _prepare_threads(settings)
    spec = settings.devices[0] if settings.devices else default_spec()
    device = find_device(spec, settings.threads)

    from layaway.worker.api.service import WorkerService

    # A full collection would stall a step to walk every imported module.
    gc.freeze()
    run(lambda: WorkerService(settings, device), settings, on_listening)


def _prepare_threads(settings: Settings) -> None:
    """Native libraries read these settings as they load, so they are imported after this."""
    os.environ["OPENBLAS_NUM_THREADS"] = os.environ["RAYON_NUM_THREADS"] = "1"
    if settings.share_cores:
        os.environ["OMP_WAIT_POLICY"] = "passive"
    cores = pinned_cores(settings.devices[0].lower()) if settings.devices else None
    if cores and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, cores)
