"""The next turn of an 800-token conversation, after its model or its server has been away."""

import statistics
from collections import defaultdict

from benchmarks.harness import model_path, print_table
from benchmarks.servers import Ask, Client, Layaway, Peer, post, turn
from benchmarks.texts import handbook
from layaway.v1 import router_pb2

PARAMS = {"max_tokens": 12, "temperature": 0}
ROUNDS = 3


def opening(seed: str) -> list[dict]:
    return [turn("system", handbook(seed, 55)), turn("user", "Who counts the keys?")]


def second_turn(seed: str, answer: str) -> Ask:
    return Ask([*opening(seed), turn("assistant", answer), turn("user", "And when?")], PARAMS)


def begin(client: Client, seed: str) -> Ask:
    """Has the first turn, and returns the second."""
    return second_turn(seed, client(Ask(opening(seed), PARAMS)).text)


def cold(client: Client, seed: str) -> float:
    return client(second_turn(seed, "The clerk counts them.")).first_token_seconds


def warm_up(client: Client) -> None:
    """Loads the model, which isn't what is measured."""
    client(Ask([turn("user", "Hello")], {"max_tokens": 2}))


def main() -> None:
    model, seconds = model_path(), defaultdict(list)
    ours, peer = Layaway(model, slots=1), Peer(model, slots=1)
    for number in range(ROUNDS):
        with ours:
            warm_up(ours.over_grpc)
            seconds["Layaway", "cold"].append(cold(ours.over_grpc, f"cold {number}"))
            ask = begin(ours.over_grpc, f"unload {number}")
            ours.stub.Unload(router_pb2.WorkerModelRequest(worker="cpu", model="m"))
            warm_up(ours.over_grpc)
            seconds["Layaway", "after an unload"].append(ours.over_grpc(ask).first_token_seconds)
            ask = begin(ours.over_grpc, f"restart {number}")
        with ours:
            warm_up(ours.over_grpc)
            seconds["Layaway", "after a restart"].append(ours.over_grpc(ask).first_token_seconds)

        with peer:
            warm_up(peer.over_http)
            seconds["llama-server", "cold"].append(cold(peer.over_http, f"cold {number}"))
            forgotten = begin(peer.over_http, f"forgotten {number}")
            ask = begin(peer.over_http, f"restart {number}")
            post(peer.port, "/slots/0?action=save", {"filename": "slot"}).read()
        with peer:
            warm_up(peer.over_http)
            first = peer.over_http(forgotten).first_token_seconds
            seconds["llama-server", "after a restart"].append(first)
            post(peer.port, "/slots/0?action=restore", {"filename": "slot"}).read()
            first = peer.over_http(ask).first_token_seconds
            seconds["llama-server", "after the client saved and restored its slot"].append(first)

    median = {key: statistics.median(values) for key, values in seconds.items()}
    rows = [
        [server, case, value * 1000, f"{median[server, 'cold'] / value:.1f}x"]
        for (server, case), value in median.items()
    ]
    header = ["Server", "Case", "First token, ms", "Sooner than cold"]
    print_table(f"A conversation's next turn, {model.name}", header, rows)
