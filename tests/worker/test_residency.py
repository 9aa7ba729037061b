"""Which models are on the device: the budget, idle timers, hooks, and models that can't load."""

import os

import httpx2
import numpy as np
import pytest

from layaway.v1 import generation_pb2 as pb
from layaway.v1 import worker_pb2
from layaway.v1.worker_pb2 import MODEL_STATE_ACTIVE, MODEL_STATE_COLD, MODEL_STATE_WARM
from tests.support import ggufs
from tests.support.bare_llama import Bare
from tests.support.calls import (
    first_token,
    greedy,
    model_status,
    named,
    refused,
    reply,
    together,
)
from tests.support.scripted import scripted
from tests.support.stack import Process, wait_until


@pytest.fixture(scope="module")
def worker(tmp_path_factory, tiny_llama):
    folder = tmp_path_factory.mktemp("residency")
    (folder / "truncated.gguf").write_bytes(tiny_llama.read_bytes()[:-1000])
    (folder / "garbage.gguf").write_text("not a model")
    ggufs.write_llama(folder / "absurd.gguf", metadata={"llama.block_count": 2**31 - 1})
    ggufs.write_llama(folder / "lying.gguf", metadata={"llama.feed_forward_length": 96})
    files = ("missing", "truncated", "garbage", "absurd", "lying")
    journal = str(folder / "journal")
    models = {name: {"source": folder / f"{name}.gguf"} for name in files} | {
        "good": scripted("good", step_seconds=0.003, journal=journal),
        "vetoed": scripted("vetoed"),
        "refused": scripted("refused", refuses_device="out of device memory"),
        "wordless": scripted("wordless", refuses_load="no tokenizer", journal=journal),
        "huge": scripted("huge", weight_bytes=2 << 30),
        "slow": scripted("slow", load_gate=str(folder / "gate")),
        "plain": scripted("plain", lacks=["grammar", "logprobs", "speculation"]),
        "encoder": {"source": ggufs.write_encoder(folder / "encoder.gguf")},
    }
    hooks = {
        "before_load": ["tests.worker.hooks:broken", "tests.worker.hooks:licence"],
        "before_unload": ["tests.worker.hooks:broken", "tests.worker.hooks:farewell"],
    }
    with Process(folder, "worker", models=models, memory_budget="1GiB", **hooks) as process:
        yield process


@pytest.mark.parametrize(
    ("model", "word"),
    [
        ("missing", "missing.gguf"),
        ("truncated", "truncated"),
        ("garbage", "not a GGUF"),
        ("absurd", "block_count"),
        ("lying", "wrong shape"),
        ("vetoed", "its licence has lapsed"),
    ],
)
def test_a_model_that_cannot_load_stays_cold_with_the_reason(worker, model, word):
    for step in (worker.stub.Load, worker.stub.Activate):
        with refused("NOT_FOUND" if model == "missing" else "FAILED_PRECONDITION", word):
            step(named(model))
    status = worker.stub.Unload(named(model))
    assert (status.state, word in status.last_error) == (MODEL_STATE_COLD, True)
    assert reply(worker.stub, model="good").ids


@pytest.mark.parametrize(("model", "word"), [("refused", "device memory"), ("huge", "budget")])
def test_a_failed_activation_leaves_the_model_warm_with_the_reason(worker, model, word):
    worker.stub.Activate(named("good"))
    with refused("FAILED_PRECONDITION", word):
        reply(worker.stub, model=model)
    status = model_status(worker.stub, model)
    assert (status.state, word in status.last_error) == (MODEL_STATE_WARM, True)
    assert model_status(worker.stub, "good").state == MODEL_STATE_ACTIVE


def test_a_file_that_appears_later_loads(worker, tiny_llama):
    (worker.folder / "missing.gguf").write_bytes(tiny_llama.read_bytes())
    status = worker.stub.Activate(named("missing"))
    assert (status.state, status.last_error) == (MODEL_STATE_ACTIVE, "")


