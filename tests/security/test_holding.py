"""What one caller can hold: open calls, memory, and time on the event loop."""

import asyncio
import json
import os
import queue
import struct
import sys
import threading
from functools import partial

import grpc
import pytest

from layaway.router.api.llama_server.routes import TokenizeBody
from layaway.shared import limits
from layaway.shared.runtime.auth import PublicGate
from layaway.shared.runtime.interceptor import Interceptor
from layaway.shared.settings.server import ServerSettings
from layaway.v1 import generation_pb2 as pb
from tests.support.allocations import allocated_bytes
from tests.support.calls import greedy, refused, reply, restore, save
from tests.support.keyed import OTHER_USER, USER, As, bearer, http
from tests.support.scripted import scripted
from tests.support.stack import ROOT, Process, wait_until

START = struct.pack("<8sIIQQ", b"LAYAWAY\0", 1, 200, 1, 4) + b'{"fing'


def test_one_keys_stalled_uploads_leave_room_for_another_keys(fleet):
    user, other = As(USER, fleet.router), As(OTHER_USER, fleet.router)
    streams = [queue.SimpleQueue() for _ in range(limits.UPLOADS_PER_KEY + 8)]
    for stream in streams:
        stream.put(pb.RestoreStateRequest(model="script", data=START))
    upload = fleet.router.stub.RestoreState.future
    calls = [upload(iter(stream.get, None), metadata=bearer(USER)) for stream in streams]
    try:
        wait_until(lambda: sum(call.done() for call in calls) == 8)
        with refused("RESOURCE_EXHAUSTED", limits.UPLOADS_PER_KEY, "this key"):
            next(call for call in calls if call.done()).result()
        reply(other, model="script", session="s")
        assert restore(other, "script", save(other, "script", "s")).tokens
    finally:
        for stream in streams:
            stream.put(None)
    wait_until(lambda: all(call.done() for call in calls))
    reply(user, model="script", session="s")
    assert restore(user, "script", save(user, "script", "s")).tokens


async def test_an_upload_that_goes_quiet_is_ended(monkeypatch):
    sent = asyncio.Event()

    async def count(parts, _):
        await sent.wait()
        return pb.RestoreStateResponse(tokens=len([part async for part in parts]))

    monkeypatch.setattr(limits, "UPLOAD_IDLE_SECONDS", 0.05)
    interceptor = Interceptor(PublicGate(ServerSettings()), max_streams=8)
    server = grpc.aio.server(interceptors=[interceptor])
    handler = grpc.stream_unary_rpc_method_handler(count, pb.RestoreStateRequest.FromString)
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("s", {"Up": handler})])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    try:
        async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel:
            call = channel.stream_unary("/s/Up")(timeout=30)
            await call.write(pb.RestoreStateRequest(data=START).SerializeToString())
            sent.set()
            with refused("DEADLINE_EXCEEDED", "next part"):
                await call
        await asyncio.wait_for(interceptor.idle.wait(), 30)
    finally:
        await server.stop(0)


@pytest.fixture(scope="module")
def uncollected(tmp_path_factory):
    """A router and a worker that never collect cycles."""
    folder = tmp_path_factory.mktemp("uncollected")
    (folder / "sitecustomize.py").write_text(
        "import gc, tests.support.allocations as it; gc.disable(); it.report_allocations()"
    )
    env = {"PYTHONPATH": f"{folder}{os.pathsep}{ROOT}"}
    with (
        Process(folder, "worker", models={"m": scripted()}, env=env) as worker,
        Process(folder, "router", worker=[worker.address], env=env) as router,
    ):
        yield router, worker


def check_freed(processes, send, times, limit):
    """After so many calls of `send`, each process holds less than `limit` more bytes."""

    def allocated_after(calls):
        for _ in range(calls):
            send()
        reply(processes[0].stub, max_tokens=1)
        return [allocated_bytes(each.pid) for each in processes]

    def is_freed(after):
        return all(late - early < limit for early, late in zip(before, after, strict=True))

    before = allocated_after(2)
    allocated_after(times)
    # The last call's data may still be arriving.
    wait_until(lambda: is_freed(allocated_after(0)), what="the memory to be freed")


def over_grpc(rpc, **fields):
    def send(router, text):
        with refused("INVALID_ARGUMENT"):
            list(getattr(router.stub, rpc)(greedy(text, **fields)))

    return send


def in_a_batch(router, text):
    batch = pb.GenerateBatchRequest(requests=[greedy(text)])
    assert "context" in router.stub.GenerateBatch(batch).items[0].error.message


def over_http(**fields):
    def send(router, text):
        body = {"messages": [{"role": "user", "content": text}]} | fields
        assert http(router, "POST", "/v1/chat/completions", json=body).status_code == 400

    return send


REFUSALS = {
    "too long": over_grpc("Generate"),
    "by the worker": over_grpc("GenerateOnce", top_p=7),
    "by the router": over_grpc("Generate", stop=["a"] * (limits.STOPS + 1)),
    "in a batch": in_a_batch,
    "streamed over HTTP": over_http(stream=True),
    "two choices over HTTP": over_http(n=2),
    "a wrong field over HTTP": over_http(top_p="high"),
}


@pytest.mark.skipif(sys.platform != "linux", reason="asks glibc's allocator")
@pytest.mark.parametrize("case", REFUSALS)
def test_a_refused_request_is_freed_without_the_garbage_collector(uncollected, case):
    size, times = 4 << 20, 8
    send = partial(REFUSALS[case], uncollected[0], "a" * size)
    check_freed(uncollected, send, times, limit=size * times / 2)


async def test_the_event_loop_turns_while_a_long_list_in_an_unknown_field_is_parsed():
    """Each number is read by Python code, on another thread, so the GIL can change hands."""
    numbers, calls = 2 * limits.MESSAGE_FIELDS, []
    body = json.dumps({"content": "a\ud83d", "unknown": [1] * numbers}).encode()

    def profile(frame, event, _):
        if event == "call":
            calls.append(None)

    class Profiled(TokenizeBody):
        @classmethod
        def parse(cls, body):
            assert threading.current_thread() is not threading.main_thread()
            sys.setprofile(profile)
            try:
                return super().parse(body)
            finally:
                sys.setprofile(None)

    assert (await Profiled.load(body)).content == "a\ufffd"
    assert len(calls) >= numbers


def test_a_long_text_is_tokenized_whole_across_slices(fleet):
    text = "0123456789" * 7000
    body = {"model": "script", "content": text}

    def tokens(**fields):
        return http(fleet.router, "POST", "/tokenize", bearer(USER), json=body | fields).json()[
            "tokens"
        ]

    with_pieces = tokens(with_pieces=True)
    assert "".join(token["piece"] for token in with_pieces) == text
    assert [token["id"] for token in with_pieces] == tokens()
    assert tokens(content="", with_pieces=True) == []


@pytest.mark.skipif(sys.platform != "linux", reason="asks glibc's allocator")
def test_the_parts_of_a_refused_upload_are_freed(uncollected):
    router = uncollected[0].stub
    reply(router, session="s", max_tokens=1)
    state = save(router, "m", "s")
    head = state[:24] + struct.pack("<Q", 2 << 30) + state[32:]
    parts = [pb.RestoreStateRequest(data=data) for data in (head, *[bytes(1 << 20)] * 3)]

    def send():
        with refused("INVALID_ARGUMENT", "can't have a payload"):
            router.RestoreState(iter(parts))

    # A part is at risk only if it arrives with the refusal, as it does in about one upload of ten.
    check_freed(uncollected, send, times=400, limit=10 << 20)
    assert "Traceback" not in uncollected[0].log
