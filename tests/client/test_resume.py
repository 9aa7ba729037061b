"""A reply outlives its router."""

import signal
import socket
import struct
import subprocess
import threading
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import pytest

from layaway.client import AsyncClient, Cancelled, Client, Unavailable, blocking
from tests.support.calls import greedy
from tests.support.holds import held
from tests.support.routing import status, worker
from tests.support.scripted import scripted
from tests.support.slow_link import SlowLink
from tests.support.stack import LAYAWAY, Process, free_ports, wait_until
from tests.support.vocabulary import HERMES

CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Paris, in France"}}\n</tool_call>'
WEATHER = {"name": "weather", "parameters": {"properties": {"city": {"type": "string"}}}}
LONG = {"max_tokens": 60, "ignore_eos": True, "speculation": False}


@pytest.fixture(scope="module")
def routers(tmp_path_factory):
    """Two, over two workers. The template prints the time, so a resumed reply needs that too."""
    folder = tmp_path_factory.mktemp("resume")
    template = {"chat_template": "{{ strftime_now('%c %f') }}" + HERMES}
    models = {"m": scripted(step_seconds=0.005, settings=template)}
    workers = [worker(folder, name, models, preload=True) for name in "ab"]
    addresses = [each.address for each in workers]
    both = [Process(folder, "router", worker=addresses) for _ in range(2)]
    with ExitStack() as stack:
        for group in (workers, both):
            for each in group:
                stack.callback(each.start(wait=False).stop, 9)
            for each in group:
                wait_until(each._ready)
        # Until a worker has written a few dozen tokens, one late step makes it look slow.
        for each in workers:
            each.stub.GenerateOnce(greedy(max_tokens=50, speculation=False))
        yield both


@pytest.fixture
def first(routers):
    """The way to the first router, which can be cut."""
    with SlowLink(routers[0].grpc_port, 1e9) as link:
        yield link


@pytest.fixture
def read():
    """Reads a stream, and calls `cut` once three ids have come. The reply can't end before that."""

    def read(stream, cut):
        tokens, rest = [], iter(stream)
        while sum(len(token.ids) for token in tokens) < 3:
            tokens.append(next(rest))
        cut()
        release()
        return [*tokens, *rest]

    with held(tokens=20) as release:
        yield read


@pytest.mark.parametrize(
    ("prompt", "options"),
    [
        ("Hello", LONG | {"temperature": 30, "logprobs": True}),
        (f"say({CALL})", {"tools": [WEATHER], "speculation": False}),
    ],
)
def test_another_router_finishes_the_same_reply_on_the_same_worker(
    routers, first, read, prompt, options
):
    with Client([first.address, routers[1].address]) as client:
        stream = client.stream(prompt, **options)
        began_on = []
        tokens = read(stream, lambda: (began_on.append(stream.route.worker), first.cut()))
        reply = stream.reply
        whole = client.generate(prompt, seed=reply.seed, time=reply.time, **options)
    assert 0 < reply.timings.attempts[0].generated_tokens < len(whole.ids)
    assert [each for token in tokens for each in token.ids] == whole.ids
    assert "".join(token.text for token in tokens) == whole.text
    assert (reply.tool_calls, reply.logprobs) == (whole.tool_calls, whole.logprobs)
    assert [reply.route.worker] == began_on
    assert reply.usage.reused_tokens >= reply.usage.prompt_tokens - 1


async def test_the_async_client_resumes_too(routers, first):
    async with AsyncClient(f"{first.address}, {routers[1].address}") as client:
        ids = []
        with held() as release:
            async with client.stream("Hello", **LONG) as stream:
                async for token in stream:
                    ids += token.ids
                    first.cut()
                    release()
        assert ids == stream.reply.ids
        assert stream.reply.timings.attempts[0].generated_tokens < 60
        assert (await client.status()).http_port == routers[1].http_port


@contextmanager
def name_server(*addresses):
    """Gives these IPv4 addresses for any name. Yields its port."""

    def answer():
        while (received := server.recvfrom(512))[0]:
            query, asker = received
            end = query.index(b"\0", 12) + 5
            asks_for_ipv4 = query[end - 4 : end - 2] == b"\0\1"
            found = [socket.inet_aton(each) for each in addresses if asks_for_ipv4]
            header = query[:2] + struct.pack(">5H", 0x8180, 1, len(found), 0, 0)
            records = (struct.pack(">3HIH", 0xC00C, 1, 1, 0, 4) + each for each in found)
            server.sendto(header + query[12:end] + b"".join(records), asker)

    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind(("127.0.0.1", 0))
        answering = threading.Thread(target=answer)
        answering.start()
        try:
            yield server.getsockname()[1]
        finally:
            server.sendto(b"", server.getsockname())
            answering.join()


