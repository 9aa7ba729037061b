"""Two real llama-servers as upstreams: placement, the time added to a first token, and kills.

Each has a core, and for placement the second shares its core with two busy loops. BENCH_REQUESTS
and BENCH_KILLS set the sizes, and BENCH_PARTS picks among placement, first_token and kills.
"""

import asyncio
import os
import statistics
import tempfile
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from random import Random

import grpc
import psutil

from benchmarks.arrivals import LOAD
from benchmarks.harness import model_path, print_table
from benchmarks.placement import Contestant, draw_arrivals, run_turn
from benchmarks.servers import Ask, Peer, ask_over_http, turn
from benchmarks.simulation import MEAN_TOKENS
from benchmarks.two_workers import busy_loop, has_two_cores, reply_seconds
from layaway.shared.cores import allowed_cores
from layaway.v1 import generation_pb2 as pb
from layaway.v1 import router_pb2
from tests.support.stack import Process, wait_until

_TURN = 20
_NAMES = ("fast", "slow")
_COUNT = [turn("user", "Count from 1 to 50, with commas.")]


@contextmanager
def _llama_servers():
    with ExitStack() as stack:
        peers = [stack.enter_context(Peer(model_path(), 4, 512, threads=1)) for _ in _NAMES]
        for peer, core in zip(peers, allowed_cores(), strict=False):
            for thread in psutil.Process(peer.pid).threads():
                os.sched_setaffinity(thread.id, {core})
        aliases = {model_path().stem: "m"}
        upstreams = [
            {"name": name, "url": peer.url, "aliases": aliases}
            for name, peer in zip(_NAMES, peers, strict=True)
        ]
        yield peers, upstreams


def placement(folder: str, peers: list[Peer], upstreams: list[dict]) -> None:
    with ExitStack() as stack:

        def start(*arguments, **settings) -> Process:
            return stack.enter_context(Process(folder, *arguments, **settings))

        fast, slow = (start("worker", upstream=each) for each in upstreams)
        both = [fast.address, slow.address]
        routers = {
            "fastest": start("router", worker=both),
            "least-loaded": start("router", worker=both, policy="least-loaded"),
            "the fast server alone": start("router", worker=both[:1]),
        }
        for _ in range(2):
            stack.enter_context(busy_loop(allowed_cores()[1]))
        service = reply_seconds(fast, round(MEAN_TOKENS), rounds=3)
        slowness = reply_seconds(slow, round(MEAN_TOKENS)) / service
        arrivals = draw_arrivals(int(os.environ.get("BENCH_REQUESTS", 200)), LOAD / service)
        results = defaultdict(list)
        for number, first in enumerate(range(0, len(arrivals), _TURN)):
            for name in list(routers)[:: -1 if number % 2 else 1]:
                part = arrivals[first : first + _TURN]
                results[name] += asyncio.run(
                    run_turn(routers[name].address, Contestant(name), part)
                )
    means = {name: statistics.fmean(it.latency for it in each) for name, each in results.items()}
    print_table(
        f"{len(arrivals)} requests on two llama-servers, one {slowness:.1f}x slower",
        ("policy", "mean (s)", "against fastest", "on the slow one"),
        [
            (name, mean, mean / means["fastest"], sum(it.worker == "slow" for it in results[name]))
            for name, mean in means.items()
        ],
    )


def first_token(folder: str, peers: list[Peer], upstreams: list[dict]) -> None:
    """The prompt is cached, so that a first token takes one step and the difference shows."""
    rows = []
    with Process(folder, "serve", upstream=upstreams, rules=[{"device": "fast"}]) as server:
        ports = {"directly": peers[0].port, "through Layaway": server.http_port}
        for case, tokens in (("the server goes on computing", 2), ("it then stops", 1)):
            ask, times = Ask(_COUNT, {"max_tokens": tokens, "temperature": 0}), defaultdict(list)
            for number in range(110):
                for name in list(ports)[:: -1 if number % 2 else 1]:
                    times[name].append(1000 * ask_over_http(ports[name], ask).first_token_seconds)
            direct, ours = (times[name][10:] for name in ports)
            added = [through - alone for alone, through in zip(direct, ours, strict=True)]
            rows.append((case, *map(statistics.median, (direct, ours, added))))
    print_table(
        f"Milliseconds to the first token over HTTP, medians of {len(added)} pairs",
        ("after the first token", *ports, "added"),
        rows,
    )


def kills(folder: str, peers: list[Peer], upstreams: list[dict]) -> None:
    count, random, victim = int(os.environ.get("BENCH_KILLS", 50)), Random(0), peers[0]
    params = {"max_tokens": 24, "temperature": 0, "ignore_eos": True}
    request = pb.GenerateRequest(model="m", messages=_COUNT, params=params)
    moved = lost = identical = 0
    with Process(folder, "serve", upstream=upstreams, rules=[{"device": "fast"}]) as server:

        def is_back() -> bool:
            workers = server.stub.GetStatus(router_pb2.GetStatusRequest()).workers
            return workers[0].health == router_pb2.WORKER_HEALTH_READY

        expected = server.stub.GenerateOnce(request).result.text
        for _ in range(count):
            text, fatal_event = "", random.randrange(16)
            try:
                for number, event in enumerate(server.stub.Generate(request)):
                    text += event.token.text
                    if number == fatal_event:
                        victim.__exit__()
                moved += event.result.worker == "slow"
                identical += text == event.result.text == expected
            except grpc.RpcError:
                lost += 1
            victim.__enter__()
            wait_until(is_back)
    print_table(
        "A llama-server is killed at a random point of each greedy reply",
        ("kills", "finished on the other", "lost", "identical to an unbroken reply"),
        [(count, moved, lost, identical)],
    )


def main() -> None:
    if not has_two_cores():
        return
    parts = {each.__name__: each for each in (placement, first_token, kills)}
    with tempfile.TemporaryDirectory() as folder, _llama_servers() as (peers, upstreams):
        for name in os.environ.get("BENCH_PARTS", " ".join(parts)).split():
            parts[name](folder, peers, upstreams)