def test_a_hook_that_raises_is_skipped_and_the_next_runs(worker):
    worker.stub.Load(named("good"))
    assert worker.stub.Unload(named("good")).state == MODEL_STATE_COLD
    assert "this hook has a bug" in worker.log
    assert "unloading good from cpu" in worker.log


def test_activation_from_cold_goes_straight_to_the_device(worker):
    worker.stub.Unload(named("good"))
    worker.stub.Activate(named("good"))
    events = (worker.folder / "journal").read_text().splitlines()
    assert events[-3:] == ["good unload", "good activate", "good load"]


def test_a_load_that_fails_on_the_device_frees_the_context_before_its_weights(worker):
    with refused("FAILED_PRECONDITION", "no tokenizer"):
        worker.stub.Activate(named("wordless"))
    events = (worker.folder / "journal").read_text().splitlines()
    assert events[-3:] == ["wordless activate", "wordless deactivate", "wordless unload"]


def test_neither_status_nor_other_models_wait_for_a_transition(worker):
    worker.stub.Activate(named("good"))
    activation = worker.stub.Activate.future(named("slow"))
    wait_until(lambda: model_status(worker.stub, "slow").loading)
    assert reply(worker.stub, model="good", max_tokens=1).ids
    assert not activation.done()
    (worker.folder / "gate").touch()
    assert activation.result().state == MODEL_STATE_ACTIVE


def test_unloading_waits_for_a_running_reply(worker):
    stream = worker.stub.Generate(greedy(model="good", max_tokens=100))
    first_token(stream)
    assert worker.stub.Unload(named("good")).state == MODEL_STATE_COLD
    assert len(list(stream)[-1].result.ids) == 100


def test_a_backend_that_fails_is_unloaded_and_comes_back(worker):
    with refused("UNAVAILABLE", "the script says to fail"):
        reply(worker.stub, "fail(3)", model="good")
    wait_until(lambda: model_status(worker.stub, "good").state == MODEL_STATE_COLD)
    assert "says to fail" in model_status(worker.stub, "good").last_error
    assert len(reply(worker.stub, model="good").ids) == 12


def test_a_missing_capability_is_unimplemented_or_falls_back(worker):
    with refused("UNIMPLEMENTED", "grammar"):
        reply(worker.stub, model="plain", constraint={"regex": "a+"})
    with refused("UNIMPLEMENTED", "logprobs"):
        reply(worker.stub, model="plain", logprobs=True)
    copied = reply(worker.stub, "say(one two three four five)", model="plain", max_tokens=-1)
    assert (copied.text, copied.usage.drafted_tokens) == ("one two three four five", 0)


def test_an_encoder_embeds_with_its_own_pooling_and_does_not_generate(worker):
    ids = [1, *range(40, 240)]
    request = pb.EmbedRequest(model="encoder", inputs=[{"token_ids": ids}] * 2, activate=True)
    first, second = worker.stub.Embed(request).embeddings
    assert first.values == pytest.approx(second.values, abs=1e-4)
    with Bare(worker.folder / "encoder.gguf", embeddings=True) as bare:
        expected = bare.embedding(ids)
    assert np.dot(first.values, expected / np.linalg.norm(expected)) == pytest.approx(1, abs=1e-3)
    with refused("UNIMPLEMENTED", "streaming"):
        reply(worker.stub, model="encoder")


def test_watchers_see_a_change(worker):
    worker.stub.Unload(named("good"))
    watch = worker.stub.WatchStatus(worker_pb2.WatchStatusRequest(), timeout=30)
    states = (model.state for status in watch for model in status.models if model.name == "good")
    assert next(states) == MODEL_STATE_COLD
    worker.stub.Activate(named("good"))
    assert MODEL_STATE_ACTIVE in states
    watch.cancel()


