"""What grammar-forced tokens and prompt lookup gain, and what lookup costs on prose."""

import json
from difflib import SequenceMatcher
from functools import partial

from benchmarks.harness import medians, model_path, print_table
from benchmarks.servers import Answer, Ask, Client, Layaway, Peer, turn
from benchmarks.texts import NOTICE, ORDER_SCHEMA, TOPICS, edit, order
from layaway.v1.generation_pb2 import ClearStateRequest

GREEDY = {"temperature": 0, "max_tokens": 120}


def extraction(client: Client, number: int) -> float:
    """Seconds for three orders, one after another."""
    asks = [Ask([turn("user", order((number, each)))], GREEDY, ORDER_SCHEMA) for each in range(3)]
    answers = [client(ask) for ask in asks]
    assert all(json.loads(answer.text).keys() == {*ORDER_SCHEMA["required"]} for answer in answers)
    return sum(answer.seconds for answer in answers)


def copying(client: Client, number: int) -> float:
    answer = client(Ask([turn("user", edit(number))], GREEDY))
    assert SequenceMatcher(None, NOTICE.split(), answer.text.split()).ratio() > 0.8, answer.text
    return answer.decoding_rate


def prose(client: Client, speculation: bool, number: int) -> float:
    params = {"max_tokens": 96, "ignore_eos": True, "seed": number, "speculation": speculation}
    return client(Ask([turn("user", f"Write an essay on {TOPICS[number]}.")], params)).decoding_rate


def main() -> None:
    model = model_path("360M")
    with (
        Layaway(model, slots=1) as server,
        Peer(model, slots=1) as plain,
        Peer(model, slots=1, ngram="NGRAM_SIMPLE") as simple,
        Peer(model, slots=1, ngram="NGRAM_MAP_K") as mapped,
    ):

        def ours(ask: Ask) -> Answer:
            """Forgets the earlier replies, which would be drafts for a repeated question."""
            server.stub.ClearState(ClearStateRequest(all=True))
            return server.over_grpc(ask)

        peer = plain.over_http
        ngram = {"simple": simple.over_http, "mapped": mapped.over_http}
        for client in (ours, peer, *ngram.values()):
            client(Ask([turn("user", order("warm-up"))], GREEDY, ORDER_SCHEMA))
        both = {"ours": ours, "peer": peer}
        seconds = medians({name: partial(extraction, each) for name, each in both.items()})
        copy = medians({name: partial(copying, each) for name, each in (both | ngram).items()})
        essay = medians({on: partial(prose, ours, on) for on in (True, False)}, rounds=len(TOPICS))

    best_ngram = max(copy[name] for name in ngram)
    rows = [
        ["Three JSON objects, seconds", "llama-server", seconds["peer"], seconds["ours"]],
        ["An edited copy, tokens a second", "llama-server", copy["peer"], copy["ours"]],
        ["An edited copy, tokens a second", "its better n-gram mode", best_ngram, copy["ours"]],
        ["Prose, tokens a second", "Layaway, speculation off", essay[False], essay[True]],
    ]
    speedups = [rows[0][2] / rows[0][3], *(row[3] / row[2] for row in rows[1:])]
    rows = [[*row, f"{speedup:.2f}x"] for row, speedup in zip(rows, speedups, strict=True)]
    print_table(f"One client, {model.name}", ["Task", "Against", "Theirs", "Ours", "Ratio"], rows)