def test_the_routers_behind_one_dns_name_stand_in_for_each_other(routers, read, monkeypatch):
    monkeypatch.setenv("no_grpc_proxy", "routers.test")
    (port,) = free_ports(1)
    with (
        SlowLink(routers[0].grpc_port, 1e9, ("127.0.0.1", port)) as one,
        SlowLink(routers[1].grpc_port, 1e9, ("127.0.0.2", port)) as other,
        name_server("127.0.0.1", "127.0.0.2") as dns,
        Client(f"dns://127.0.0.1:{dns}/routers.test:{port}") as client,
    ):
        tokens = read(client.stream("Hello", **LONG), lambda: (one if one.used else other).cut())
        assert one.used and other.used
    assert sum(len(token.ids) for token in tokens) == 60


def test_a_reply_waits_for_its_only_router_to_come_back(first, read):
    with Client(first.address.replace("127.0.0.1", "dns:localhost")) as client:
        stream = client.stream("Hello", **LONG)
        tokens = read(stream, lambda: (first.cut(), threading.Timer(0.3, first.mend).start()))
    assert sum(len(token.ids) for token in tokens) == 60


@pytest.mark.parametrize("bound", [{"resume_wait": 0.2}, {"timeout": 30, "resume_wait": 3600}])
def test_but_not_for_ever(first, read, monkeypatch, bound):
    """Only the client's waits move its clock."""
    waits = []
    monkeypatch.setattr("layaway.client.routers.monotonic", lambda: sum(waits))
    monkeypatch.setattr(blocking, "time", SimpleNamespace(sleep=waits.append))
    with Client(first.address, **bound) as client, pytest.raises(Unavailable, match="can't reach"):
        read(client.stream("Hello", **LONG), first.cut)
    assert 0 < sum(waits) < 30


def test_nor_for_ever_at_a_router_that_has_no_worker(first, read, tmp_path):
    """Its `worker_wait` counts towards `resume_wait`."""
    nowhere = [f"127.0.0.1:{port}" for port in free_ports(1)]
    empty = Process(tmp_path, "router", worker=nowhere, worker_wait=0.6)
    with empty, Client([first.address, empty.address], resume_wait=0.5) as client:
        with pytest.raises(Unavailable):
            read(client.stream("Hello", **LONG), first.cut)
        assert empty.metric("layaway_router_requests_total", outcome="unavailable") == 1


def test_a_reply_outlives_a_router_that_shuts_down_before_its_end(routers, read, tmp_path):
    workers = [each.address for each in status(routers[1]).workers]
    leaving = Process(tmp_path, "router", worker=workers, drain_timeout=0.1)
    with leaving, Client([leaving.address, routers[1].address]) as client:
        stream = client.stream("Hello", **LONG)
        tokens = read(stream, leaving.stop)
    assert sum(len(token.ids) for token in tokens) == 60
    assert stream.reply.timings.attempts[0].generated_tokens < 60


def test_a_reply_that_waits_to_resume_can_be_cancelled(first, read, monkeypatch):
    waits = []

    def wait_and_cancel(seconds):
        waits.append(seconds)
        stream.cancel()

    monkeypatch.setattr(blocking, "time", SimpleNamespace(sleep=wait_and_cancel))
    with Client(first.address) as client, pytest.raises(Cancelled):
        stream = client.stream("Hello", **LONG)
        read(stream, first.cut)
    assert len(waits) == 1


def test_any_call_passes_over_a_dead_address_and_none_waits_if_all_are(routers, monkeypatch):
    dead = [f"127.0.0.1:{port}" for port in free_ports(2)]
    with Client([*dead, routers[0].address]) as client:
        assert client.models()
    waits = []
    monkeypatch.setattr(blocking, "time", SimpleNamespace(sleep=waits.append))
    with Client(dead) as client, pytest.raises(Unavailable, match=" or ".join(dead)):
        client.generate("Hello")
    assert not any(waits)


def test_chat_outlives_a_killed_router(routers):
    story = "Once upon a time " + " ".join(map(str, range(80)))
    addresses = ",".join(router.address for router in routers)
    command = [LAYAWAY, "chat", f"say({story})", "--address", addresses, "--quiet"]
    with held(tokens=20) as release, subprocess.Popen(command, stdout=subprocess.PIPE) as chat:
        opening = chat.stdout.read(4)
        routers[0].stop(signal.SIGKILL)
        release()
        assert (opening + chat.stdout.read()).decode() == story + "\n"
    assert chat.returncode == 0
    routers[0].start()
