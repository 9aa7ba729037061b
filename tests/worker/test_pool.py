"""With no `ctx`: the context that memory allows, and a KV pool that follows use."""

from random import Random
from types import SimpleNamespace
from unittest.mock import Mock

import httpx2
import psutil
import pytest

from layaway.shared.settings import Settings
from layaway.shared.settings.models import ModelSettings
from layaway.shared.settings.worker import WorkerSettings
from layaway.v1.worker_pb2 import MODEL_STATE_ACTIVE, MODEL_STATE_WARM
from layaway.worker.backends.base import Facts
from layaway.worker.contexts import read_contexts
from layaway.worker.devices import Device
from layaway.worker.residency import budgets
from tests.support import ggufs
from tests.support.calls import first_token, greedy, model_status, named, refused, reply, together
from tests.support.routing import health
from tests.support.scripted import scripted
from tests.support.stack import Process, wait_until

TOKEN_BYTES = 2 * ggufs.LAYERS * ggufs.HEAD_WIDTH * 2


def prompt(length, seed=0):
    return Random(seed).choices(range(3, 300), k=length)


@pytest.fixture(scope="module")
def long_llama(tmp_path_factory):
    return ggufs.write_llama(tmp_path_factory.mktemp("models") / "long.gguf", context=40_000)


@pytest.fixture(scope="module")
def stub(tmp_path_factory, long_llama):
    exact = {"source": long_llama, "kv_type_k": "f32", "kv_type_v": "f32"}
    models = {
        "m": exact,
        "fixed": exact | {"ctx": 3000},
        "pooled": {"source": long_llama, "kv_tokens": 9000},
    }
    with Process(tmp_path_factory.mktemp("pool"), "worker", models=models, idle_shrink=1) as worker:
        yield worker.stub


def test_the_pool_grows_under_a_running_reply_and_shrinks_when_idle(stub):
    assert (stub.Activate(named("m")).kv_tokens, model_status(stub, "m").context) == (1024, 40_000)
    first = {"token_ids": prompt(900), "max_tokens": 400}
    stream = stub.Generate(greedy(**first))
    first_token(stream)
    longer = reply(stub, token_ids=prompt(2500, seed=1))
    *_, last = stream
    assert model_status(stub, "m").kv_tokens > 3400
    assert (
        longer.ids == reply(stub, model="fixed", token_ids=prompt(2500, seed=1), cache_salt="a").ids
    )
    assert last.result.ids == reply(stub, model="fixed", cache_salt="b", **first).ids
    wait_until(lambda: model_status(stub, "m").kv_tokens == 1024)
    assert reply(stub, token_ids=[*prompt(2500, seed=1), 70]).usage.reused_tokens >= 2500


def test_a_setting_fixes_the_pool(stub):
    sizes = [
        (it.context, it.kv_tokens) for it in map(stub.Activate, map(named, ["fixed", "pooled"]))
    ]
    assert sizes == [(3000, 12_000), (9000, 9000)]


@pytest.mark.parametrize(
    ("model", "words"),
    [("m", [40_000, "model's own"]), ("fixed", [3000, "--ctx"]), ("pooled", [9000, "kv_tokens"])],
)
def test_an_overflow_names_its_limit(stub, model, words):
    with refused("INVALID_ARGUMENT", 40_001, *words):
        reply(stub, model=model, token_ids=[70] * 40_001)


def test_the_context_is_what_the_memory_budget_holds(tmp_path, long_llama):
    budget = long_llama.stat().st_size + 3000 * TOKEN_BYTES
    with Process(tmp_path, "worker", f"m={long_llama}", memory_budget=budget) as worker:
        assert model_status(worker.stub, "m").context == 3000
        requests = [greedy(token_ids=prompt(2990, seed), max_tokens=-1) for seed in range(2)]
        assert [len(each.ids) for each in together(worker.stub, requests)] == [10, 10]
        assert model_status(worker.stub, "m").device_bytes == budget
        with refused("INVALID_ARGUMENT", 3000, "--memory-budget"):
            reply(worker.stub, token_ids=prompt(3001))


def test_a_cold_models_context_leaves_room_for_its_draft(tmp_path, long_llama):
    budget = 2 * long_llama.stat().st_size + 20_000 * TOKEN_BYTES
    models = {"m": {"source": str(long_llama), "draft": str(long_llama)}}
    listed = read_contexts(Settings(models=models, memory_budget=budget, device=["cpu"]))
    with Process(tmp_path, "worker", models=models, memory_budget=budget) as worker:
        assert listed["m"]["context"] == worker.stub.Activate(named("m")).context < 20_000


