import json
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from layaway.shared.errors import FailedPrecondition, InvalidArgument, LayawayError
from layaway.shared.settings.models import ModelSettings
from layaway.worker.backends.base import Capability, Chunk
from layaway.worker.backends.ck.backend import CompiledBackend
from layaway.worker.backends.ck.vocabulary import FolderVocabulary
from layaway.worker.devices import Device
from layaway.worker.models import fetch
from tests.support import ggufs
from tests.support.bare_llama import Bare
from tests.support.checkpoints import PROBE, VARIANTS, write_checkpoint
from tests.support.ck import TRIGGER, build_model, with_fault

PLENTY = 1 << 30


def backend_for(table, **overrides):
    return CompiledBackend(ModelSettings(**table | overrides), Device())


@contextmanager
def active(table):
    backend = backend_for(table)
    backend.inspect()
    try:
        yield backend.activate(PLENTY)
    finally:
        backend.unload()


def logits(context, tokens, start=0, outputs=1):
    return context.decode([Chunk(0, start, tokens, outputs)]).copy()


@pytest.fixture(scope="module")
def context(compiled):
    with active(compiled) as context:
        yield context


@pytest.mark.parametrize("variant", ["plain", "tied", "wide heads", "linear rope", "llama3 rope"])
def test_logits_agree_with_llama_cpp(tmp_path, monkeypatch, variant):
    monkeypatch.setenv("LAYAWAY_CACHE_DIR", str(tmp_path))
    table = build_model(tmp_path, **VARIANTS[variant])

    with active(table) as context, Bare(fetch(table["tokenizer"], "f32").path) as llama_cpp:
        ours = logits(context, PROBE, outputs=8)
        np.testing.assert_allclose(ours, llama_cpp.logits(PROBE)[-8:], atol=1e-3)


def test_a_library_that_writes_a_row_a_token_gives_the_same_logits(compiled, context):
    with active(with_fault(compiled, "ROW_PER_TOKEN")) as other:
        np.testing.assert_allclose(logits(other, PROBE), logits(context, PROBE), atol=1e-4)


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.lists(st.tuples(st.integers(0, 200), st.integers(1, 40)), min_size=1, max_size=5))
def test_any_series_of_trims_and_chunks_equals_one_pass(context, steps):
    tokens = []
    for step, (keep, count) in enumerate(steps):
        del tokens[keep:]
        assert context.trim(0, len(tokens))
        chunk = [3 + (step * 101 + index * 37) % 300 for index in range(count)]
        assert len(logits(context, chunk, start=len(tokens), outputs=0)) == 0
        tokens += chunk

    stepwise = logits(context, [7], start=len(tokens))

    np.testing.assert_allclose(stepwise, logits(context, [*tokens, 7]), atol=1e-4)


def test_a_full_context_damages_no_canary(context):
    full = (PROBE * 6)[: context.geometry.cells]

    assert np.isfinite(logits(context, full)).all()
    context.verify()


def test_facts_come_without_allocating(compiled, tmp_path, monkeypatch):
    monkeypatch.setenv("LAYAWAY_CACHE_DIR", str(tmp_path))
    tied = fetch(str(write_checkpoint(tmp_path / "tied", **VARIANTS["tied"])))
    backend = backend_for(with_fault(compiled, "NO_MEMORY"), ctx=4096, slots=8)

    facts = backend.inspect()

    assert (facts.format, facts.architecture, facts.context, facts.slots) == ("ck", "llama", 256, 1)
    assert facts.parameters == tied.parameters
    assert not facts.capabilities & {Capability.KV_CACHE, Capability.EMBEDDINGS}
    with pytest.raises(FailedPrecondition, match=r"needs \d+ bytes, and 1000 are free"):
        backend.activate(1000)
    with pytest.raises(FailedPrecondition, match="ck_model_create failed"):
        backend.activate(PLENTY)


