"""Layaway and its peer, started alike and asked alike."""

import http.client
import json
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from layaway.shared.cores import core_budget
from layaway.v1 import generation_pb2 as pb
from tests.support.stack import ROOT, Process, free_ports, wait_until


@dataclass(frozen=True)
class Ask:
    messages: Sequence[dict]
    params: dict = field(default_factory=dict)
    """Fields that have the same name in `Params` and in both servers' JSON."""
    schema: dict | None = None


@dataclass(frozen=True)
class Answer:
    text: str
    tokens: int
    prompt_tokens: int
    first_token_seconds: float
    seconds: float

    @property
    def decoding_rate(self) -> float:
        return (self.tokens - 1) / (self.seconds - self.first_token_seconds)


Client = Callable[[Ask], Answer]


def turn(role: str, content: str) -> dict:
    return {"role": role, "content": content}


def at_once(work: Callable, items: Sequence) -> tuple[list, float]:
    """The results, and the seconds until the last."""
    with ThreadPoolExecutor(len(items)) as pool:
        began = time.perf_counter()
        return list(pool.map(work, items)), time.perf_counter() - began


def post(port: int, path: str, body: dict) -> http.client.HTTPResponse:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=600)
    headers = {"content-type": "application/json", "connection": "close"}
    connection.request("POST", path, json.dumps(body), headers)
    response = connection.getresponse()
    assert response.status == 200, response.read()
    return response


def ask_over_http(port: int, ask: Ask) -> Answer:
    body = {"model": "m", "messages": ask.messages, "stream": True, **ask.params}
    body["stream_options"] = {"include_usage": True}
    if ask.schema:
        schema = {"name": "answer", "schema": ask.schema}
        body["response_format"] = {"type": "json_schema", "json_schema": schema}
    began, first, pieces = time.perf_counter(), None, []
    with closing(post(port, "/v1/chat/completions", body)) as response:
        for line in response:
            if line.startswith(b"data: {"):
                event = json.loads(line[6:])
                if event["choices"] and (piece := event["choices"][0]["delta"].get("content")):
                    first = first or time.perf_counter()
                    pieces.append(piece)
    ended, usage = time.perf_counter(), event["usage"]
    counts = usage["completion_tokens"], usage["prompt_tokens"]
    return Answer("".join(pieces), *counts, (first or ended) - began, ended - began)


def resident_bytes(pid: int) -> int:
    """Of a process and its children, with pages that they share counted once."""
    parent = psutil.Process(pid)
    return sum(each.memory_full_info().pss for each in (parent, *parent.children(recursive=True)))


class Layaway(Process):
    """`layaway serve` with one worker on every core."""

    def __init__(self, model: Path, slots: int, ctx: int | None = 2048, **settings) -> None:
        self._folder = tempfile.TemporaryDirectory()
        settings = {"slots": slots, "share_cores": False, "device": ["cpu"]} | settings
        settings |= {"ctx": ctx} if ctx else {}
        super().__init__(self._folder.name, "serve", f"m={model}", **settings)

    def over_http(self, ask: Ask) -> Answer:
        return ask_over_http(self.http_port, ask)

    def over_grpc(self, ask: Ask) -> Answer:
        constraint = {"json_schema": json.dumps(ask.schema)} if ask.schema else None
        request = pb.GenerateRequest(
            messages=ask.messages, params=ask.params, constraint=constraint
        )
        began, first = time.perf_counter(), None
        for event in self.stub.Generate(request):
            if not first and event.HasField("token"):
                first = time.perf_counter()
        ended, usage = time.perf_counter(), event.result.usage
        counts = usage.completion_tokens, usage.prompt_tokens
        return Answer(event.result.text, *counts, first - began, ended - began)


class Peer:
    """llama-server with its caches on. Benchmarks try both KV layouts and keep its better."""

    def __init__(
        self,
        model: Path,
        slots: int,
        ctx: int = 2048,
        unified=False,
        ngram=None,
        keep_idle=False,
        **overrides,
    ) -> None:
        """Without `keep_idle`, a unified cache is cleared of idle slots as each request starts."""
        self._folder = tempfile.TemporaryDirectory()
        (self.port,) = free_ports(1)
        self._settings = {
            "model": str(model),
            "port": self.port,
            "threads": core_budget(),
            "slots": slots,
            "ctx": ctx,
            "unified": unified,
            "ngram": ngram,
            "keep_idle": keep_idle,
            "slot_folder": f"{self._folder.name}/",
            "embedding": False,
            "projector": "",
            "pooling": None,
        } | overrides
        self.url = f"http://127.0.0.1:{self.port}"

    def __enter__(self):
        command = [sys.executable, "-m", "benchmarks.peer", json.dumps(self._settings)]
        quiet = subprocess.DEVNULL
        self._popen = subprocess.Popen(command, cwd=ROOT, stdout=quiet, stderr=quiet)
        self.pid = self._popen.pid
        wait_until(self._ready, what="llama-server")
        return self

    def __exit__(self, *error) -> None:
        self._popen.send_signal(signal.SIGKILL)
        self._popen.wait()

    def over_http(self, ask: Ask) -> Answer:
        return ask_over_http(self.port, ask)

    def _ready(self) -> bool:
        assert self._popen.poll() is None, "llama-server exited"
        with (
            suppress(OSError),
            closing(http.client.HTTPConnection("127.0.0.1", self.port)) as probe,
        ):
            probe.request("GET", "/health")
            return probe.getresponse().status == 200
        return False