def test_the_list_of_models_has_a_cold_models_context_and_starts_no_worker(tmp_path, long_llama):
    models = {"m": {"source": long_llama}, "gone": {"source": tmp_path / "gone.gguf"}}
    (tmp_path / "gone.gguf").touch()
    budget = long_llama.stat().st_size + 20_000 * TOKEN_BYTES
    with Process(tmp_path, "serve", models=models, memory_budget=budget, device=["cpu"]) as server:
        spare = psutil.Process(server.pid).children()
        listed = httpx2.get(f"{server.url}/v1/models", timeout=60).json()["data"]
        assert {it["id"]: it["max_model_len"] for it in listed} == {"m": 20_000, "gone": None}
        assert set(psutil.Process(server.pid).children()) <= set(spare)
        assert health(server, "cpu") == "stopped"
        with refused("INVALID_ARGUMENT", 20_000, "--memory-budget"):
            reply(server.stub, model="m", token_ids=[70] * 20_001)


def test_a_pool_that_must_grow_takes_an_idle_models_memory(tmp_path):
    models = {
        "growing": scripted(ctx=4000, token_bytes=1024, first_cells=256),
        "idle": scripted("other", ctx=64, weight_bytes=3 << 20),
    }
    with Process(tmp_path, "worker", models=models, memory_budget="5MiB") as worker:
        for name in models:
            worker.stub.Activate(named(name))
        assert len(reply(worker.stub, token_ids=[71] * 500).ids) == 12
        assert model_status(worker.stub, "idle").state == MODEL_STATE_ACTIVE
        assert len(reply(worker.stub, token_ids=[70] * 900, max_tokens=600).ids) == 600
        assert model_status(worker.stub, "idle").state == MODEL_STATE_WARM


def test_two_replies_that_each_need_the_others_pool_take_turns(tmp_path):
    options = {"ctx": 4000, "token_bytes": 1024, "first_cells": 256, "step_seconds": 0.001}
    models = {name: scripted(name, **options) for name in "ab"}
    with Process(tmp_path, "worker", models=models, memory_budget=(2 << 20) + 1000 * 1024) as it:
        for name in models:
            it.stub.Activate(named(name))
        fields = {"token_ids": [70] * 100, "max_tokens": 600, "speculation": False}
        results = together(it.stub, [greedy(model=name, **fields) for name in models])
        assert [len(each.ids) for each in results] == [600, 600]
        assert "to 256 tokens" in it.log


@pytest.mark.parametrize(
    ("options", "budget"), [({"device_cells": 600}, "1GiB"), ({}, (1 << 20) + 600 * 1024)]
)
def test_a_prompt_for_which_the_pool_cannot_grow_is_refused_alone(tmp_path, options, budget):
    models = {"m": scripted(ctx=4000, token_bytes=1024, first_cells=256, **options)}
    with Process(tmp_path, "worker", models=models, memory_budget=budget) as worker:
        with refused("INVALID_ARGUMENT", 900, "memory"):
            reply(worker.stub, token_ids=[70] * 900)
        assert len(reply(worker.stub, token_ids=[70] * 400).ids) == 12


@pytest.mark.parametrize(
    ("kind", "memory", "context"),
    [("gpu", 100_000, 80_000), ("cpu", 100_000, 40_000), ("cpu", 20_000, 8000), ("gpu", 10, 8192)],
)
def test_the_default_budget_leaves_the_cpu_room_to_copy_its_pool(kind, memory, context):
    facts = Facts("gguf", "llama", 0, "Q8_0", 1 << 20, 4, 10_000, 1, "", "", least_cells=8192)
    budget = budgets.MemoryBudget(Device(kind=kind, memory_bytes=memory), WorkerSettings())
    facts = budget.fit_context(facts, ModelSettings(source="m"))
    assert facts.context == context
    budget.add_holder(model := Mock(device_bytes=facts.bytes_with(1000)))
    assert budget.used == model.device_bytes
    assert budget.spare(facts, budget.used) <= context - 1000


def test_a_model_too_large_for_its_gpu_gets_a_third_of_it_for_context():
    facts = Facts("gguf", "llama", 0, "Q8_0", 1 << 20, 4, 900_000, 1, "", "", least_cells=8192)
    budget = budgets.MemoryBudget(Device(kind="gpu"), WorkerSettings(memory_budget=300_000))
    assert budget.fit_context(facts, ModelSettings(source="m")).context == 100_000


def test_the_budgets_for_cached_state_follow_the_machine_unless_set(tmp_path, monkeypatch):
    monkeypatch.setattr(Device, "free_bytes", lambda self: 64 << 30)
    monkeypatch.setattr(budgets.shutil, "disk_usage", lambda path: SimpleNamespace(free=100 << 30))

    def both(**chosen):
        settings = WorkerSettings(**chosen)
        return budgets.state_memory(settings), budgets.state_disk(settings, tmp_path / "new/cpu")

    assert both() == (16 << 30, 25 << 30)
    assert both(state_memory=0, state_disk="1MiB") == (0, 1 << 20)

    # Filling the cache leaves its budget as it was. What another program takes lowers it.
    monkeypatch.setattr(Device, "free_bytes", lambda self: 48 << 30)
    assert budgets.state_memory(WorkerSettings(), held=16 << 30) == 16 << 30
    assert budgets.state_memory(WorkerSettings()) == 12 << 30
