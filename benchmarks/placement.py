"""Policies compared on two real workers, one of which shares its core with two busy loops.

Every policy gets the same arrivals, and they take turns, a part of the arrivals each, so that the
machine's drift hits all alike. Time in which both workers would be idle is skipped.
BENCH_REQUESTS sets how many requests there are, and BENCH_SEED their order.
"""

import asyncio
import os
import statistics
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from random import Random

import grpc

from benchmarks.arrivals import LOAD, LONG, MEAN_TOKENS, shuffled_gaps, shuffled_lengths
from benchmarks.harness import machine, print_table
from benchmarks.two_workers import (
    SLOTS,
    foreign_seconds,
    has_two_cores,
    reply_seconds,
    two_workers,
    uncached,
)
from layaway.v1 import router_pb2_grpc
from tests.support.stack import Process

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


def draw_arrivals(count: int, rate: float) -> list[tuple[float, int]]:
    random = Random(int(os.environ.get("BENCH_SEED", 0)))
    gaps = shuffled_gaps(count, rate, random)
    return list(zip(gaps, shuffled_lengths(count, random), strict=True))


async def run_turn(
    address: str, contestant: Contestant, arrivals: list[tuple[float, int]]
) -> list[Served]:
    running = Counter()

    async def ask(tokens: int) -> Served:
        device = ""
        if contestant.fills_first:
            device = "fast" if running["fast"] < SLOTS else "slow"
        running[device] += 1
        asked = LONG if contestant.hides_lengths else tokens
        began, received = time.perf_counter(), 0
        call = stub.Generate(uncached(asked, device))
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


def main() -> None:
    if not has_two_cores():
        return
    with tempfile.TemporaryDirectory() as folder, two_workers(folder) as (fast, slow):
        service = reply_seconds(fast, round(MEAN_TOKENS), rounds=3)
        slowness = reply_seconds(slow, round(MEAN_TOKENS)) / service
        arrivals = draw_arrivals(int(os.environ.get("BENCH_REQUESTS", 200)), LOAD / service)

        results = {each: [] for each in CONTESTANTS}
        began, foreign = time.monotonic(), foreign_seconds()
        addresses = [fast.address, slow.address]
        for turn, start in enumerate(range(0, len(arrivals), _TURN)):
            part = arrivals[start : start + _TURN]
            for each in CONTESTANTS[:: -1 if turn % 2 else 1]:
                with Process(folder, "router", worker=addresses, policy=each.policy) as router:
                    results[each] += asyncio.run(run_turn(router.address, each, part))
        foreign = (foreign_seconds() - foreign) / (time.monotonic() - began)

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
