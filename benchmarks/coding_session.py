"""A coding agent's session on Granite, beside llama-server: 12 turns of calls, results and edits.

The model writes every call itself, greedily, and both servers must write the same ones.
"""

import json
import time
from contextlib import closing

from benchmarks.agent_script import SYSTEM, TOOLS, TURNS, Turn
from benchmarks.harness import print_table
from benchmarks.servers import Layaway, Peer, post, turn

GRANITE = "ibm-granite/granite-4.0-350m"
CONTEXT = 8192
OPTIONS = {"tools": TOOLS, "parallel_tool_calls": False, "temperature": 0, "max_tokens": 300}


class Agent:
    def __init__(self, port: int) -> None:
        self._port = port
        self._messages = [turn("system", SYSTEM)]
        self.seconds: list[float] = []
        self.usages: list[dict] = []
        self.calls: list[dict] = []

    def take(self, step: Turn) -> None:
        self._messages.append(turn("user", step.instruction))
        body = {"model": "m", "messages": self._messages, **OPTIONS}
        began = time.perf_counter()
        with closing(post(self._port, "/v1/chat/completions", body)) as sent:
            reply = json.load(sent)
        self.seconds.append(time.perf_counter() - began)
        self.usages.append(reply["usage"])

        message = reply["choices"][0]["message"]
        calls = message.get("tool_calls") or []
        assert [call["function"]["name"] for call in calls] == [step.tool], message
        self.calls.append(json.loads(calls[0]["function"]["arguments"]))
        result = {"role": "tool", "tool_call_id": calls[0]["id"], "content": step.result}
        self._messages += [message, result]


def main() -> None:
    from layaway.worker.models import fetch

    model = fetch(GRANITE, may_install=True).path
    with (
        Layaway(model, slots=1, ctx=CONTEXT) as server,
        Peer(model, slots=1, ctx=CONTEXT) as plain,
        Peer(model, slots=1, ctx=CONTEXT, ngram="NGRAM_SIMPLE") as drafting,
    ):
        ports = {
            "llama-server": plain.port,
            "llama-server with n-gram drafts": drafting.port,
            "Layaway": server.http_port,
        }
        for port in ports.values():
            hello = {"model": "m", "messages": [turn("user", "Hello")], "max_tokens": 8}
            post(port, "/v1/chat/completions", hello).read()
        agents = {name: Agent(port) for name, port in ports.items()}
        # They alternate at every turn, so the machine's drift hits all alike.
        for number, step in enumerate(TURNS):
            for agent in list(agents.values())[:: -1 if number % 2 else 1]:
                agent.take(step)
    ours = sum(agents["Layaway"].seconds)
    rows = [
        [
            name,
            agent.usages[-1]["prompt_tokens"],
            sum(usage["completion_tokens"] for usage in agent.usages),
            agent.seconds[0],
            sum(agent.seconds[1:]),
            sum(agent.seconds),
            f"{sum(agent.seconds) / ours:.2f}x",
        ]
        for name, agent in agents.items()
    ]
    header = ["Server", "Last prompt", "Tokens written", "First turn, s", "The rest, s", "All, s"]
    print_table(f"A coding session of {len(TURNS)} turns, {model.name}", [*header, "Ratio"], rows)
    for written in zip(*(agent.calls for agent in agents.values()), strict=True):
        assert written.count(written[0]) == len(written), written
