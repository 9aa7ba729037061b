"""Bursts of replies whose lengths the router isn't told, on two real workers 3x apart.

Each seed shuffles the same bursts, gaps and lengths. The contestants take turns, a seed each, and
time in which both workers would be idle is skipped. BENCH_SEEDS="0 1" runs a part of the five.
"""

import asyncio
import os
import statistics
import tempfile
import time
from collections import Counter
from contextlib import asynccontextmanager, nullcontext

import grpc

from benchmarks.arrivals import LOAD, MEAN_TOKENS, bursts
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

CONTESTANTS = ("fastest", "fill-first", "least-loaded", "the fast worker alone")
_PROMPT = (
    "Once upon a time, in a small town at the foot of the mountains, there lived a clockmaker "
    "who had never in her life been late for"
)


class _FillFirst:
    """A client that names the fast worker if it has a free slot, else the slow one, else waits."""

    def __init__(self) -> None:
        self._room = asyncio.Semaphore(2 * SLOTS)
        self._running = Counter()

    @asynccontextmanager
    async def device(self):
        async with self._room:
            name = "fast" if self._running["fast"] < SLOTS else "slow"
            self._running[name] += 1
            yield name
            self._running[name] -= 1


async def _run(address: str, contestant: str, arrivals) -> list[tuple[float, int]]:
    """Each reply's latency and moves. Clients set no limit, and hang up when they have enough."""
    filler = _FillFirst()
    named = nullcontext("fast" if contestant == "the fast worker alone" else "")

    async def ask(tokens: int) -> tuple[float, int]:
        began, received, routes = time.perf_counter(), 0, 0
        async with filler.device() if contestant == "fill-first" else named as device:
            call = stub.Generate(uncached(-1, device, _PROMPT))
            async for event in call:
                routes += event.HasField("route")
                if (received := received + len(event.token.ids)) >= tokens:
                    break
            call.cancel()
        assert received >= tokens
        return time.perf_counter() - began, routes - 1

    async with grpc.aio.insecure_channel(address) as channel:
        stub = router_pb2_grpc.RouterServiceStub(channel)
        tasks = []
        for gap, lengths in arrivals:
            if tasks:
                await asyncio.wait(tasks, timeout=gap)
            tasks += [asyncio.create_task(ask(tokens)) for tokens in lengths]
        return await asyncio.gather(*tasks)


def _compare(seed: int, workers: list[Process], addresses: dict[str, str]) -> None:
    fast, slow = (reply_seconds(it, round(MEAN_TOKENS), 1, prompt=_PROMPT) for it in workers)
    arrivals = bursts(seed, LOAD / fast)
    began, foreign = time.monotonic(), foreign_seconds()
    figures = {}
    for name in CONTESTANTS[:: -1 if seed % 2 else 1]:
        address = addresses.get(name, addresses["fastest"])
        latencies, moves = zip(*asyncio.run(_run(address, name, arrivals)), strict=True)
        p95 = statistics.quantiles(latencies, n=20, method="inclusive")[-1]
        figures[name] = statistics.fmean(latencies), p95, sum(moves)
    foreign = (foreign_seconds() - foreign) / (time.monotonic() - began)

    rows, (our_mean, our_p95, _) = [], figures["fastest"]
    for name in CONTESTANTS:
        mean, p95, moves = figures[name]
        rows.append((name, mean, mean / our_mean, p95, p95 / our_p95, moves))
    print_table(
        f"Seed {seed}: bursts on two workers, one {slow / fast:.1f}x slower "
        f"({machine()}; other programs used {foreign:.2f} cores)",
        ("policy", "mean (s)", "against fastest", "p95 (s)", "against fastest", "moves"),
        rows,
    )


def main() -> None:
    if not has_two_cores():
        return
    with tempfile.TemporaryDirectory() as folder, two_workers(folder) as workers:
        addresses = [each.address for each in workers]
        with (
            Process(folder, "router", worker=addresses) as fastest,
            Process(folder, "router", worker=addresses, policy="least-loaded") as least_loaded,
        ):
            routers = {"fastest": fastest.address, "least-loaded": least_loaded.address}
            for seed in os.environ.get("BENCH_SEEDS", "0 1 2 3 4").split():
                _compare(int(seed), workers, routers)


if __name__ == "__main__":
    main()
