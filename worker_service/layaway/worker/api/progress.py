"""Counters that grow while the worker gets something done. Routers tell slow from hung by them."""

import resource
import time

from layaway.worker.worker import Worker

# After this many seconds in one step, using the processor no longer counts: it may be a loop.
_LONGEST_STEP = 300


def device_progress(worker: Worker) -> int:
    """Tenths of a second that the device's thread has computed.

    The thread spins while it waits for a GPU, even for one that has hung, so there it doesn't
    count. Steps are added, because the status leaves out a removed model that is finishing replies.
    """
    steps = sum(model.totals.steps for model in worker.residency.models)
    if worker.device.is_cpu and worker.thread.step_seconds < _LONGEST_STEP:
        return steps + int(worker.thread.cpu_seconds * 10)
    return steps


def load_progress() -> int:
    """Seconds computed off the event loop, which calls this, plus pages read from the disk."""
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return (
        max(0, int(time.process_time() - time.thread_time())) + usage.ru_majflt + usage.ru_inblock
    )
