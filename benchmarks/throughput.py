"""Plain generation, through the router, beside llama-server. BENCH_CLIENTS="1 4 8" by default."""

import os
from functools import partial

from benchmarks.harness import medians, model_path, print_table
from benchmarks.servers import Ask, Client, Layaway, Peer, at_once, turn
from benchmarks.texts import TOPICS

SLOTS = 8
TOKENS = 128
BUSY, DECODE = (f"layaway_worker_{name}_seconds_total" for name in ("busy", "decode"))


def rate(client: Client, clients: int, label: str, number: int, **params) -> float:
    """Tokens a second over all clients. No prompt is asked twice."""
    params |= {"max_tokens": TOKENS, "ignore_eos": True, "temperature": 0.8, "seed": number}
    asks = [
        Ask([turn("user", f"{index}{number}{clients}{label}. Write about {topic}.")], params)
        for index, topic in zip(range(clients), TOPICS * clients, strict=False)
    ]
    answers, seconds = at_once(client, asks)
    assert all(answer.tokens == TOKENS for answer in answers)
    return clients * TOKENS / seconds


def main() -> None:
    model, rows = model_path(), []
    with (
        Layaway(model, SLOTS) as ours,
        Peer(model, SLOTS, unified=False) as split,
        Peer(model, SLOTS, unified=True) as unified,
    ):
        for server in (ours, split, unified):
            server.over_http(Ask([turn("user", "Hello")], {"max_tokens": 8}))
        for clients in map(int, os.environ.get("BENCH_CLIENTS", "1 4 8").split()):
            busy, decode = ours.metric(BUSY), ours.metric(DECODE)
            # Speculation is off, so that this measures the loop and not the luck of the text.
            rates = medians(
                {
                    "grpc": partial(rate, ours.over_grpc, clients, "a", speculation=False),
                    "split": partial(rate, split.over_http, clients, "b"),
                    "http": partial(rate, ours.over_http, clients, "c", speculation=False),
                    "unified": partial(rate, unified.over_http, clients, "d"),
                },
                rounds=7 if clients == 1 else 3,
            )
            inside = (ours.metric(DECODE) - decode) / (ours.metric(BUSY) - busy)
            peer = max(rates["split"], rates["unified"])
            ratios = [f"{rates[name] / peer:.2f}x" for name in ("grpc", "http")]
            rows.append([clients, peer, rates["grpc"], rates["http"], *ratios, f"{inside:.1%}"])
    header = ["Clients", "llama-server", "gRPC", "HTTP", "gRPC ratio", "HTTP ratio", "In decode"]
    print_table(f"Tokens a second, {model.name}, {SLOTS} slots", header, rows)
