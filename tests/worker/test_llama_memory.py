"""llama.cpp's kinds of memory under our engine: whatever is reused, the logits are a cold run's."""

import re
from random import Random

import numpy as np
import pytest

from layaway.shared.settings.models import ModelSettings, SamplingDefaults
from layaway.worker.api import wire
from layaway.worker.backends.base import Chunk
from layaway.worker.backends.llama.backend import LlamaBackend
from layaway.worker.devices import Device
from layaway.worker.engine.engine import LlmEngine
from layaway.worker.engine.generation import GenerationJob
from layaway.worker.engine.job import RestoreJob
from layaway.worker.engine.speed import SpeedModel
from layaway.worker.kv_cache.branch_points import find_branch_points
from layaway.worker.kv_cache.conversation import CacheKey
from layaway.worker.kv_cache.store import StateStore
from layaway.worker.libllama import lib
from layaway.worker.models.memory import read_memory_layout
from layaway.worker.models.metadata import Metadata
from layaway.worker.reply import ReplyFactory
from layaway.worker.speculation.speculator import Speculator
from tests.support import ggufs
from tests.support.bare_llama import Bare
from tests.support.vocabulary import chat

KINDS = ["llama", "recurrent", "hybrid", "delta_net", "sliding_window"]
EXACT = {"kv_type_k": "f32", "kv_type_v": "f32", "flash_attention": False}


def open_model(path, **settings):
    backend = LlamaBackend(ModelSettings(source=str(path), **settings), Device())
    return backend, backend.inspect(), backend.activate(1 << 30)


class Recorded(GenerationJob):
    """Keeps the logits from which each of its tokens was drawn."""

    def _commit(self, logits):
        self.rows.append(logits.copy())
        super()._commit(logits)


class Guessing(Speculator):
    """Drafts in most steps. Replies have two tokens to choose from, so it is often right."""

    def __init__(self, random):
        super().__init__(1)
        self.random = random

    def propose(self, job, limit, load, guess=()):
        return self.random.choices([70, 71], k=min(limit, self.random.randrange(4)))


@pytest.mark.parametrize("kind", KINDS)
def test_branches_drafts_evictions_and_resizes_leave_the_logits_of_a_cold_run(tmp_path, kind):
    path, random = getattr(ggufs, f"write_{kind}")(tmp_path / "m.gguf"), Random(kind)
    backend, facts, context = open_model(path, slots=3, batch=64, **EXACT)
    store, speed = StateStore(tmp_path, 1 << 28, 0), SpeedModel(1, 0.1, 0.1)
    engine = LlmEngine(context, facts, store, speed, prefill_chunk=32, speculator=Guessing(random))
    vocabulary, jobs, sizes = backend.load(), [], set()
    replies = ReplyFactory(vocabulary)
    for number in range(40):
        earlier = random.choice(jobs[-6:]).tokens.tolist() if jobs else []
        kept = random.choice([len(earlier), len(earlier) - 9, random.randint(0, len(earlier))])
        prompt = earlier[: min(kept, 600)] + random.choices(range(3, 300), k=random.randint(1, 300))
        message = chat(token_ids=prompt, max_tokens=14, seed=number, allowed_token_ids=[70, 71])
        reply = replies.open(wire.read_request(message, SamplingDefaults()), facts.context)
        job = Recorded(reply, CacheKey("", b"1" * 16))
        job.rows, job.branch_points = [], find_branch_points((), prompt, vocabulary.piece)
        jobs.append(job)
        engine.submit(job)
        for _ in range(random.choice([0, 4, 12, 60])):
            engine.step()
            sizes.add(context.geometry.cells)
        if number % 8 == 7:
            engine.shrink()
    while engine.step():
        pass

    assert engine.fault is None
    with Bare(path, context=1024) as bare:
        for job in jobs:
            cold = bare.logits(job.tokens[:-1].tolist())[-14:]
            # GELU goes through a table of 16-bit values, which moves a few logits by 0.004.
            assert np.abs(np.array(job.rows) - cold).max() < 0.01
    assert sum(job.reused for job in jobs) > 3000
    assert 0 < sum(job.accepted for job in jobs) < sum(job.drafted for job in jobs)
    assert len(sizes) > 1 or kind == "recurrent"
    engine.close()


