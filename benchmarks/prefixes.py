"""Eight requests at once behind one system prompt of 800 tokens."""

from functools import partial

from benchmarks.harness import medians, model_path, print_table
from benchmarks.servers import Ask, Client, Layaway, Peer, at_once, turn
from benchmarks.texts import TOPICS, handbook

REQUESTS = 8
ROUNDS = 3
RULES = 56


def burst(client: Client, question: str, number: int) -> float:
    params = {"max_tokens": 16, "ignore_eos": True, "temperature": 0}
    system = turn("system", handbook(number, RULES))
    asks = [Ask([system, turn("user", question % topic)], params) for topic in TOPICS[:REQUESTS]]
    answers, seconds = at_once(client, asks)
    assert 800 <= answers[0].prompt_tokens < 880, answers[0].prompt_tokens
    return seconds


def main() -> None:
    model, warm = model_path(), {}
    with (
        Layaway(model, REQUESTS) as ours,
        Peer(model, REQUESTS, unified=False) as split,
        Peer(model, REQUESTS, unified=True) as unified,
    ):
        clients = {"ours": ours.over_grpc, "split": split.over_http, "unified": unified.over_http}
        for client in clients.values():
            client(Ask([turn("user", "Hello")], {"max_tokens": 8}))

        def cold_then_warm(name: str, number: int) -> float:
            seconds = burst(clients[name], "Who handles %s?", number)
            warm[name, number] = burst(clients[name], "Is there a rule on %s?", number)
            return seconds

        cold = medians({name: partial(cold_then_warm, name) for name in clients}, ROUNDS)
    warm = medians({name: lambda number, name=name: warm[name, number] for name in clients}, ROUNDS)
    rows = []
    for case, seconds in {"Cold": cold, "Every cache warm": warm}.items():
        peer = min(seconds["split"], seconds["unified"])
        rows.append([case, peer, seconds["ours"], f"{peer / seconds['ours']:.2f}x"])
    header = ["Case", "llama-server", "Layaway", "Ratio"]
    print_table(f"Seconds for {REQUESTS} replies of 16 tokens, {model.name}", header, rows)
