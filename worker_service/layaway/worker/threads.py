"""Sets how a worker's compute threads wait, and on which cores they run."""

import os

import psutil

from layaway.shared.cores import allowed_cores, pinned_cores
from layaway.shared.settings import Settings
from layaway.worker.devices import compute_threads, default_spec
from layaway.worker.native.build import installed_build

_BINDING = {"OMP_PROC_BIND": "true", "OMP_PLACES": "cores"}


def limit_library_threads() -> None:
    """numpy and llguidance would take every core. They are imported after this."""
    os.environ["OPENBLAS_NUM_THREADS"] = os.environ["RAYON_NUM_THREADS"] = "1"


def prepare_threads(settings: Settings) -> None:
    """Native libraries read these settings as they load, so llama.cpp is imported after this."""
    limit_library_threads()
    if settings.share_cores:
        os.environ["OMP_WAIT_POLICY"] = "passive"
    if not hasattr(os, "sched_setaffinity"):
        return
    spec = settings.devices[0].lower() if settings.devices else installed_build().backend
    cores = pinned_cores(spec) or allowed_cores()
    os.sched_setaffinity(0, cores)
    if spec.startswith("cpu") and not settings.share_cores and _fills(cores, settings.threads):
        _bind_compute_threads(cores)


def _fills(cores: list[int], threads: int | None) -> bool:
    physical = psutil.cpu_count(logical=False) or len(cores)
    return compute_threads(threads, cores) >= min(len(cores), physical) > 1


def _bind_compute_threads(cores: list[int]) -> None:
    """Gives each compute thread a core that no other compute thread can run on.

    When other work needs a core and none is free, Linux may put two compute threads together. One
    then spins while it keeps the other from running, hundreds of times in each step.

    The device's thread is one of them, so the threads that it starts must call `unbind_thread`.
    """
    ours = {name: value for name, value in _BINDING.items() if name not in os.environ}
    os.environ.update(ours)
    default_spec()  # This loads llama.cpp, and OpenMP with it.
    # OpenMP has bound this thread to the first core. Other threads and child processes would
    # inherit that, and the variables.
    os.sched_setaffinity(0, cores)
    for name in ours:
        del os.environ[name]
