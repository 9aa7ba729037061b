"""Fitting a model to its device. tests/device does the same on a real GPU."""

import ctypes
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from layaway.shared.errors import FailedPrecondition
from layaway.shared.settings.models import ModelSettings
from layaway.worker import libllama
from layaway.worker.backends.base import Chunk, Facts, MemoryUse
from layaway.worker.backends.llama.backend import LlamaBackend
from layaway.worker.backends.llama.fitting import Fitter
from layaway.worker.devices import Device
from layaway.worker.libllama import lib
from layaway.worker.models.describing import describe_tensors
from layaway.worker.models.model_file import MemoryLayout, ModelFile
from tests.support import ggufs

FILE = ModelFile(Path(), 1000, "", "", "llama", 0, "Q8_0", 100, 10, MemoryLayout())
FACTS = Facts("gguf", "llama", 0, "Q8_0", 100, 4, 1000, 10, "", "", least_cells=100)
PLENTY = {"gpu0": 1 << 30}


def predict(offload, cells):
    """Each of ten layers has 20 bytes of attention, 80 of experts, and 1 for each cell."""
    layers = list(range(11 - offload.layers, 10))
    half = len(layers) // 2
    uses = []
    for held in [layers[:half], layers[half:]] if offload.split else [layers]:
        weights = sum(20 if layer in offload.cpu_experts else 100 for layer in held)
        uses.append(MemoryUse("gpu", weights, len(held) * cells, 50))
    return [*uses, MemoryUse("cpu", 0, (10 - len(layers)) * cells, 0)]


def plan(memory, experts=(), cards=PLENTY, facts=FACTS, extra=0, **settings):
    settings = ModelSettings(source="m", **({"ctx": 100} | settings))
    return Fitter(FILE, facts, settings, predict, cards, experts, extra).plan(memory)


@pytest.mark.parametrize(
    ("memory", "chosen", "layers", "cells"),
    [
        (9000, None, 11, 400),
        (3550, None, 11, 250),
        (2050, None, 11, 100),
        (1050, None, 6, 100),
        (9000, 3, 3, 400),
        (100, 99, 11, 100),
    ],
)
def test_the_pool_shrinks_to_one_context_before_any_layer_stays_behind(
    memory, chosen, layers, cells
):
    fitted = plan(memory, gpu_layers=chosen)
    assert (fitted.offload.layers, fitted.cells) == (layers, cells)
    assert (fitted.cell_bytes, fitted.host_cell_bytes) == (layers - 1, 11 - layers)


@pytest.mark.parametrize(
    ("memory", "layers", "cpu_experts"), [(2049, 11, 1), (1250, 11, 10), (1249, 10, 10)]
)
def test_experts_stay_behind_before_whole_layers(memory, layers, cpu_experts):
    offload = plan(memory, range(10)).offload
    assert (offload.layers, len(offload.cpu_experts)) == (layers, cpu_experts)


def test_other_weights_count():
    assert plan(2050, extra=200).offload.layers == 10


def test_a_model_that_is_split_anyway_keeps_room_for_a_long_context():
    fitted = plan(30_000, facts=replace(FACTS, context=4000, least_cells=3000), ctx=None)
    assert fitted.grows
    assert fitted.device_bytes + (3000 - fitted.cells) * fitted.cell_bytes <= 30_000
    fitted = plan(9000, facts=replace(FACTS, context=4000), extra=7000, ctx=None)
    assert fitted.offload.layers == 5  # Four layers, with room for 300 cells.


@given(st.integers(0, 6000), st.lists(st.integers(1, 3000), min_size=1, max_size=2), st.booleans())
def test_a_plan_is_within_the_budget_and_every_card(memory, free, experts):
    fitted = plan(memory, range(10 * experts), dict(enumerate(free)))
    if fitted is None:
        assert min(memory, *free) < 300
        return
    held = [use.total for use in predict(fitted.offload, fitted.cells)[:-1]]
    assert sum(held) == fitted.device_bytes <= memory
    assert all(bytes_ <= room for bytes_, room in zip(held, free, strict=True))


