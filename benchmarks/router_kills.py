"""Kills routers under the Python client's load, and checks every reply.

There are two routers and two scripted workers, so each reply is known in advance. Each kill hits
the router that the clients are using, and it is started again.
"""

import signal
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from random import Random

from benchmarks.faults import SCRIPTED
from benchmarks.harness import machine, print_table
from layaway.client import Client, LayawayError
from layaway.v1 import generation_pb2 as pb
from tests.support.routing import status, worker
from tests.support.scripted import scripted
from tests.support.stack import Process, wait_until

_REQUESTS = SCRIPTED.requests
_CLIENTS = 10
"""More than the workers have slots, so that some requests are killed in the queue."""


def _read(client: Client, request: pb.GenerateRequest) -> tuple[tuple, bool, bool]:
    """What the reply says, whether it was resumed, and whether its worker then had its KV."""
    with client.stream(request) as stream:
        tokens = list(stream)
    reply = stream.reply
    ids = [each for token in tokens for each in token.ids]
    resumed = sum(attempt.generated_tokens for attempt in reply.timings.attempts) < len(ids)
    cached = reply.usage.reused_tokens == reply.usage.prompt_tokens
    return ("".join(token.text for token in tokens), ids, reply.text), resumed, resumed and cached


def run(routers: list[Process], kills: int) -> Counter[str]:
    random, over = Random(0), threading.Event()

    def keep_asking(own: int) -> Counter[str]:
        tally: Counter[str] = Counter()
        while not over.is_set():
            number = (own + tally["replies"]) % len(_REQUESTS)
            # With a salt of its own, a reply can find no KV but what it has left itself.
            request = pb.GenerateRequest(cache_salt=f"{own} {tally['replies']}")
            request.MergeFrom(_REQUESTS[number])
            tally["replies"] += 1
            try:
                said, resumed, cached = _read(client, request)
            except LayawayError as error:
                print("lost:", error)
                tally["lost"] += 1
                continue
            tally.update(resumed=int(resumed), cached=int(cached))
            tally["altered"] += said != expected[number]
        return tally

    addresses = [router.address for router in routers]
    with Client(addresses, timeout=120) as client, ThreadPoolExecutor(_CLIENTS) as pool:
        expected = [_read(client, request)[0] for request in _REQUESTS]
        tallies = [pool.submit(keep_asking, number) for number in range(_CLIENTS)]
        try:
            for _ in range(kills):
                busy = wait_until(lambda: [each for each in routers if status(each).in_flight])
                time.sleep(random.uniform(0, 0.2))
                busy[0].stop(signal.SIGKILL)
                busy[0].start()
        finally:
            over.set()
        return sum((each.result() for each in tallies), Counter())


def main(kills: int = 100) -> None:
    models = {"m": scripted(step_seconds=0.02)}
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        workers = [stack.enter_context(worker(folder, name, models)).address for name in "ab"]
        routers = [stack.enter_context(Process(folder, "router", worker=workers)) for _ in range(2)]
        tally = run(routers, kills)
    print_table(
        f"{kills} kills of a router under {_CLIENTS} streams of the Python client ({machine()})",
        ("replies", "resumed", "of those, from cached KV", "lost", "altered"),
        [[tally[name] for name in ("replies", "resumed", "cached", "lost", "altered")]],
    )


if __name__ == "__main__":
    main()
