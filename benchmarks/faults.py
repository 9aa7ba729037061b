"""Kills and freezes the workers of `layaway serve` under load, and checks every reply.

Each reply is known in advance, so any lost or repeated token shows. A blow counts only if it cut
off a reply that was being written; one that misses is dealt again. Two blows may come back to
back. The third waits until every client has had a token, because a request that loses three
workers with no token between is meant to fail.

To run a part: python -m benchmarks.faults --kills 100 --freezes 10 --seed 1 [--real]
"""

import argparse
import os
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, dataclass, fields
from random import Random

import grpc

from benchmarks.harness import machine, model_path, print_table
from layaway.shared.cores import allowed_cores
from layaway.v1 import generation_pb2 as pb
from layaway.v1 import router_pb2
from tests.support.scripted import scripted
from tests.support.stack import Process, wait_until

_CLIENTS = 6
_STORY = "Grüße, 世界 🙂! One, two, three, and then half a ST and a whole STOP that is never sent"
_SCHEMA = '{"type": "array", "items": {"type": "integer"}, "minItems": 12, "maxItems": 12}'
_COUNTING = "1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12,"


@dataclass(frozen=True)
class Workload:
    name: str
    model: Callable[[], dict]
    requests: list[pb.GenerateRequest]


def _request(prompt: str, constraint: dict | None = None, **params) -> pb.GenerateRequest:
    return pb.GenerateRequest(prompt=prompt, params=params, constraint=constraint)


SCRIPTED = Workload(
    "scripted",
    lambda: scripted(step_seconds=0.005),
    [
        _request("plain", max_tokens=80, temperature=0),
        _request("drawn", max_tokens=60, temperature=30, seed=7),
        _request(f"say({_STORY})", stop=["STOP"], temperature=0),
        _request("json", {"json_schema": _SCHEMA}, max_tokens=70, seed=3),
    ],
)
# A real model's logits vary slightly with the batch, so these prompts leave it in no doubt.
REAL = Workload(
    "SmolLM2",
    lambda: {"source": model_path(), "ctx": 256},
    [
        _request(_COUNTING, max_tokens=40, temperature=0),
        _request(_COUNTING, stop=["21, 22"], max_tokens=60, temperature=0.1, seed=7),
        _request(_COUNTING, {"regex": r"( [0-9]{2},){9}"}, temperature=0),
        _request("Grüße, 世界 🙂! " * 3 + "Grüße,", max_tokens=40, temperature=0),
    ],
)


@dataclass
class Tally:
    kills: int = 0
    freezes: int = 0
    misses: int = 0
    replies: int = 0
    resumed: int = 0
    lost: int = 0
    altered: int = 0
    in_flight_after: int = 0


@dataclass(eq=False)
class _Stretch:
    """The part of a reply that one worker writes."""

    worker: str
    struck: bool = False
    cut_off: bool = False
    ended: bool = False


class _Client:
    """Sends the requests in turn, and compares each reply with the undisturbed one."""

    def __init__(self, server: Process) -> None:
        self.counts: Counter[str] = Counter()
        self.stretch: _Stretch | None = None
        """The latest that has had a token."""
        self.had_token = threading.Event()
        self._stub = server.stub

    def run(self, cases: list, number: int, over: threading.Event) -> None:
        while not over.is_set():
            request, expected = cases[(number := number + 1) % len(cases)]
            self.counts["replies"] += 1
            try:
                if (reply := self.read(request)) != expected:
                    print(f"altered: {reply[0]!r}, not {expected[0]!r}")
                    self.counts["altered"] += 1
            except grpc.RpcError as error:
                print("lost:", error.details())
                self.counts["lost"] += 1

    def read(self, request: pb.GenerateRequest) -> tuple[str, list[int], str]:
        """The streamed text and ids, and the result's text."""
        text, ids, failovers, stretch = "", [], 0, _Stretch("")
        try:
            for event in self._stub.Generate(request, timeout=120):
                if event.HasField("route"):
                    stretch.cut_off, stretch.ended = event.route.failovers > failovers, True
                    failovers, stretch = event.route.failovers, _Stretch(event.route.worker)
                text += event.token.text
                ids += event.token.ids
                if event.token.ids:
                    self.stretch = stretch
                    self.had_token.set()
        except grpc.RpcError:
            stretch.cut_off = True
            raise
        finally:
            stretch.ended = True
        self.counts["resumed"] += failovers > 0
        return text, ids, event.result.text