def test_it_gives_the_same_logits_after_every_transition(compiled):
    backend = backend_for(compiled)
    backend.inspect()
    backend.unload()
    seen = []
    for leave in (backend.load, backend.unload, backend.unload):
        context = backend.activate(PLENTY)
        seen.append(logits(context, PROBE))
        context.close()
        leave()
    backend.unload()

    assert all(np.array_equal(each, seen[0]) for each in seen)


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"library": None}, "needs a `library`"),
        ({"library": "/no/libmodel.so"}, "/no/libmodel.so doesn't exist"),
        ({"library": __file__}, "can't open the library"),
        ({"source": "/no/weights.bin"}, "/no/weights.bin doesn't exist"),
        ({"tokenizer": None}, "needs a `tokenizer`"),
        ({"tokenizer": str(Path(__file__).parent)}, "has no tokenizer.json"),
    ],
)
def test_a_wrong_setting_is_named(compiled, overrides, cause):
    with pytest.raises(LayawayError, match=cause):
        backend_for(compiled, **overrides).inspect()


def test_a_gpu_worker_refuses_it(compiled):
    with pytest.raises(FailedPrecondition, match="runs on the CPU"):
        CompiledBackend(ModelSettings(**compiled), Device("cuda0", kind="gpu")).inspect()


def test_a_library_without_a_configuration_is_refused(compiled):
    with pytest.raises(FailedPrecondition, match="ck_model_get_config returned NULL"):
        backend_for(with_fault(compiled, "NO_CONFIG")).inspect()


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-1], lambda data: data + b"\0", lambda data: b"X" + data[1:]]
)
def test_a_failed_weight_load_can_be_tried_again(compiled, tmp_path, damage):
    sound, weights = Path(compiled["source"]).read_bytes(), tmp_path / "weights.bin"
    weights.write_bytes(damage(sound))
    backend = backend_for(compiled, source=str(weights))
    backend.inspect()

    with pytest.raises(FailedPrecondition, match=f"can't load the weights {weights}"):
        backend.load()
    backend.unload()
    weights.write_bytes(sound)
    assert backend.load().size == ggufs.VOCAB_SIZE
    backend.unload()


def test_a_damaged_canary_is_found(compiled):
    with active(with_fault(compiled, "DAMAGE_CANARY")) as context:
        logits(context, [3 + ord(TRIGGER)])

        with pytest.raises(FailedPrecondition, match="counts 1 damaged"):
            context.verify()


def test_the_vocabulary_spells_any_text_and_keeps_control_tokens_apart(compiled):
    vocabulary = FolderVocabulary(Path(compiled["tokenizer"]), ggufs.VOCAB_SIZE + 4)
    text = " the naïve 🎉<|im_end|>"

    as_text, parsed = vocabulary.tokenize(text), vocabulary.tokenize(text, parse_special=True)

    assert vocabulary.control_tokens.isdisjoint(as_text)
    assert parsed[-1] == vocabulary.eos == ggufs.IM_END
    for tokens in (as_text, parsed):
        assert b"".join(map(vocabulary.piece, tokens)).decode() == text
        assert vocabulary.detokenize(tokens) == text
    padding = ggufs.VOCAB_SIZE
    assert (vocabulary.piece(padding), vocabulary.detokenize([padding])) == (b"", "")
    with pytest.raises(InvalidArgument, match="324 is outside the vocabulary of 324"):
        vocabulary.piece(324)


def test_sentencepiece_tokens_are_spelt_with_spaces_and_bytes(tmp_path):
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a"]
    vocab = {token: index for index, token in enumerate(tokens)}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first"},
        "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}]},
        "model": {"type": "BPE", "vocab": vocab, "merges": ["▁ a"], "byte_fallback": True},
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "</s>"}')

    vocabulary = FolderVocabulary(tmp_path, len(vocab))

    assert [vocabulary.piece(token) for token in vocabulary.tokenize("a\n")] == [b" a", b"\n"]


def test_a_tokenizer_larger_than_the_library_is_refused(compiled):
    with pytest.raises(FailedPrecondition, match="token 319, and the library's vocab_size is 300"):
        FolderVocabulary(Path(compiled["tokenizer"]), 300)
