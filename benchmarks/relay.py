"""What the router costs: time added to the first token, and the most that one process relays.

The workers are scripted and send each token in a message of its own, which is the worst case.
"""

import asyncio
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import grpc
import psutil
import uvloop

from benchmarks.harness import machine, print_table
from layaway.v1 import generation_pb2 as pb
from tests.support.scripted import scripted
from tests.support.stack import Process

_STREAMS = 200
_TOKENS = 150
_SAMPLES = 300
# 200 streams at this pace offer 5,000 tokens a second.
_STEP_SECONDS = 0.04


def _request(model: str, number: int, tokens: int) -> pb.GenerateRequest:
    return pb.GenerateRequest(
        model=model,
        messages=[pb.Message(role="user", content=f"Tell me about the number {number}.")],
        params=pb.Params(max_tokens=tokens, temperature=0, speculation=False),
    )


def _first_token_seconds(server: Process, number: int) -> float:
    request, stub = _request("instant", number, 1), server.stub
    began = time.perf_counter()
    moments = [time.perf_counter() for event in stub.Generate(request) if event.HasField("token")]
    return moments[0] - began


async def _stream_all(address: str) -> tuple[int, int]:
    """The tokens and the messages received."""

    async def stream(number: int) -> tuple[int, int]:
        events = [event async for event in generate(_request("paced", number, _TOKENS))]
        return events[-1].result.usage.completion_tokens, len(events)

    async with grpc.aio.insecure_channel(address) as channel:
        generate = channel.unary_stream(
            "/layaway.v1.RouterService/Generate",
            pb.GenerateRequest.SerializeToString,
            pb.GenerateResponse.FromString,
        )
        tokens, messages = zip(*await asyncio.gather(*map(stream, range(_STREAMS))), strict=True)
    return sum(tokens), sum(messages)


def main() -> None:
    models = {
        "instant": scripted("instant"),
        "paced": scripted("paced", slots=_STREAMS // 2, step_seconds=_STEP_SECONDS),
    }
    settings = {"models": models, "preload": True, "stream_interval": 0, "log_level": "warning"}
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        workers = [
            stack.enter_context(Process(Path(folder, name), "worker", name=name, **settings))
            for name in "ab"
        ]
        addresses = [worker.address for worker in workers]
        router = stack.enter_context(Process(folder, "router", worker=addresses))

        pairs = [
            (_first_token_seconds(workers[0], number), _first_token_seconds(router, -number))
            for number in range(_SAMPLES)
        ]
        direct, routed = (1000 * statistics.median(times) for times in zip(*pairs, strict=True))

        process = psutil.Process(router.pid)
        used, began = sum(process.cpu_times()[:2]), time.perf_counter()
        tokens, messages = uvloop.run(_stream_all(router.address))
        used, elapsed = sum(process.cpu_times()[:2]) - used, time.perf_counter() - began

    print_table(
        f"The router's own cost, with the workers and the client on the same cores ({machine()})",
        ("measure", "value"),
        [
            ("first token from a worker, median (ms)", direct),
            ("first token through the router, median (ms)", routed),
            ("added (ms)", routed - direct),
            (f"tokens a second over {_STREAMS} streams", tokens / elapsed),
            ("messages a second", messages / elapsed),
            ("router's CPU time a message (µs)", 1e6 * used / messages),
        ],
    )


if __name__ == "__main__":
    main()
