"""Two real workers with a core each, one of which may share its core with busy loops."""

import os
import statistics
import subprocess
import sys
import time
import uuid
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

from benchmarks.harness import model_path
from layaway.shared.cores import allowed_cores
from layaway.v1 import generation_pb2 as pb
from tests.support.stack import Process

SLOTS = 4


def has_two_cores() -> bool:
    if not (found := len(allowed_cores()) >= 2 and hasattr(os, "sched_setaffinity")):
        print("\nThis benchmark needs two cores that it can pin workers to.")
    return found


@contextmanager
def two_workers(folder, ctx=512, slots=SLOTS, busy_loops=2):
    """Yields the workers `fast` and `slow`."""
    cores = allowed_cores()
    with ExitStack() as stack:
        settings = {"slots": slots, "ctx": ctx, "preload": True}
        for _ in range(busy_loops):
            stack.enter_context(busy_loop(cores[1]))
        yield [
            stack.enter_context(
                Process(
                    Path(folder, name),
                    "worker",
                    model_path(),
                    name=name,
                    device=[f"cpu@{core}"],
                    **settings,
                )
            )
            for name, core in zip(("fast", "slow"), cores, strict=False)
        ]


def uncached(tokens: int, device: str = "", prompt: str = "Once upon a time") -> pb.GenerateRequest:
    """A request that shares no cached prefix. With `tokens` at -1 the reply goes on and on."""
    params = pb.Params(max_tokens=tokens, ignore_eos=True, seed=1, speculation=False)
    return pb.GenerateRequest(
        prompt=prompt, cache_salt=uuid.uuid4().hex, params=params, device=device
    )


def reply_seconds(worker: Process, tokens: int, rounds: int = 1, **fields) -> float:
    def once() -> float:
        request, began = uncached(tokens, **fields), time.perf_counter()
        worker.stub.GenerateOnce(request)
        return time.perf_counter() - began

    return statistics.median(once() for _ in range(rounds))


def foreign_seconds() -> float:
    """The machine's CPU time that isn't this benchmark's. It spoils the comparison."""
    own, times = psutil.Process(), psutil.cpu_times()
    ours = sum(sum(each.cpu_times()[:4]) for each in (own, *own.children(recursive=True)))
    return times.user + times.nice + times.system - ours


@contextmanager
def busy_loop(core: int):
    process = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        os.sched_setaffinity(process.pid, {core})
        yield
    finally:
        process.kill()
        process.wait()
