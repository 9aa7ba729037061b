"""How soon a tool call finishes, once the prompt that lists the tools is cached."""

import json
import statistics
import time
from contextlib import closing

from benchmarks.harness import print_table
from benchmarks.servers import Layaway, Peer, post, turn
from tests.support.tool_prompts import PROMPTS, TOOLS, ToolPrompt

GRANITE = "ibm-granite/granite-4.0-350m"
ROUNDS = 3
WARM_UP = next(prompt for prompt in PROMPTS if len(prompt.calls) > 1)
WITH_ONE_CALL = [prompt for prompt in PROMPTS if len(prompt.calls) == 1]


def call(port: int, prompt: ToolPrompt) -> float | None:
    """Seconds until the whole reply has come, or None if the model didn't make the right calls."""
    body = {"model": "m", "messages": [turn("user", prompt.question)], "tools": TOOLS}
    began = time.perf_counter()
    with closing(post(port, "/v1/chat/completions", body | {"temperature": 0})) as response:
        reply = json.load(response)
    seconds, usage = time.perf_counter() - began, reply["usage"]
    calls = reply["choices"][0]["message"].get("tool_calls", ())
    made = [each["function"]["name"] for each in calls]
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    assert prompt is WARM_UP or cached > 0.85 * usage["prompt_tokens"], usage
    return seconds if made == [name for name, _ in prompt.calls] else None


def one_round(ports: dict[str, int], number: int) -> dict[str, float]:
    """Each round has its own questions, so that only the tools are ever in a cache.

    Where the model is in doubt, rounding decides whether it calls. A question counts only if it
    does so on both servers.
    """
    timed = []
    for prompt in WITH_ONE_CALL[number::ROUNDS]:
        seconds = {name: call(port, prompt) for name, port in ports.items()}
        if missed := [name for name in ports if seconds[name] is None]:
            print(f"Left out, with no right call from {' or '.join(missed)}: {prompt.question}")
        else:
            timed.append(seconds)
    return {name: statistics.fmean(each[name] for each in timed) for name in ports}


def main() -> None:
    from layaway.worker.models import fetch

    model = fetch(GRANITE, may_install=True).path
    with Layaway(model, slots=1) as server, Peer(model, slots=1) as peer:
        ports = {"llama-server": peer.port, "Layaway": server.http_port}
        for port in ports.values():
            call(port, WARM_UP)
        rounds = [one_round(ports, number) for number in range(ROUNDS)]
    row = ["One call, seconds", *(statistics.median(it[name] for it in rounds) for name in ports)]
    header = ["Task", "llama-server", "Layaway", "Ratio"]
    print_table(f"Five tools, {model.name}", header, [[*row, f"{row[1] / row[2]:.2f}x"]])