def _status(server: Process) -> router_pb2.RouterStatus:
    return server.stub.GetStatus(router_pb2.GetStatusRequest())


def _strike(server: Process, clients: list[_Client], blow: int, random: Random) -> list[_Stretch]:
    """Hits a worker that is writing. Once the router has noticed, returns what it was writing."""

    def pids() -> dict[str, int]:
        return {worker.name: worker.pid for worker in _status(server).workers if worker.pid}

    def targets() -> tuple[int, list[_Stretch]] | None:
        running = pids()
        stretches = filter(None, (client.stretch for client in clients))
        writing = [it for it in stretches if it.worker in running and not (it.ended or it.struck)]
        if not writing:
            return None
        victim = random.choice(writing).worker
        return running[victim], [it for it in writing if it.worker == victim]

    time.sleep(random.uniform(0, 0.2))
    pid, stretches = wait_until(targets, what="a worker to be writing")
    os.kill(pid, blow)
    wait_until(lambda: pid not in pids().values(), what="the router to give the worker up")
    for client in clients:
        if client.stretch and client.stretch.worker == stretches[0].worker:
            client.stretch.struck = True
    return stretches


def _deal(server: Process, clients: list[_Client], blows: list[int], random: Random) -> Counter:
    counts: Counter[str] = Counter()
    while blows:
        pair, blows = blows[:2], blows[2:]
        struck = [(blow, _strike(server, clients, blow, random)) for blow in pair]
        for blow, stretches in struck:
            wait_until(lambda: all(it.ended for it in stretches), what="replies to move")  # noqa: B023
            if any(it.cut_off for it in stretches):
                counts["kills" if blow == signal.SIGKILL else "freezes"] += 1
            else:
                counts["misses"] += 1
                blows.append(blow)
        for client in clients:
            client.had_token.clear()
        wait_until(lambda: all(client.had_token.is_set() for client in clients), what="tokens")
    return counts


def _server(folder, workload: Workload, prefork: bool) -> Process:
    devices = ["cpu", f"cpu@{allowed_cores()[0]}"]
    settings = {"device": devices, "threads": 1, "stall_timeout": 2, "stream_interval": 0}
    server = Process(folder, "serve", models={"m": workload.model()}, **settings)
    if prefork:
        server.launcher = [sys.executable, "-m", "benchmarks.prefork"]
    return server


def run(folder, kills: int, freezes: int, seed=0, workload=SCRIPTED, prefork=False) -> Tally:
    random, over = Random(seed), threading.Event()
    blows = [signal.SIGKILL] * kills + [signal.SIGSTOP] * freezes
    random.shuffle(blows)
    with _server(folder, workload, prefork) as server, ThreadPoolExecutor(_CLIENTS) as pool:
        cases = [(request, _Client(server).read(request)) for request in workload.requests]
        clients = [_Client(server) for _ in range(_CLIENTS)]
        running = [pool.submit(it.run, cases, number, over) for number, it in enumerate(clients)]
        try:
            counts = _deal(server, clients, blows, random)
        finally:
            over.set()
        for each in running:
            each.result()
        status = _status(server)
    in_flight = status.in_flight + sum(each.in_flight for each in status.workers)
    return Tally(**sum((it.counts for it in clients), counts), in_flight_after=in_flight)


def main(parts=((SCRIPTED, 900, 90), (REAL, 100, 10)), seed: int = 0) -> None:
    rows = []
    for workload, kills, freezes in parts:
        with tempfile.TemporaryDirectory() as folder:
            tally = run(folder, kills, freezes, seed, workload, prefork=True)
        rows.append((workload.name, *astuple(tally)))
    header = ("model", *(field.name.replace("_", " ") for field in fields(Tally)))
    print_table(f"Kills and freezes under {_CLIENTS} clients ({machine()})", header, rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Runs a part of the benchmark.")
    for name, default in (("kills", 100), ("freezes", 10), ("seed", 0)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--real", action="store_true", help="run SmolLM2, not a scripted model")
    asked = parser.parse_args()
    main([(REAL if asked.real else SCRIPTED, asked.kills, asked.freezes)], asked.seed)
