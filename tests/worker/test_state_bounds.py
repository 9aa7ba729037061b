"""What an upload may hold, what clearing guarantees, and whose files are whose."""

import queue
import signal
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from layaway.v1 import generation_pb2 as pb
from layaway.worker.kv_cache import disk, serialization
from layaway.worker.kv_cache.store import StateStore
from layaway.worker.kv_cache.upload import StateUpload
from tests.support import ggufs
from tests.support.calls import (
    first_token,
    greedy,
    model_status,
    named,
    refused,
    reply,
    restore,
    save,
)
from tests.support.holds import held
from tests.support.scripted import scripted
from tests.support.stack import Process, wait_until

PROMPT = list(b"The keeper of the light writes down each ship that passes.")
EVERYTHING = pb.ClearStateRequest(all=True)


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bounds")
    models = {
        "m": scripted(),
        "other": scripted("other", weight_bytes=300 << 20),
        "slow": scripted("slow", step_seconds=0.005),
        "file": {"source": ggufs.write_llama(folder / "file.gguf")},
    }
    with Process(folder, "worker", models=models, state_memory="1MiB", max_waiting=2) as worker:
        yield worker


def saved(stub, model="m"):
    stub.ClearState(EVERYTHING)
    reply(stub, model=model, token_ids=PROMPT, max_tokens=1, session="s")
    return save(stub, model, "s")


def announcing(state, payload_bytes):
    """All of the state before its payload, claiming a payload of this size."""
    head = state[: serialization.read_layout(memoryview(state)).payload]
    return head[:24] + struct.pack("<Q", payload_bytes) + head[32:]


@contextmanager
def uploading(stub, model, data, **fields):
    """An upload that stays open after `data`. Yields its future, and a way to send the rest."""
    parts = queue.SimpleQueue()
    parts.put(pb.RestoreStateRequest(model=model, data=data, activate=True, **fields))
    call = stub.RestoreState.future(iter(parts.get, None), timeout=30)

    def finish(rest):
        parts.put(pb.RestoreStateRequest(data=rest))
        parts.put(None)
        return call.result()

    try:
        yield call, finish
    finally:
        call.cancel()
        parts.put(None)
        wait_until(lambda: not model_status(stub, model).work)


def await_uploads(stub, model, count):
    wait_until(lambda: len(model_status(stub, model).work) == count)


@pytest.mark.parametrize(
    ("model", "code", "cause"),
    [("m", "INVALID_ARGUMENT", 2 << 30), ("other", "FAILED_PRECONDITION", "other weights")],
)
def test_two_gigabytes_are_refused_from_their_header(worker, model, code, cause):
    head = announcing(saved(worker.stub), 2 << 30)
    with uploading(worker.stub, model, head) as (call, _), refused(code, cause):
        call.result()


async def test_a_payload_that_will_be_rebuilt_is_checked_but_not_kept(worker):
    state = saved(worker.stub)

    async def parts():
        for at in range(0, len(state), 7):
            yield state[at : at + 7]
            yield b""

    for keep, payload in ((False, b""), (True, serialization.unpack(state).payload)):
        upload = StateUpload(b"", parts())
        assert (
            await upload.read_head(len(PROMPT), len(state))
        ).conversation.tokens.tolist() == PROMPT
        assert await upload.read_payload(keep) == payload


def test_an_upload_beyond_the_budget_is_rebuilt_and_open_uploads_keep_nobody_out(worker):
    stub, state = worker.stub, saved(worker.stub, "other")
    half = announcing(state, 128 << 20)
    with uploading(stub, "other", half) as (first, _), uploading(stub, "other", half):
        await_uploads(stub, "other", 2)
        wait_until(lambda: restore(stub, "other", state).rebuilt)
        assert reply(stub).text
        first.cancel()
    assert not restore(stub, "other", state).rebuilt


def test_state_is_refused_once_a_cold_models_file_has_been_replaced(worker):
    state = saved(worker.stub, "file")
    worker.stub.Unload(named("file"))
    ggufs.write_llama(worker.folder / "new.gguf", seed=1).replace(worker.folder / "file.gguf")
    with refused("FAILED_PRECONDITION", "other weights"):
        restore(worker.stub, "file", state)


