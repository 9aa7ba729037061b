"""Holds replies open, so that a test's kill, cut or pause can't come after their end.

    with held():
        stream = router.stub.Generate(request)
        begun = until_token(stream)
        worker.stop()

A held reply sits out steps, as one with a slow grammar does. So its worker serves others, can pause
or move it, and measures the same speed. A reply that resumes is held again after one more step.

Scripted models obey this. A worker with only real models needs the settings `HOLDABLE`.
"""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

VARIABLE = "TEST_HOLD_FILE"
"""It names a file that exists while replies are held, with the length at which they stop."""
HOOK = f"{__name__}:obey_holds"
HOLDABLE = {"before_load": [HOOK]}


@contextmanager
def held(tokens=1):
    """Every reply stops once it has this many tokens. Yields a function that ends that early."""
    file = Path(os.environ[VARIABLE])
    file.with_suffix(".new").write_text(str(tokens))
    file.with_suffix(".new").replace(file)

    def release():
        file.unlink(missing_ok=True)

    try:
        yield release
    finally:
        release()


def obey_holds(event=None):
    """Runs in a worker."""
    if name := os.environ.get(VARIABLE):
        _watch(Path(name))


@cache
def _watch(file):
    from layaway.worker.engine.generation import GenerationJob

    consume, threads = GenerationJob.consume, ThreadPoolExecutor(256)

    def is_held(job):
        with suppress(FileNotFoundError):
            return not (job.done or job.ended) and len(job.reply.tokens) >= int(file.read_text())
        return False

    def wait(job):
        while is_held(job):
            time.sleep(0.005)

    def consume_and_wait(job, rows, draft):
        kept = consume(job, rows, draft)
        if not job.preparing and is_held(job):
            job.preparing = threads.submit(wait, job)
        return kept

    GenerationJob.consume = consume_and_wait