def test_two_models_take_turns_in_room_for_one(tmp_path):
    journal = tmp_path / "journal"
    options = {"weight_bytes": 600 << 20, "step_seconds": 0.002, "journal": str(journal)}
    models = {name: scripted(name, load_seconds=0.2, **options) for name in "ab"}
    with Process(tmp_path, "worker", models=models, memory_budget="1GiB") as worker:
        results = together(worker.stub, [greedy(model=name, max_tokens=40) for name in "ab" * 5])
        assert [len(result.ids) for result in results] == [40] * 10
        moves = [line.split()[1] for line in journal.read_text().splitlines() if "activ" in line]
        assert moves == ["activate", "deactivate", "activate"]

        # A model that is never idle still gives the other its turn.
        def endless():
            return worker.stub.Generate(greedy(model="a", max_tokens=150))

        stream = endless()
        first_token(stream)
        other = worker.stub.GenerateOnce.future(greedy(model="b"), timeout=60)
        while not other.done():
            overlapping = endless()
            assert len(list(stream)[-1].result.ids) == 150
            stream = overlapping
        assert len(other.result().result.ids) == 12


def test_idle_timers_start_when_the_last_reply_ends_whatever_watches(tmp_path):
    models = {"m": scripted(step_seconds=0.01), "kept": scripted(settings={"keep_warm": True})}
    with Process(tmp_path, "worker", models=models, idle_deactivate=0.3, idle_unload=1) as worker:
        worker.stub.Activate(named("kept"))
        assert len(reply(worker.stub, max_tokens=150, speculation=False).ids) == 150
        seen = []

        def probed():
            httpx2.get(f"{worker.url}/health")
            worker.metric("layaway_worker_model_state")
            seen.append(model_status(worker.stub, "m").state)
            return seen[-1] == MODEL_STATE_COLD

        wait_until(probed)
        assert seen == sorted(seen, reverse=True)
        assert worker.log.index("reply ended") < worker.log.index("m is WARM")
        assert model_status(worker.stub, "kept").state == MODEL_STATE_WARM


def test_measured_speeds_are_known_after_a_restart_before_any_load(tmp_path):
    with Process(tmp_path, "worker", models={"m": scripted(step_seconds=0.01)}) as worker:
        assert not model_status(worker.stub, "m").HasField("speed")
        reply(worker.stub)
    with worker:
        status = model_status(worker.stub, "m")
        assert status.state == MODEL_STATE_COLD
        assert status.speed.step_seconds + status.speed.sequence_seconds > 0.005


def test_a_file_truncated_while_mapped_costs_one_restart_and_is_then_named(tmp_path):
    path = ggufs.write_llama(tmp_path / "m.gguf")
    with Process(tmp_path, "serve", f"m={path}", device=["cpu"]) as router:
        assert reply(router.stub).ids
        os.truncate(path, 4096)
        with refused("FAILED_PRECONDITION", "m.gguf", "truncated"):
            reply(router.stub, "Again")


@pytest.mark.parametrize(
    ("model", "word"),
    [({"source": "./misspelt.gguf"}, "misspelt.gguf"), (scripted(weight_bytes=2 << 30), "budget")],
)
def test_a_model_that_cannot_be_preloaded_stops_the_worker_with_the_reason(tmp_path, model, word):
    models = {"good": scripted("good"), "bad": model}
    worker = Process(tmp_path, "worker", models=models, preload=True, memory_budget="1GiB")
    worker.start(wait=False)
    try:
        assert worker.popen.wait(60) == 1
    finally:
        worker.stop()
    assert word in worker.log.splitlines()[-1]
    assert "listening" not in worker.log


def test_a_load_that_waits_for_a_hook_is_not_reported_as_standing_still(tmp_path):
    models, hooks = {"gated": scripted(str(tmp_path / "go"))}, ["tests.worker.hooks:gate"]
    with Process(tmp_path, "worker", models=models, before_load=hooks) as worker:

        def is_timed():
            return worker.stub.GetInfo(worker_pb2.GetInfoRequest()).HasField("load_progress")

        assert is_timed()
        loading = worker.stub.Load.future(named("gated"))
        wait_until(lambda: not is_timed())
        (tmp_path / "go").touch()
        loading.result()
        assert is_timed()
