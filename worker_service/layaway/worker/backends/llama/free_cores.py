"""How many threads a GPU worker gives to the layers that it leaves on the CPU."""

import time
from collections.abc import Callable

import psutil

from layaway.shared.cores import allowed_cores, compute_cores

_SAMPLE_SECONDS = 1.0


def _others_seconds() -> float:
    """The CPU time that other processes have used so far, on the cores that this one may use."""
    allowed = set(allowed_cores())
    cores = (times for core, times in enumerate(psutil.cpu_times(percpu=True)) if core in allowed)
    return sum(times.user + times.system for times in cores) - time.process_time()


class FreeCores:
    """The cores that other processes left free in the last second, from 1 to `most`.

    No core is set aside for those layers, as most models leave none on the CPU. They borrow what
    the CPU's worker and other programs aren't using, since a thread on a busy core stalls a step.
    """

    def __init__(
        self,
        most: int,
        clock: Callable[[], float] = time.monotonic,
        others_seconds: Callable[[], float] = _others_seconds,
    ) -> None:
        self._most = self._count = most
        self._cores = max(compute_cores(), most)
        self._clock = clock
        self._others_seconds = others_seconds
        self._sampled_at, self._used = clock(), others_seconds()

    def count(self) -> int:
        now = self._clock()
        if now - self._sampled_at >= _SAMPLE_SECONDS:
            used = self._others_seconds()
            busy = round((used - self._used) / (now - self._sampled_at))
            self._count = max(1, min(self._cores - busy, self._most))
            self._sampled_at, self._used = now, used
        return self._count
