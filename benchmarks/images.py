"""The first answer about a picture beside llama-server, and what it does to another stream."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise

from benchmarks.harness import medians, print_table
from benchmarks.servers import Ask, Client, Layaway, Peer, post, turn
from layaway.worker.models import fetch, fetch_projector
from tests.support.pictures import data_url, shape

SOURCE = "HuggingFaceTB/SmolVLM-256M-Instruct"


def first_token_seconds(client: Client, number: int) -> float:
    """Each number is another picture, of five tiles."""
    picture = data_url(shape((255, number, 0), "circle"))
    content = [
        {"type": "image_url", "image_url": {"url": picture}},
        {"type": "text", "text": "What shape is this?"},
    ]
    answer = client(Ask([turn("user", content)], {"temperature": 0, "max_tokens": 8}))
    assert answer.prompt_tokens > 5 * 64
    return answer.first_token_seconds


def longest_pause(port: int, client: Client) -> float:
    """Between two tokens of a reply that is streaming while a new picture is answered."""
    body = {"prompt": "Once upon a time", "max_tokens": 1500, "ignore_eos": True, "stream": True}
    times, picture = [], None
    with ThreadPoolExecutor(1) as pool, post(port, "/v1/completions", body) as response:
        for line in response:
            if line.startswith(b"data: {"):
                times.append(time.perf_counter())
                picture = picture or pool.submit(first_token_seconds, client, 200)
                if picture.done():
                    break
    picture.result()
    return max(later - earlier for earlier, later in pairwise(times))


def main() -> None:
    model = fetch(SOURCE, may_install=True)
    projector = fetch_projector(None, model, may_install=True).path
    with Layaway(SOURCE, 4) as ours, Peer(model.path, 4, projector=str(projector)) as peer:
        servers = {"llama-server": (peer.port, peer), "Layaway": (ours.http_port, ours)}
        for _, server in servers.values():
            server.over_http(Ask([turn("user", "Hello")], {"max_tokens": 8}))
        seconds = medians(
            {name: partial(first_token_seconds, it.over_http) for name, (_, it) in servers.items()}
        )
        rows = [
            [name, seconds[name], longest_pause(port, server.over_http)]
            for name, (port, server) in servers.items()
        ]
    header = ["", "To the first token", "Another stream's longest pause"]
    print_table("Seconds, for a new picture, SmolVLM-256M at Q8_0", header, rows)
