"""Fitting models to a GPU. What llama.cpp allocated is read from its own log."""

import re
from functools import partial

import numpy as np
import pytest

from layaway.shared.settings.models import ModelSettings
from layaway.v1.worker_pb2 import MODEL_STATE_WARM
from layaway.worker import libllama
from layaway.worker.backends.base import Chunk
from layaway.worker.backends.llama.backend import LlamaBackend
from layaway.worker.backends.llama.fitting import Offload
from layaway.worker.backends.llama.weights import Weights
from layaway.worker.devices import _GPU_RESERVE_BYTES, Device
from layaway.worker.libllama import lib
from layaway.worker.residency.draft import DraftLoader
from tests.support import ggufs
from tests.support.calls import model_status, named, refused, reply
from tests.support.stack import Process

KINDS = ["llama", "experts", "hybrid", "delta_net", "sliding_window"]
MIB = 1 << 20
PROMPT = list(range(70, 102))

measuring = pytest.mark.skipif(not libllama.reports_memory(), reason="this needs `layaway build`")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fitting")
    return {
        kind: getattr(ggufs, f"write_{kind}")(folder / f"{kind}.gguf", context=1 << 17)
        for kind in KINDS
    }


@pytest.fixture
def activate(gpu, caplog):
    """Returns the context, and the bytes of the buffers that llama.cpp logged for the GPU."""
    opened = []

    def activate(path, memory=1 << 32, device=gpu, **settings):
        backend = LlamaBackend(ModelSettings(source=str(path), **settings), device)
        backend.inspect()
        caplog.clear()
        with caplog.at_level("DEBUG", "layaway.worker"):
            opened.append(backend.activate(memory))
        real = caplog.text.rpartition("layers go to")[2]  # The dry runs come before.
        buffers = re.findall(r"(\S+) +(?:model|KV|RS|compute) buffer size = +([\d.]+) MiB", real)
        on_gpu = (size for name, size in buffers if not re.match(r"CPU|.*Host", name))
        return opened[-1], sum(map(float, on_gpu)) * MIB

    yield activate
    for context in opened:
        context.close()


def logits(context):
    return context.decode([Chunk(0, 0, PROMPT, 1)]).copy()


def assert_computes_as_the_cpu(context, activate, path):
    on_cpu, _ = activate(path, device=Device(), ctx=256)
    assert np.corrcoef(logits(context), logits(on_cpu))[0, 1] > 0.99


@measuring
@pytest.mark.parametrize("settings", [{}, {"ctx": 4096}, {"ctx": 1024, "flash_attention": False}])
@pytest.mark.parametrize("kind", [*KINDS, "smol"])
def test_the_prediction_is_within_5_percent(activate, models, smol, kind, settings):
    context, allocated = activate(models.get(kind, smol), **settings)
    geometry = context.geometry
    print(f"\n{kind} {settings}: {geometry.device_bytes} predicted, {allocated:.0f} allocated")
    assert geometry.device_bytes == pytest.approx(allocated, rel=0.05)
    assert sum(use.total for use in geometry.fit.memory[:-1]) == pytest.approx(allocated, rel=0.01)
    assert (geometry.fit.measured, geometry.fit.gpu_layers) == (True, geometry.fit.layers)


def test_the_reserve_covers_what_a_long_prompt_adds(activate, gpu, tmp_path):
    """The driver's own memory, which llama.cpp doesn't log. Nothing else may be using the card."""
    if "llvmpipe" in gpu.description:
        pytest.skip("a software driver doesn't count its memory")
    path = ggufs.write_delta_net(tmp_path / "m.gguf", context=1 << 15, layers=4, width=2048)
    before = gpu.free_bytes()
    context, _ = activate(path, ctx=1 << 15, kv_tokens=1 << 15)
    batch = context.geometry.batch
    for start in range(0, 30_000, batch):
        context.decode([Chunk(0, start, (PROMPT * batch)[:batch], 1)])
    unlogged = before - gpu.free_bytes() - context.geometry.device_bytes
    print(f"\n{unlogged / MIB:.0f} MiB more than the {context.geometry.device_bytes / MIB:.0f}")
    assert unlogged < _GPU_RESERVE_BYTES


@measuring
@pytest.mark.parametrize("kind", KINDS)
def test_the_prediction_holds_when_the_pool_grows(activate, models, kind):
    context, _ = activate(models[kind])
    assert context.resize(32768)
    allocated = sum(use.total for use in context.geometry.fit.memory[:-1])
    assert context.geometry.device_bytes == pytest.approx(allocated, rel=0.05)


@pytest.mark.parametrize("kind", [*KINDS, "smol"])
def test_a_stock_builds_estimate_is_near_and_not_too_low(activate, models, smol, monkeypatch, kind):
    monkeypatch.setattr(libllama, "reports_memory", lambda: False)
    context, allocated = activate(models.get(kind, smol), ctx=4096)
    print(f"\n{kind}: {context.geometry.device_bytes} estimated, {allocated:.0f} allocated")
    assert not context.geometry.fit.measured
    assert 0.95 < context.geometry.device_bytes / allocated < 1.5