def test_the_header_gives_each_layers_experts(tmp_path):
    path = ggufs.write_experts(tmp_path / "m.gguf", layers=2, experts=4)
    layout = describe_tensors(path)
    assert layout.expert_bytes == (3 * 4 * ggufs.WIDTH**2 * 4,) * 2
    total = layout.input_bytes + sum(layout.layer_bytes) + layout.output_bytes
    assert total == pytest.approx(path.stat().st_size, rel=0.01)


def test_an_encoder_is_estimated_without_logits(tmp_path, tiny_llama):
    assert describe_tensors(tiny_llama).vocabulary > 0
    assert describe_tensors(ggufs.write_encoder(tmp_path / "m.gguf")).vocabulary == 0


def backend_of(path, kind="cpu", **settings):
    backend = LlamaBackend(ModelSettings(source=str(path), **settings), Device(kind=kind))
    backend.inspect()
    return backend


@pytest.mark.parametrize("stock", [False, True])
def test_the_fit_says_whose_sizes_it_has_and_follows_the_pool(tiny_llama, monkeypatch, stock):
    if stock:
        monkeypatch.setattr(libllama, "reports_memory", lambda: False)
    context = backend_of(tiny_llama).activate(1 << 30)
    assert context.resize(2048)
    fit = context.geometry.fit
    assert fit.measured is libllama.reports_memory()
    assert [(use.device, use.cache) for use in fit.memory] == [("cpu", 2048 * 512)]
    context.close()


@pytest.mark.parametrize(
    ("reason", "sizes"),
    [("failed to allocate buffer for kv cache", [8192, 6667]), ("no such kind of cache", [8192])],
)
def test_only_a_failed_allocation_is_tried_again_smaller(tiny_llama, monkeypatch, reason, sizes):
    create, tried = lib.llama_init_from_model, []

    def create_if_small(model, params):
        tried.append(params.n_ctx)
        return (
            create(model, params) if params.n_ctx < 7000 else libllama._errors.lines.append(reason)
        )

    monkeypatch.setattr(libllama, "reports_memory", lambda: False)
    monkeypatch.setattr(lib, "llama_init_from_model", create_if_small)
    backend = backend_of(tiny_llama, ctx=2048)
    if len(sizes) > 1:
        backend.activate(1 << 30).close()
    else:
        with pytest.raises(FailedPrecondition, match=reason):
            backend.activate(1 << 30)
    assert tried == pytest.approx(sizes, rel=0.02)


@pytest.mark.parametrize("tensors_per_part", [0, 8])
def test_the_cpu_activates_a_warm_model_whose_file_is_gone(tmp_path, tensors_per_part):
    backend = backend_of(ggufs.write_llama(tmp_path / "m.gguf", tensors_per_part=tensors_per_part))
    backend.load()
    max(tmp_path.glob("*.gguf")).unlink()
    context = backend.activate(1 << 30)
    assert context.decode([Chunk(0, 0, [70], 1)]).any()
    context.close()


def test_a_warm_model_of_a_gpus_worker_is_only_mapped(tmp_path, tiny_llama, caplog):
    params, path = lib.llama_model_quantize_default_params(), tmp_path / "q4.gguf"
    params.ftype, params.nthread = lib.LLAMA_FTYPE_MOSTLY_Q4_0, 1
    libllama.start()
    assert lib.llama_model_quantize(bytes(tiny_llama), bytes(path), ctypes.byref(params)) == 0

    def repacked(kind):
        caplog.clear()
        with caplog.at_level("DEBUG", "layaway.worker.libllama"):
            backend_of(path, kind).load()
        return "REPACK model buffer" in caplog.text

    if not repacked("cpu"):
        pytest.skip("this processor repacks nothing")
    assert not repacked("gpu")
