"""Policies compared on two real workers, one of which shares its core with two busy loops.

Every policy gets the same arrivals, and they take turns, a part of the arrivals each, so that the
machine's drift hits all alike. Time in which both workers would be idle is skipped.
BENCH_REQUESTS sets how many requests there are, and BENCH_SEED their order.
"""

import asyncio
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from random import Random

import grpc
import psutil

from benchmarks.harness import machine, model_path, print_table
from benchmarks.simulation import LONG, MEAN_TOKENS, SHORT, SHORT_SHARE
from layaway.shared.cores import allowed_cores
from layaway.v1 import generation_pb2 as pb
from layaway.v1 import router_pb2_grpc
from tests.support.stack import Process

_LOAD = 0.6
_SLOTS = 4
# Requests in a turn. Each turn starts with idle workers, so a short one hides a growing backlog.
_TURN = 25


@dataclass(frozen=True)
class Contestant:
    name: str
    policy: str = "fastest"
    fills_first: bool = False
    """The client names the fast worker until its slots are full."""
    hides_lengths: bool = False
    """Every request asks for the long reply, and hangs up when it has had enough."""


CONTESTANTS = (
    Contestant("fastest"),
    Contestant("fill-first", fills_first=True),
    Contestant("least-loaded", "least-loaded"),
    Contestant("round-robin", "round-robin"),
    Contestant("fastest, with no classes", hides_lengths=True),
)


@dataclass(frozen=True)
class Served:
    worker: str
    latency: float
    predicted: float


def _request(tokens: int, device: str = "") -> pb.GenerateRequest:
    params = pb.Params(max_tokens=tokens, ignore_eos=True, seed=1, speculation=False)
    return pb.GenerateRequest(
        prompt="Once upon a time", cache_salt=uuid.uuid4().hex, params=params, device=device
    )


def _arrivals(count: int, rate: float) -> list[tuple[float, int]]:
    """Gaps and lengths. Both are exact quantiles, shuffled, so that a short run is typical."""
    random = Random(int(os.environ.get("BENCH_SEED", 0)))
    gaps = [-math.log(1 - (rank + 0.5) / count) / rate for rank in range(count)]
    lengths = [SHORT if rank < count * SHORT_SHARE else LONG for rank in range(count)]
    random.shuffle(gaps)
    random.shuffle(lengths)
    return list(zip(gaps, lengths, strict=True))


async def _run(
    address: str, contestant: Contestant, arrivals: list[tuple[float, int]]
) -> list[Served]:
    running = Counter()

    async def ask(tokens: int) -> Served:
        device = ""
        if contestant.fills_first:
            device = "fast" if running["fast"] < _SLOTS else "slow"
        running[device] += 1
        asked = LONG if contestant.hides_lengths else tokens
        began, received = time.perf_counter(), 0
        call = stub.Generate(_request(asked, device))
        async for event in call:
            if event.HasField("route"):
                route = event.route
            received += len(event.token.ids)
            if received >= tokens and asked > tokens:
                call.cancel()
                break
        running[device] -= 1
        predicted = route.queue_seconds + route.candidates[0].finish_seconds
        return Served(route.worker, time.perf_counter() - began, predicted)

    async with grpc.aio.insecure_channel(address) as channel:
        stub = router_pb2_grpc.RouterServiceStub(channel)
        tasks = []
        for gap, tokens in arrivals:
            if tasks:
                await asyncio.wait(tasks, timeout=gap)
            tasks.append(asyncio.create_task(ask(tokens)))
        return await asyncio.gather(*tasks)


def _row(contestant: Contestant, served: list[Served], best: float) -> tuple:
    latencies = [each.latency for each in served]
    mean = statistics.fmean(latencies)
    p95 = statistics.quantiles(latencies, n=20, method="inclusive")[-1]
    error = statistics.median(abs(each.predicted / each.latency - 1) for each in served)
    on_slow = sum(each.worker == "slow" for each in served)
    return (
        contestant.name,
        mean,
        mean / best,
        p95,
        on_slow,
        "" if contestant.hides_lengths else f"{error:.0%}",
    )


@contextmanager
def _busy_loop(core: int):
    process = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        os.sched_setaffinity(process.pid, {core})
        yield
    finally:
        process.kill()
        process.wait()


def _seconds(worker: Process, tokens: int) -> float:
    request = _request(tokens)
    began = time.perf_counter()
    worker.stub.GenerateOnce(request)
    return time.perf_counter() - began


def _foreign_seconds() -> float:
    """The machine's CPU time that isn't this benchmark's. It spoils the comparison."""
    own, times = psutil.Process(), psutil.cpu_times()
    ours = sum(sum(each.cpu_times()[:4]) for each in (own, *own.children(recursive=True)))
    return times.user + times.nice + times.system - ours


def main() -> None:
    cores = allowed_cores()
    if len(cores) < 2 or not hasattr(os, "sched_setaffinity"):
        print("\nThe placement benchmark needs two cores that it can pin workers to.")
        return
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        for _ in range(2):
            stack.enter_context(_busy_loop(cores[1]))
        settings = {"slots": _SLOTS, "ctx": 512, "preload": True}
        fast, slow = (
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
        )
        service = statistics.median(_seconds(fast, round(MEAN_TOKENS)) for _ in range(3))
        slowness = _seconds(slow, round(MEAN_TOKENS)) / service
        arrivals = _arrivals(int(os.environ.get("BENCH_REQUESTS", 200)), _LOAD / service)

        results = {each: [] for each in CONTESTANTS}
        began, foreign = time.monotonic(), _foreign_seconds()
        addresses = [fast.address, slow.address]
        for turn, start in enumerate(range(0, len(arrivals), _TURN)):
            part = arrivals[start : start + _TURN]
            for each in CONTESTANTS[:: -1 if turn % 2 else 1]:
                with Process(folder, "router", worker=addresses, policy=each.policy) as router:
                    results[each] += asyncio.run(_run(router.address, each, part))
        foreign = (_foreign_seconds() - foreign) / (time.monotonic() - began)

    best = statistics.fmean(each.latency for each in results[CONTESTANTS[0]])
    print_table(
        f"{len(arrivals)} requests on two workers, one {slowness:.1f}x slower "
        f"({machine()}; other programs used {foreign:.2f} cores)",
        (
            "policy",
            "mean (s)",
            "against fastest",
            "p95 (s)",
            "on the slow one",
            "median prediction error",
        ),
        [_row(each, served, best) for each, served in results.items()],
    )


if __name__ == "__main__":
    main()
