"""A day in small: 16 conversations of 3 turns on 4 slots, under two shared system prompts.

Each has a question, then an order to extract as JSON or a notice to edit, then a question.
"""

from functools import partial

from benchmarks.harness import medians, model_path, print_table
from benchmarks.servers import Ask, Client, Layaway, Peer, at_once, resident_bytes, turn
from benchmarks.texts import ORDER_SCHEMA, TOPICS, edit, handbook, order

SLOTS = 4
CONVERSATIONS = 16


def converse(client: Client, number: int, index: int) -> int:
    """Returns the tokens written."""
    seed = (number, index)
    task = (edit(seed), 110, None) if index % 4 == 3 else (order(seed), 80, ORDER_SCHEMA)
    script = [(f"Is there a rule about {TOPICS[index]}?", 24, None), task, ("Why?", 24, None)]
    messages, written = [turn("system", handbook((number, index % 2), 36))], 0
    for text, limit, schema in script:
        messages.append(turn("user", text))
        # Free text runs to its limit, so that both servers write as much.
        params = {"temperature": 0, "max_tokens": limit, "ignore_eos": schema is None}
        answer = client(Ask(messages, params, schema))
        messages.append(turn("assistant", answer.text))
        written += answer.tokens
    return written


def main() -> None:
    model, written = model_path(), {}

    def day(name: str, client: Client, number: int) -> float:
        tokens, seconds = at_once(partial(converse, client, number), range(CONVERSATIONS))
        written[name] = sum(tokens)
        return seconds

    with (
        Layaway(model, SLOTS) as ours,
        Peer(model, SLOTS, unified=False) as split,
        Peer(model, SLOTS, unified=True) as unified,
    ):
        servers = {
            "Layaway": ours,
            "llama-server, split KV": split,
            "llama-server, unified": unified,
        }
        for server in servers.values():
            server.over_http(Ask([turn("user", "Hello")], {"max_tokens": 8}))
        seconds = medians(
            {name: partial(day, name, each.over_http) for name, each in servers.items()}
        )
        memory = {name: resident_bytes(each.pid) / 2**20 for name, each in servers.items()}
    rows = [
        [
            name,
            seconds[name],
            f"{seconds[name] / seconds['Layaway']:.2f}x",
            written[name],
            memory[name],
        ]
        for name in servers
    ]
    header = ["Server", "Seconds", "Times ours", "Tokens written", "Memory after, MiB"]
    print_table(f"{CONVERSATIONS} conversations over HTTP, {model.name}", header, rows)
