"""One key streams replies while another sends a heavy request in a loop.

BENCH_SECONDS is how long each loop runs, and BENCH_CONTEXT the length of the longest prompt.
"""

import http.client
import json
import os
import struct
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from itertools import chain, count, pairwise, repeat

import grpc

from benchmarks.harness import model_path, print_table
from benchmarks.servers import Layaway, resident_bytes, turn
from layaway.shared import limits
from layaway.v1 import generation_pb2 as pb
from layaway.worker.kv_cache import serialization
from tests.support.calls import greedy, reply, save
from tests.support.keyed import OTHER_USER, USER, As, bearer

SECONDS = float(os.environ.get("BENCH_SECONDS", 10))
CONTEXT = int(os.environ.get("BENCH_CONTEXT", 8192))
IDLE_SHRINK = 0.5

Send = Callable[[], str]
"""Sends one request and returns its status. Bodies are encoded beforehand, so that this process
doesn't stall its own stream."""


def status(call: Callable[[], object]) -> str:
    try:
        call()
    except grpc.RpcError as error:
        return error.code().name
    return "OK"


def requests(server: Layaway) -> dict[str, Send]:
    other = As(OTHER_USER, server)

    def over_grpc(**fields) -> Send:
        data = pb.GenerateRequest(**fields).SerializeToString()
        rpc = server.channel.unary_unary("/layaway.v1.RouterService/GenerateOnce")
        return lambda: status(lambda: rpc(data, metadata=bearer(OTHER_USER)))

    def over_http(path: str, **fields) -> Send:
        body = json.dumps(fields, separators=(",", ":")).encode()

        def send() -> str:
            with closing(http.client.HTTPConnection("127.0.0.1", server.http_port)) as connection:
                connection.request("POST", path, body, dict(bearer(OTHER_USER)))
                response = connection.getresponse()
                response.read()
                return str(response.status)

        return send

    reply(other, session="s", max_tokens=1)
    state = save(other, "m", "s")
    head = state[: serialization.read_layout(memoryview(state)).payload]
    head = head[:24] + struct.pack("<Q", 2 << 30) + head[32:]

    def zeros() -> str:
        rest = repeat(pb.RestoreStateRequest(data=bytes(1 << 20)), 2 << 10)
        return status(lambda: other.RestoreState(chain([pb.RestoreStateRequest(data=head)], rest)))

    salts = count()

    def longest() -> str:
        fields = {"token_ids": [1000] * (CONTEXT - 1), "cache_salt": str(next(salts))}
        return status(lambda: other.GenerateOnce(greedy(max_tokens=1, **fields), timeout=None))

    ids, most_ids = [7] * 7_000_000, [7] * limits.TOKEN_IDS
    return {
        "nothing": lambda: time.sleep(0.1) or "",
        "a message over 16 MiB": over_grpc(prompt="a" * limits.MESSAGE_BYTES),
        "a 10 MB prompt": over_grpc(messages=[turn("user", "word " * 2_000_000)]),
        "too many fields": over_grpc(messages=[{}] * (limits.MESSAGE_FIELDS + 1)),
        "7 million ids": over_grpc(token_ids=ids),
        "7 million ids, HTTP": over_http("/v1/completions", prompt=ids),
        "2 million ids, HTTP": over_http("/v1/completions", prompt=most_ids),
        "7 million numbers in an unknown field": over_http("/tokenize", content="a", unknown=ids),
        "2 million digits, `with_pieces`": over_http(
            "/tokenize", content="7" * limits.TOKENIZE_CHARACTERS, with_pieces=True
        ),
        "2 million ids to detokenize": over_http("/detokenize", tokens=most_ids),
        "7 million numbers in a schema": over_http(
            "/v1/completions", prompt="a", json_schema={"enum": ids}
        ),
        "2 GB of zeros behind a state's header": zeros,
        f"a prompt of {CONTEXT - 1:,} tokens": longest,
        "an ambiguous grammar": over_grpc(
            prompt="Once upon a time",
            constraint={"gbnf": 'root ::= root root | [a-z ] | ""'},
            params={"temperature": 0, "max_tokens": 64, "ignore_eos": True},
        ),
    }


def loop(send: Send) -> list[str]:
    end, statuses = time.perf_counter() + SECONDS, []
    while time.perf_counter() < end:
        statuses.append(send())
    return statuses


def longest_gap(user: As, start: Callable[[], Future]) -> tuple[float, list[str]]:
    """The other key starts once the first token has come. Also returns its statuses."""
    request = greedy(max_tokens=1000, ignore_eos=True, speculation=False)
    sending, gap = None, 0.0
    while not (sending and sending.done()):
        stream, times = user.Generate(request, timeout=None), []
        for event in stream:
            if event.HasField("token"):
                times.append(time.perf_counter())
                sending = sending or start()
                if sending.done():
                    stream.cancel()
                    break
        gap = max([gap, *(later - earlier for earlier, later in pairwise(times))])
    return gap, sending.result()


def settled_bytes(server: Layaway) -> int:
    for key in (USER, OTHER_USER):
        As(key, server).ClearState(pb.ClearStateRequest(all=True))
    time.sleep(2 * IDLE_SHRINK)
    return resident_bytes(server.pid)


def main() -> None:
    model, rows = model_path(), []
    settings = {"api_key": [USER, OTHER_USER], "idle_shrink": IDLE_SHRINK}
    with Layaway(model, 4, CONTEXT, **settings) as server, ThreadPoolExecutor(1) as pool:
        cases = requests(server)
        began_with = settled_bytes(server)
        for name, send in cases.items():
            gap, statuses = longest_gap(As(USER, server), lambda send=send: pool.submit(loop, send))
            memory = f"{settled_bytes(server) / began_with - 1:+.0%}"
            rows.append([name, len(statuses), ", ".join(sorted(set(statuses))), gap * 1000, memory])
    header = ["The other key sends", "Times", "Status", "Longest gap, ms", "Memory afterwards"]
    print_table(f"A stream from {model.name}, {began_with >> 20} MiB at the start", header, rows)