def test_clearing_names_a_file_that_it_cant_delete_until_it_is_gone(worker):
    saved(worker.stub)
    worker.stub.Unload(named("m"))
    (file,) = worker.folder.rglob("*.state")
    # No permission stops root, but nobody can unlink a folder.
    file.unlink()
    file.mkdir()
    for _ in range(2):
        with refused("FAILED_PRECONDITION", file.name):
            worker.stub.ClearState(pb.ClearStateRequest(session="s"))
    worker.stub.ClearState(pb.ClearStateRequest(session="another"))
    file.rmdir()
    file.touch()
    worker.stub.ClearState(pb.ClearStateRequest(session="s"))
    assert not file.exists()


def test_a_reply_that_outlasts_the_clearing_of_its_session_leaves_nothing(worker):
    stub = worker.stub
    stub.ClearState(EVERYTHING)
    fields = {"model": "slow", "max_tokens": 200, "speculation": False}
    with held():
        cleared, kept = (stub.Generate(greedy(name, session=name, **fields)) for name in "st")
        first_token(cleared), first_token(kept)
        stub.ClearState(pb.ClearStateRequest(session="s"))
    assert [len(list(each)[-1].result.ids) for each in (cleared, kept)] == [200, 200]
    with refused("NOT_FOUND"):
        save(stub, "slow", "s")
    assert save(stub, "slow", "t")


def test_clearing_a_model_reaches_a_reply_on_the_model_that_a_reload_replaced(tmp_path):
    with Process(tmp_path, "worker", models={"m": scripted()}) as worker:
        stub, fields = worker.stub, {"model": "m", "max_tokens": 20, "speculation": False}
        with held():
            cleared, kept = (stub.Generate(greedy(name, session=name, **fields)) for name in "st")
            first_token(cleared), first_token(kept)
            worker.configure(models={"m": scripted(ctx=512)})
            worker.popen.send_signal(signal.SIGHUP)
            wait_until(lambda: model_status(stub, "m").context == 512)
            stub.ClearState(pb.ClearStateRequest(model="m", session="s"))
        list(cleared), list(kept)
        wait_until(lambda: "m is COLD" in worker.log)
        assert save(stub, "m", "t")
        with refused("NOT_FOUND"):
            save(stub, "m", "s")


def test_a_state_that_is_cleared_while_it_moves_doesnt_arrive(worker):
    stub, state = worker.stub, saved(worker.stub)
    with uploading(stub, "m", state[:-1], keep_identity=True) as (_, finish):
        await_uploads(stub, "m", 1)
        stub.ClearState(pb.ClearStateRequest(session="s"))
        finish(state[-1:])
    with refused("NOT_FOUND"):
        save(stub, "m", "s")


def test_a_write_that_is_under_way_doesnt_bring_a_cleared_state_back(worker, tmp_path, monkeypatch):
    writing, cleared, write = threading.Event(), threading.Event(), disk.write_cached

    def held_write(path, parts):
        writing.set()
        cleared.wait(30)
        write(path, parts)

    monkeypatch.setattr(disk, "write_cached", held_write)
    with ThreadPoolExecutor(1) as io:
        store = StateStore(tmp_path, 0, 1 << 20, io)
        store.put(serialization.unpack(saved(worker.stub)))
        assert writing.wait(30)
        store.remove(store.select(None))
        left = store.delete_leftovers(None, lambda _: True)
        cleared.set()
        assert (left.result(), list(tmp_path.iterdir())) == ({}, [])


def test_clearing_reaches_old_files_with_the_disk_tier_off(worker, tmp_path):
    (tmp_path / "old.state").write_bytes(saved(worker.stub))
    with ThreadPoolExecutor(1) as io:
        store = StateStore(tmp_path, 0, 0, io)
        store.open().result()
        assert (store.select(None), len(list(tmp_path.iterdir()))) == ([], 1)
        store.delete_leftovers(None, lambda _: True).result()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("command", ["worker", "serve"])
def test_two_servers_keep_their_own_state_in_the_default_folder(worker, tmp_path, command):
    def server():
        env = {"LAYAWAY_CACHE_DIR": str(tmp_path / "cache")}
        models = {"m": scripted()}
        return Process(tmp_path, command, models=models, device=["cpu"], state_dir=None, env=env)

    # An earlier release left this, in a folder with no owner.
    disk.write_cached(tmp_path / "cache/state/cpu/old.state", [state := saved(worker.stub)])
    with server() as first, server() as second:
        assert second.stub.ClearState(EVERYTHING).cleared == 0
        reply(second.stub, session="t")
        assert save(first.stub, "m", "s") == state
    with second:
        assert save(second.stub, "m", "t")
        with refused("NOT_FOUND"):
            save(second.stub, "m", "s")
