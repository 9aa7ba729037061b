"""Machines on a network that a test can break. Each is a network namespace.

    with Network() as network:
        near, far = network.machine(), network.machine()
        worker = far.process(folder, "worker", models=models)
        router = near.process(folder, "router", worker=[far.address_of(worker)])
        with worker, router, network.black_hole(near, far):
            ...

Every machine has a veth link to one hub, which routes between them and nowhere else. The namespaces
have no names and need no root, so tests can run side by side and leave nothing behind.
"""

import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.support.stack import Process

_FORWARDER = Path(__file__).with_name("port_forward.py")
_HOLD = ["sh", "-c", "echo made && exec cat"]
_NEEDED = """
ip link add name one type veth peer name two
tc qdisc add dev one root tbf rate 2mbit burst 16k latency 1s
ip rule add from 10.0.0.1 blackhole
echo 1 > /proc/sys/net/ipv4/ip_forward
"""


def skip_without_namespaces():
    trial = ["sh", "-c", 'unshare --map-root-user --net sh -ec "$0"', _NEEDED]
    if (done := subprocess.run(trial, capture_output=True, text=True)).returncode:
        pytest.skip(f"needs user and network namespaces, and iproute2: {done.stderr.strip()}")


class _Namespace:
    """It lasts as long as a process of its own, which ends with the test's."""

    def __init__(self, stack, unshare):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        holder = stack.enter_context(subprocess.Popen([*unshare, *_HOLD], **pipes))
        assert holder.stdout.readline(), "the namespace wasn't made"
        self.pid = holder.pid
        self.enter = [
            "nsenter",
            f"--target={self.pid}",
            "--user",
            "--net",
            "--preserve-credentials",
        ]
        """Put this before a command to run it here."""

    def shell(self, *lines):
        command = [*self.enter, "sh", "-ec", "\n".join(lines)]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


class Machine(_Namespace):
    def __init__(self, stack, hub, number):
        super().__init__(stack, [*hub.enter, "unshare", "--net"])
        self._stack = stack
        self.ip, gateway = f"10.77.{number}.2", f"10.77.{number}.1"
        self.hub_port = f"port{number}"
        hub.shell(
            f"ip link add name {self.hub_port} type veth peer name eth0 netns {self.pid}",
            f"ip address add {gateway}/24 dev {self.hub_port}",
            f"ip link set {self.hub_port} up",
        )
        self.shell(
            f"ip address add {self.ip}/24 dev eth0",
            "ip link set lo up",
            "ip link set eth0 up",
            f"ip route add default via {gateway}",
        )

    def process(self, folder, command, *arguments, **settings):
        """A `Process` that runs here. No fault keeps the test from its ports, on loopback."""
        with ExitStack() as opened:
            listeners = [opened.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in "gh"]
            ports = [each.getsockname()[1] for each in listeners]
            descriptors = [each.fileno() for each in listeners]
            forward = [*self.enter, sys.executable, "-IS", _FORWARDER, *map(str, descriptors)]
            forwarder = subprocess.Popen(forward, stdin=subprocess.PIPE, pass_fds=descriptors)
            self._stack.enter_context(forwarder)
        settings = {"host": "0.0.0.0"} | settings
        process = Process(folder, command, *arguments, ports=ports, **settings)
        process.launcher = self.enter
        return process

    def address_of(self, process):
        """Where other machines find a process that runs here."""
        return f"{self.ip}:{process.grpc_port}"

    @property
    def received_bytes(self):
        lines = Path(f"/proc/{self.pid}/net/dev").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if "eth0:" in line)


class Network(ExitStack):
    """Each fault is a context manager, and is mended when its block ends."""

    def __enter__(self):
        skip_without_namespaces()
        self._machines = 0
        self._hub = _Namespace(self, ["unshare", "--map-root-user", "--net"])
        self._hub.shell("echo 1 > /proc/sys/net/ipv4/ip_forward")
        return self

    def machine(self):
        self._machines += 1
        return Machine(self, self._hub, self._machines)

    def partition(self, one, other):
        """No packet passes between them, and the sender is told that there is no route."""
        return self._rules("unreachable", (one, other), (other, one))

    def black_hole(self, one, other):
        """Packets between them vanish without a word."""
        return self._rules("blackhole", (one, other), (other, one))

    def one_way_black_hole(self, sender, receiver):
        return self._rules("blackhole", (sender, receiver))

    @contextmanager
    def slow_link(self, machine, rate="2mbit"):
        """All of its connections share one queue in each direction, as behind a cheap modem."""
        ends = ((machine, "eth0"), (self._hub, machine.hub_port))
        with ExitStack() as mend:
            for namespace, link in ends:
                namespace.shell(
                    f"tc qdisc add dev {link} root tbf rate {rate} burst 16k latency 300ms"
                )
                mend.callback(namespace.shell, f"tc qdisc del dev {link} root")
            yield

    @contextmanager
    def _rules(self, action, *directions):
        rules = [f"from {sender.ip} to {receiver.ip} {action}" for sender, receiver in directions]
        self._hub.shell(*(f"ip rule add {rule}" for rule in rules))
        try:
            yield
        finally:
            self._hub.shell(*(f"ip rule del {rule}" for rule in rules))
