"""From the command to the first token, and the memory held then. The model is in the page cache."""

import time
from functools import partial

from benchmarks.harness import medians, model_path, print_table
from benchmarks.servers import Ask, Layaway, Peer, resident_bytes, turn


def main() -> None:
    model, memory = model_path(), {}
    servers = {"Layaway": Layaway(model, slots=4), "llama-server": Peer(model, slots=4)}

    def start(name: str, number: int) -> float:
        began = time.perf_counter()
        with servers[name] as server:
            server.over_http(Ask([turn("user", f"Count to {number}.")], {"max_tokens": 1}))
            seconds = time.perf_counter() - began
            memory[name] = resident_bytes(server.pid) / 2**20
        return seconds

    seconds = medians({name: partial(start, name) for name in servers})
    rows = [[name, seconds[name], memory[name]] for name in servers]
    header = ["Server", "Seconds to the first token", "Memory, MiB"]
    print_table(f"Starting, {model.name}, 4 slots of 2,048 tokens", header, rows)
