"""Embedding and reranking 1,000 passages over HTTP, beside llama-server."""

import json
import time
from contextlib import closing
from functools import partial

from benchmarks.harness import medians, print_table
from benchmarks.servers import Layaway, Peer, post
from benchmarks.texts import handbook
from layaway.worker.models import fetch

PASSAGES = [handbook(number, rules=1 + number % 4) for number in range(1000)]
PART = 250
"""The contestants take turns with this many passages, since the machine's speed drifts."""
CASES = {
    "Embedding": ("sentence-transformers/all-MiniLM-L6-v2", "MEAN", "/v1/embeddings", "input"),
    "Reranking": ("cross-encoder/ms-marco-MiniLM-L6-v2", "RANK", "/v1/rerank", "documents"),
}


def rate(port: int, path: str, field: str, number: int, count: int = PART) -> float:
    """Passages a second."""
    passages = PASSAGES[number * PART % len(PASSAGES) :][:count]
    body = {"model": "m", "query": "Who checks the parcels?", field: passages}
    began = time.perf_counter()
    with closing(post(port, path, body)) as response:
        content = response.read()
    seconds = time.perf_counter() - began
    answer = json.loads(content)
    assert len(answer.get("data") or answer["results"]) == count
    return count / seconds


def main() -> None:
    rows = []
    for name, (source, pooling, path, field) in CASES.items():
        model = fetch(source, may_install=True).path
        with (
            Layaway(model, 4, ctx=512) as ours,
            Peer(model, 1, ctx=512, pooling=pooling) as single,
            Peer(model, 8, ctx=512, unified=True, pooling=pooling) as batched,
        ):
            ports = {"ours": ours.http_port, "single": single.port, "batched": batched.port}
            contestants = {key: partial(rate, port, path, field) for key, port in ports.items()}
            for warm_up in contestants.values():
                warm_up(0, 16)
            rates = medians(contestants, rounds=len(PASSAGES) // PART)
        ratio = rates["ours"] / max(rates["single"], rates["batched"])
        rows.append([name, rates["single"], rates["batched"], rates["ours"], f"{ratio:.2f}x"])
    header = ["", "llama-server, 1 slot", "llama-server, 8 slots", "Layaway", "Ratio"]
    print_table("Passages a second, MiniLM-L6 at Q8_0", header, rows)