@pytest.mark.parametrize("kind", KINDS)
def test_a_sequence_is_only_ever_copied_whole(tmp_path, monkeypatch, kind):
    *_, context = open_model(getattr(ggufs, f"write_{kind}")(tmp_path / "m.gguf"))
    ranges, copy = [], lib.llama_memory_seq_cp
    monkeypatch.setattr(
        lib, "llama_memory_seq_cp", lambda *given: (ranges.append(given[3:]), copy(*given))
    )
    context.decode([Chunk(0, 0, [70] * 20, 1)])
    checkpoint = context.checkpoint(0)
    context.decode([Chunk(0, 20, [71] * 20, 1)])
    assert context.copy(0, 1, 40)
    assert context.branch(0, 2, checkpoint, 20)
    assert context.copy(0, 3, 30) is (kind in ("llama", "sliding_window"))
    assert set(ranges) == {(-1, -1)}
    context.close()


@pytest.mark.parametrize("kind", KINDS)
def test_a_state_is_saved_into_the_buffer_that_was_made_for_it(tmp_path, kind):
    _, facts, context = open_model(getattr(ggufs, f"write_{kind}")(tmp_path / "m.gguf"))
    store, speed = StateStore(tmp_path, 1 << 28, 0), SpeedModel(1, 0.1, 0.1)
    engine = LlmEngine(context, facts, store, speed, prefill_chunk=None)
    engine.submit(RestoreJob(range(3, 300), CacheKey("", b"1" * 16)))
    while engine.step():
        pass
    buffer = np.ones(engine.cache.buffer_bytes(bool, facts.kv_token_bytes), np.uint8)
    saved = engine.cache.snapshot(bool, buffer).payload
    assert np.shares_memory(saved, buffer)
    assert saved == engine.cache.snapshot(bool, buffer[:1]).payload
    engine.close()


def test_a_pool_that_cannot_be_made_leaves_the_old_one_with_its_contents(tiny_llama, monkeypatch):
    *_, context = open_model(tiny_llama)
    context.decode([Chunk(0, 0, [70, 71, 72], 1), Chunk(1, 0, [70, 71, 72], 1)])
    expected = context.decode([Chunk(0, 3, [73], 1)]).copy()
    create = lib.llama_init_from_model
    monkeypatch.setattr(
        lib, "llama_init_from_model", lambda m, p: None if p.n_ctx > 1024 else create(m, p)
    )
    assert (context.resize(4096), context.geometry.cells) == (False, 1024)
    assert context.decode([Chunk(1, 3, [73], 1)]) == pytest.approx(expected, abs=1e-4)
    context.close()


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({}, "auto"),
        ({"flash_attention": True}, "enabled"),
        ({"flash_attention": False}, "disabled"),
    ],
)
def test_llama_cpp_decides_on_flash_attention_unless_it_is_set(tiny_llama, caplog, settings, said):
    with caplog.at_level("DEBUG", "layaway.worker.libllama"):
        *_, context = open_model(tiny_llama, **settings)
    assert f"flash_attn = {said}" in " ".join(caplog.text.split())
    assert f"flash_attention={said != 'disabled'}" in context.geometry.state_format
    context.close()


@pytest.mark.parametrize("kind", KINDS)
def test_the_estimate_is_what_llama_cpp_allocates(tmp_path, caplog, kind):
    path = getattr(ggufs, f"write_{kind}")(tmp_path / "m.gguf", context=1 << 16)
    with caplog.at_level("DEBUG", "layaway.worker.libllama"):
        _, facts, context = open_model(path, ctx=1 << 14)
    allocated = re.findall(r"(?:KV|RS) buffer size = +([\d.]+) MiB", caplog.text)
    estimated = (context.geometry.device_bytes - facts.weight_bytes) / (1 << 20)
    assert estimated == pytest.approx(sum(map(float, allocated)), abs=0.011)
    context.decode([Chunk(0, 0, [70] * 20, 1)])
    if kind != "llama":
        assert len(context.checkpoint(0)) == pytest.approx(context.geometry.checkpoint_bytes, 0.1)
    context.close()


def test_gemma_4s_sliding_window_layers_count_for_their_window_only():
    """The shape of the 26B model: every sixth of 30 layers sees all tokens."""
    windowed = [layer % 6 != 5 for layer in range(30)]
    header = {
        "embedding_length": 2816,
        "attention.head_count": 16,
        "attention.head_count_kv": [8 if each else 2 for each in windowed],
        "attention.key_length": 512,
        "attention.value_length": 512,
        "attention.key_length_swa": 256,
        "attention.value_length_swa": 256,
        "attention.sliding_window": 1024,
        "attention.sliding_window_pattern": windowed,
    }
    values = {f"gemma4.{key}": value for key, value in header.items()}
    memory = read_memory_layout(Metadata(values | {"general.architecture": b"gemma4"}), 30)
    assert (2 * memory.token_values, 2 * memory.window_token_values) == (20_480, 204_800)
    assert (memory.window, memory.state_values) == (1024, 0)
