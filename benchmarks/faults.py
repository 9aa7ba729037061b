"""Kills and freezes the workers of `layaway serve` under load, and checks every reply.

The workers are scripted, so each reply is known in advance, and any lost or repeated token shows.
Two blows may come back to back. The third waits until every client has had a token, because a
request that loses three workers with no token between is meant to fail.
"""

import os
import signal
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from random import Random

import grpc

from benchmarks.harness import machine, print_table
from layaway.shared.cores import allowed_cores
from layaway.v1 import generation_pb2 as pb
from layaway.v1 import router_pb2
from tests.support.scripted import scripted
from tests.support.stack import Process, wait_until

_CLIENTS = 6
_STORY = "Grüße, 世界 🙂! One, two, three, and then half a ST and a whole STOP that is never sent"
_SCHEMA = '{"type": "array", "items": {"type": "integer"}, "minItems": 12, "maxItems": 12}'
REQUESTS = [
    pb.GenerateRequest(prompt="plain", params=pb.Params(max_tokens=80, temperature=0)),
    pb.GenerateRequest(prompt="drawn", params=pb.Params(max_tokens=60, temperature=30, seed=7)),
    pb.GenerateRequest(prompt=f"say({_STORY})", params=pb.Params(stop=["STOP"], temperature=0)),
    pb.GenerateRequest(
        prompt="json",
        params=pb.Params(max_tokens=70, seed=3),
        constraint=pb.Constraint(json_schema=_SCHEMA),
    ),
]


@dataclass
class Tally:
    replies: int = 0
    resumed: int = 0
    lost: int = 0
    altered: int = 0
    in_flight_after: int = 0


def _read(stub, request, on_token=lambda: None) -> tuple[tuple[str, list[int], str], int]:
    """The streamed text and ids with the result's text, and how many times the reply moved."""
    events = []
    for event in stub.Generate(request, timeout=120):
        events.append(event)
        if event.token.ids:
            on_token()
    text = "".join(event.token.text for event in events)
    ids = [each for event in events for each in event.token.ids]
    return (text, ids, events[-1].result.text), max(event.route.failovers for event in events)


def _status(server: Process) -> router_pb2.RouterStatus:
    return server.stub.GetStatus(router_pb2.GetStatusRequest())


def _strike(server: Process, blow: signal.Signals, random: Random) -> None:
    """Hits a worker that is writing, and returns when the router has noticed."""

    def writing() -> list[int]:
        return [
            worker.pid
            for worker in _status(server).workers
            if worker.pid and any(work.generated_tokens for work in worker.models[0].work)
        ]

    pid = random.choice(wait_until(writing, what="a worker to be writing"))
    time.sleep(random.uniform(0, 0.2))
    with suppress(ProcessLookupError):
        os.kill(pid, blow)
    wait_until(
        lambda: pid not in [worker.pid for worker in _status(server).workers],
        what="the router to give the worker up",
    )


def run(folder, kills: int, freezes: int, seed: int = 0) -> Tally:
    random, tally = Random(seed), Tally()
    blows = [signal.SIGKILL] * kills + [signal.SIGSTOP] * freezes
    random.shuffle(blows)
    over, lock = threading.Event(), threading.Lock()

    progress = [threading.Event() for _ in range(_CLIENTS)]

    def client(own: int) -> None:
        number = own
        while not over.is_set():
            number = (number + 1) % len(REQUESTS)
            try:
                reply, failovers = _read(server.stub, REQUESTS[number], progress[own].set)
            except grpc.RpcError as error:
                print("lost:", error.details())
                reply, failovers = None, 0
            with lock:
                tally.replies += 1
                tally.resumed += failovers > 0
                tally.lost += reply is None
                tally.altered += reply not in (None, expected[number])

    settings = {
        "models": {"m": scripted(step_seconds=0.005)},
        "device": ["cpu", f"cpu@{allowed_cores()[0]}"],
        "stall_timeout": 2,
        "stream_interval": 0,
    }
    with Process(folder, "serve", **settings) as server, ThreadPoolExecutor(_CLIENTS) as pool:
        expected = [_read(server.stub, request)[0] for request in REQUESTS]
        clients = [pool.submit(client, number) for number in range(_CLIENTS)]
        try:
            for count, blow in enumerate(blows):
                _strike(server, blow, random)
                if count % 2:
                    for each in progress:
                        each.clear()
                    wait_until(lambda: all(each.is_set() for each in progress), what="tokens")
        finally:
            over.set()
        for each in clients:
            each.result()
        status = _status(server)
        tally.in_flight_after = status.in_flight + sum(each.in_flight for each in status.workers)
    return tally


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        tally = run(folder, kills=100, freezes=10)
    print_table(
        f"100 kills and 10 freezes under {_CLIENTS} clients ({machine()})",
        ("replies", "resumed", "lost", "altered", "in flight after"),
        [(tally.replies, tally.resumed, tally.lost, tally.altered, tally.in_flight_after)],
    )


if __name__ == "__main__":
    main()
