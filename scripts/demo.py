"""Starts Layaway with two workers, streams a few prompts, and shows where each went and why."""

import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from rich.console import Console

from layaway.cli.services import DEFAULT_MODEL, find_devices
from layaway.cli.terminal import complain, printable
from layaway.client import Client, LayawayError, Message, Reply, Unavailable
from layaway.shared.cores import allowed_cores, core_budget
from layaway.v1.route_pb2 import Route

LAYAWAY = str(Path(sys.executable).with_name("layaway"))
MAX_TOKENS = 96

console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)


def main() -> None:
    model = sys.argv[1] if len(sys.argv) > 1 else DEFAULT_MODEL
    heading(f"Fetching {model}")
    if subprocess.run([LAYAWAY, "pull", model]).returncode:
        sys.exit(1)
    devices = choose_devices()
    heading(f"Starting a router over {' and '.join(devices)}; a worker starts when first picked")
    with serving(model, devices) as client:
        chat = [Message(role="user", content="What is the capital of France?")]
        chat.append(stream(client, chat).message)

        heading("While one worker writes code, another request arrives")
        overlap(
            client,
            "Write a Python function that checks whether a number is prime.",
            "Explain in a short paragraph why the sky is blue.",
        )

        heading("The first conversation goes on, and isn't computed again")
        stream(client, [*chat, Message(role="user", content="And of Italy?")])

    heading("Now run your own")
    console.print(f"{LAYAWAY} serve    then open http://127.0.0.1:8080, or run:\n{LAYAWAY} chat")


def choose_devices() -> list[str]:
    """Two real devices if there are two; otherwise the two halves of the cores."""
    found = [device.name for device in find_devices([])]
    cores = allowed_cores()[: core_budget()]
    if len(found) > 1 or len(cores) == 1:
        return found[:2]
    half = len(cores) // 2
    return [cpu_spec(cores[:half]), cpu_spec(cores[half:])]


def cpu_spec(cores: list[int]) -> str:
    if len(cores) > 1 and cores[-1] - cores[0] == len(cores) - 1:
        return f"cpu@{cores[0]}-{cores[-1]}"
    return "cpu@" + "+".join(map(str, cores))


@contextmanager
def serving(model: str, devices: list[str]) -> Iterator[Client]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory(prefix="layaway-demo-") as folder:
        command = [LAYAWAY, "serve", model, *(f"--device={device}" for device in devices)]
        command += [f"--grpc-port={port}", "--http-port=0", f"--state-dir={folder}"]
        # The built-in classifier is enough here, and spares a download of Laya's weights.
        command += ["--laya=off", "--log-level=warning", "--drain-timeout=5"]
        with subprocess.Popen(command) as server, Client(f"127.0.0.1:{port}") as client:
            try:
                wait_until_up(client, server)
                yield client
            finally:
                server.terminate()


def wait_until_up(client: Client, server: "subprocess.Popen[bytes]") -> None:
    """Also gives the scorer a moment to start: until it has, requests get no class."""
    chances = 30
    while server.poll() is None:
        with suppress(Unavailable):
            if client.route("Hello").request_class or not chances:
                return
            chances -= 1
        time.sleep(0.1)
    raise Unavailable("the server didn't start; its own error is above")


def stream(client: Client, chat: list[Message], started: threading.Event | None = None) -> Reply:
    console.print(f"\n> {chat[-1].content}", style="bold")
    with client.stream(chat, temperature=0, max_tokens=MAX_TOKENS) as tokens:
        for token in tokens:
            print(printable(token.text), end="", flush=True)
            if started:
                started.set()
    print()
    explain(tokens.reply)
    return tokens.reply


def overlap(client: Client, first: str, second: str) -> None:
    """The second is sent at the first's first token, and shown after its last."""
    started = threading.Event()

    def ask_second() -> Reply:
        started.wait()
        return client.generate(second, temperature=0, max_tokens=MAX_TOKENS)

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(ask_second)
        try:
            stream(client, [Message(role="user", content=first)], started)
        finally:
            started.set()
        console.print(f"\n> {second}", style="bold")
        print(printable(other.result().text))
        explain(other.result())


def explain(reply: Reply) -> None:
    route, usage = reply.route, reply.usage
    console.print(f"  ran on {route.worker}: {route.reason}", style="cyan")
    facts = [
        f"class {route.request_class or 'unknown'}",
        f"{usage.completion_tokens} tokens of at most {MAX_TOKENS}",
        f"{usage.reused_tokens} of {usage.prompt_tokens} prompt tokens reused",
        f"predicted {predictions(route)}",
    ]
    console.print(f"  {'; '.join(facts)}", style="dim")


def predictions(route: Route) -> str:
    able = [candidate for candidate in route.candidates if not candidate.excluded]
    return ", ".join(f"{each.finish_seconds:.2f} s on {each.worker}" for each in able)


def heading(text: str) -> None:
    console.print(f"\n== {text}", style="bold magenta")


if __name__ == "__main__":
    try:
        main()
    except LayawayError as error:
        complain(str(error))
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)
