"""The last resort, when every ACTIVE model has a job that waits for its KV pool to grow."""

from collections.abc import Sequence

from layaway.shared.errors import ContextLimit, Overloaded, TooLong
from layaway.worker.engine.engine import LlmEngine


def end_starvation(engines: Sequence[LlmEngine]) -> None:
    """Empties pools until one can grow, or else refuses a job. The first engine gives way first.

    An emptied pool's KV waits in the store. That frees its memory for another model, and lets it
    grow itself where there was no room to copy its contents. It runs on the device's thread.
    """
    jobs = [engine.admission.starved for engine in engines if not engine.fault]
    starved = [job for job in jobs if job and not job.ended]
    if len(starved) < len(engines):
        return  # One has gone on in the meantime, and will leave its memory to the others.
    for engine in engines:
        engine.empty_pool()
        if any(each.grow_for_starved() for each in reversed(engines)):
            return
    engine, job = engines[0], starved[0]
    engine.admission.starved = None
    if len(engines) > 1:
        engine.cancel(job, Overloaded("another model's request holds the memory that this needs"))
    else:
        engine.cancel(job, TooLong(len(job.tokens), engine.cache.pool.limit, ContextLimit.MEMORY))