@pytest.mark.parametrize("stock", [False, True])
def test_experts_leave_before_attention_does(activate, models, monkeypatch, stock):
    if stock:
        monkeypatch.setattr(libllama, "reports_memory", lambda: False)
    path, sizes = models["experts"], {"ctx": 256, "slots": 1, "batch": 32}
    whole, _ = activate(path, **sizes)
    budget = whole.geometry.device_bytes // 2
    context, allocated = activate(path, budget, **sizes)
    fit = context.geometry.fit
    assert (fit.gpu_layers, fit.memory[-1].cache) == (fit.layers, 0)
    assert fit.cpu_expert_layers > 0
    assert allocated <= budget
    assert stock or context.geometry.device_bytes == pytest.approx(allocated, rel=0.05)
    assert_computes_as_the_cpu(context, activate, path)


def test_a_hybrids_states_count_on_a_tight_card(activate, tmp_path):
    path = ggufs.write_delta_net(tmp_path / "m.gguf", layers=8)
    sizes = {"ctx": 256, "slots": 32, "kv_tokens": 256, "batch": 64}
    whole, allocated = activate(path, **sizes)
    states = sum(use.cache for use in whole.geometry.fit.memory[:-1])
    budget = int(allocated - states / 2)
    context, allocated = activate(path, budget, **sizes)
    assert allocated <= budget
    assert context.geometry.fit.gpu_layers < context.geometry.fit.layers
    assert_computes_as_the_cpu(context, activate, path)


@measuring
@pytest.mark.parametrize("kind", ["encoder", "split"])
def test_encoders_and_split_files_are_predicted_too(activate, tmp_path, kind):
    write = {
        "encoder": ggufs.write_encoder,
        "split": partial(ggufs.write_llama, tensors_per_part=8),
    }
    context, allocated = activate(write[kind](tmp_path / "m.gguf"))
    assert context.geometry.device_bytes == pytest.approx(allocated, rel=0.05)


@measuring
def test_a_dry_run_asks_for_no_pinned_buffer(gpu, models, caplog):
    """CUDA's pinned buffers are its first card's, so asking would open that card."""
    with caplog.at_level("DEBUG", "layaway.worker"):
        Weights(models["llama"], devices=gpu.handles, offload=Offload(2), dry=True).close()
    assert "CPU model buffer" in caplog.text
    assert "Host model buffer" not in caplog.text


@pytest.mark.parametrize("kind", KINDS)
def test_a_draft_model_is_whole_on_the_gpu(gpu, models, caplog, kind):
    source = str(models[kind])
    target = LlamaBackend(settings := ModelSettings(source=source, draft=source), gpu)
    loader = DraftLoader(settings, gpu)
    loader.inspect(target.inspect())
    with caplog.at_level("INFO", "layaway.worker"):
        loader.open(target.load()).close()
    assert re.search(r"\b(\d+) of \1 layers go to", caplog.text)
    assert loader.device_bytes <= loader.required_bytes


def test_a_failed_activation_is_tried_again_smaller(activate, smol, monkeypatch):
    """The card seems to have room, but refuses more than 25 layers."""
    load = lib.llama_model_load_from_file

    def load_on_a_full_card(path, params):
        if params.no_alloc or params.n_gpu_layers <= 25:
            return load(path, params)
        libllama._errors.lines.append("error loading model: unable to allocate GPU0 buffer")
        return None

    monkeypatch.setattr(lib, "llama_model_load_from_file", load_on_a_full_card)
    context, _ = activate(smol, ctx=256, slots=1)
    assert 15 < context.geometry.fit.gpu_layers <= 25


def test_a_worker_says_what_went_where_and_refuses_when_no_layer_fits(tmp_path, gpu, smol):
    flags = {"ctx": 256, "slots": 1, "device": [gpu.name]}
    with Process(tmp_path, "worker", f"m={smol}", memory_budget="100MiB", **flags) as worker:
        assert "Paris" in reply(worker.stub, "What is the capital of France?", max_tokens=8).text
        status = model_status(worker.stub, "m")
        assert [use.device for use in status.fit.memory] == [*gpu.card_names, "cpu"]
        assert 0 < status.fit.gpu_layers < status.fit.layers == 31
        assert 80 * MIB < status.device_bytes <= 100 * MIB
    with Process(tmp_path, "worker", f"m={smol}", memory_budget=1000, **flags) as worker:
        with refused("FAILED_PRECONDITION", "no layer fits", "MiB"):
            worker.stub.Activate(named("m"))
        status = model_status(worker.stub, "m")
        assert (status.state, "no layer fits" in status.last_error) == (MODEL_STATE_WARM, True)


def test_a_model_that_is_partly_on_the_cpu_has_a_long_context(tmp_path, gpu):
    path = ggufs.write_experts(tmp_path / "m.gguf", context=1 << 17, layers=2, experts=128)
    models = {"m": {"source": path, "batch": 32}}
    with Process(tmp_path, "worker", models=models, memory_budget="45MiB", device=[gpu.name]) as it:
        promised = model_status(it.stub, "m").context
        status = it.stub.Activate(named("m"))
        assert status.fit.cpu_expert_layers > 0
        assert status.context >= promised > 30_000
        assert len(reply(it.stub, token_ids=PROMPT * 40, max_tokens=2).ids) == 2
        assert model_status(it.stub, "m").kv_tokens > status.kv_tokens
