"""Real Layaway processes on free loopback ports."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path

import grpc
import httpx2
from prometheus_client.parser import text_string_to_metric_families

from layaway.v1 import worker_pb2_grpc

ROOT = Path(__file__).parents[2]
LAYAWAY = str(Path(sys.executable).with_name("layaway"))


def _ports():
    """Below those that the kernel hands out, and apart from those of the other test process.

    So nothing else takes a port between the check that it is free and a server's start.
    """
    process = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    ours = range(12_000 + process % 8, 32_000, 8)
    for port in islice(cycle(ours), os.getpid() * 97 % len(ours), None):
        with suppress(OSError):
            socket.create_server(("127.0.0.1", port)).close()
            yield port


_FREE_PORTS, _TAKING_PORTS = _ports(), threading.Lock()


def free_ports(count):
    with _TAKING_PORTS:
        return list(islice(_FREE_PORTS, count))


def wait_until(condition, timeout=60, what="the condition"):
    """Polls until `condition()` is true, and returns its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.02)
    return value


def toml(value):
    """A dict as a TOML document, with inline tables."""

    def inline(item):
        if isinstance(item, dict):
            return "{" + ", ".join(f"{json.dumps(k)} = {inline(v)}" for k, v in item.items()) + "}"
        if isinstance(item, list | tuple):
            return "[" + ", ".join(map(inline, item)) + "]"
        return json.dumps(item, default=str, ensure_ascii=False)

    return "".join(f"{key} = {inline(item)}\n" for key, item in value.items())


class Process:
    """`layaway COMMAND ARGUMENTS`, with `settings` as its configuration file.

    Use it as a context manager. Its state and log are in `folder`. It never downloads Laya, and
    its compute threads don't spin, unless the settings say otherwise.
    """

    def __init__(self, folder, command, *arguments, env=None, ports=None, **settings):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.grpc_port, self.http_port = ports or free_ports(2)
        self.address = f"127.0.0.1:{self.grpc_port}"
        self.url = f"http://127.0.0.1:{self.http_port}"
        self.log_path = self.folder / f"{command}-{self.grpc_port}.log"
        self.config = config = self.log_path.with_suffix(".toml")
        defaults = {"laya": "off", "share_cores": True, "state_dir": self.folder / "state"}
        self.settings = defaults
        self.configure(**settings)
        self.command = [LAYAWAY, command, *map(str, arguments), "--config", str(config)]
        self.command += ["--grpc-port", str(self.grpc_port), "--http-port", str(self.http_port)]
        self.env = {**os.environ, "PYTHONPATH": str(ROOT), **(env or {})}
        self.launcher = []
        """A command that runs this one, in the same process."""
        self.popen = None
        self.channel = None

    def configure(self, **changes):
        """Rewrites the configuration file, in one step. None takes a setting out."""
        self.settings = {k: v for k, v in (self.settings | changes).items() if v is not None}
        written = self.config.with_suffix(".new")
        written.write_text(toml(self.settings), encoding="utf-8")
        written.replace(self.config)

    def start(self, wait=True):
        command = [*self.launcher, *self.command]
        with self.log_path.open("ab") as log:
            self.popen = subprocess.Popen(
                command, env=self.env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        if wait:
            try:
                wait_until(self._ready, timeout=120, what=f"{self.command[1]} to be ready")
            except BaseException:
                self.stop(signal.SIGKILL)
                raise
        options = [("grpc.use_local_subchannel_pool", 1)]
        self.channel = grpc.insecure_channel(self.address, options)
        return self

    def _ready(self):
        assert self.popen.poll() is None, f"exited with {self.popen.returncode}:\n{self.log}"
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.http_port)) as probe:
            probe.sendall(b"GET /health HTTP/1.0\r\n\r\n")
            return b" 200 " in probe.recv(64)
        return False

    def stop(self, sig=signal.SIGTERM):
        """Returns the exit code."""
        if self.channel:
            self.channel.close()
        self.popen.send_signal(sig)
        try:
            return self.popen.wait(60)
        finally:
            self.popen.kill()

    def __enter__(self):
        return self.start()

    def __exit__(self, kind, error, traceback):
        self.stop(signal.SIGKILL if kind else signal.SIGTERM)
        if kind:
            print(self.log)

    @property
    def pid(self):
        return self.popen.pid

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    @property
    def stub(self):
        """A blocking stub of the service that this process runs."""
        if self.command[1] == "worker":
            return worker_pb2_grpc.WorkerServiceStub(self.channel)
        if self.command[1] == "scorer":
            from layaway.v1 import scorer_pb2_grpc

            return scorer_pb2_grpc.ScorerServiceStub(self.channel)
        from layaway.v1 import router_pb2_grpc

        return router_pb2_grpc.RouterServiceStub(self.channel)

    def metric(self, name, **labels):
        """The sum of the samples that have this name and these labels."""
        families = text_string_to_metric_families(httpx2.get(f"{self.url}/metrics").text)
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )
