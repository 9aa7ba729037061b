import errno
import json
import subprocess
import sys
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
import pytest

from layaway.shared.errors import FailedPrecondition, InvalidArgument
from layaway.worker.models import fetch, quants
from tests.support import ggufs
from tests.support.bare_llama import Bare
from tests.support.checkpoints import BYTE_LEVEL, PROBE, VARIANTS, bpe, write_checkpoint

# `make test-reference` checks these against transformers.
RECORDED = Path(__file__).with_name("transformers_logits.npz")


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "tiny"


def last_logits(model):
    with Bare(model.path) as bare:
        return bare.logits(PROBE)[-1]


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_conversion_gives_the_logits_of_transformers(folder, variant):
    model = fetch(str(write_checkpoint(folder, **VARIANTS[variant])), "f32")

    np.testing.assert_allclose(last_logits(model), np.load(RECORDED)[variant], atol=1e-3)


@pytest.mark.parametrize("dtype", ["BF16", "F16"])
def test_sixteen_bit_weights_are_widened_exactly(tmp_path, dtype):
    def to_seven_bits(tensors):
        tensors.update({name: np.round(values * 64) / 64 for name, values in tensors.items()})

    narrow = write_checkpoint(tmp_path / "narrow", dtype=dtype, edit=to_seven_bits)
    wide = write_checkpoint(tmp_path / "wide", edit=to_seven_bits)

    assert np.array_equal(*(last_logits(fetch(str(each), "f32")) for each in (narrow, wide)))


def test_shards_convert_to_the_same_file_as_one_piece(tmp_path):
    whole = fetch(str(write_checkpoint(tmp_path / "whole")))
    sharded = fetch(str(write_checkpoint(tmp_path / "sharded", shards=3)))

    assert sharded.fingerprint == whole.fingerprint


def test_quantizations_stay_close_and_share_a_source_fingerprint(tmp_path, folder):
    write_checkpoint(folder)
    models = [fetch(str(folder), quant) for quant in ("f32", "F16", "bf16", "q8_0", "q5_k_m")]
    other_weights = fetch(str(write_checkpoint(tmp_path / "other", seed=1)))

    assert [model.quantization for model in models] == ["F32", "F16", "BF16", "Q8_0", "Q5_K_M"]
    for model in models:
        assert np.corrcoef(last_logits(model), np.load(RECORDED)["plain"])[0, 1] > 0.9
    assert len({model.fingerprint for model in models}) == len(models)
    # Saved states hold this value: its definition may never change.
    assert {model.source_fingerprint for model in models} == {"4d2a06035a4f51b538a6c91695ecd00e"}
    assert other_weights.source_fingerprint != models[0].source_fingerprint


def test_an_unknown_quantization_lists_the_known_ones(folder):
    with pytest.raises(InvalidArgument, match=r"'q9'.*q8_0.*q4_k_m"):
        fetch(str(write_checkpoint(folder)), "q9")
    for quant in quants.THROUGH_LLAMA_CPP:
        assert hasattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{quant.upper()}")


def test_the_tokenizer_its_template_and_its_end_tokens_are_carried_over(folder):
    opens_with_bos = {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": "<|im_start|>"}}, {"Sequence": {"id": "A"}}],
        "special_tokens": {"<|im_start|>": {"ids": [ggufs.IM_START]}},
    }
    write_checkpoint(folder, tokenizer={"post_processor": opens_with_bos})
    (folder / "generation_config.json").write_text('{"eos_token_id": [2, 300]}')
    (folder / "chat_template.jinja").write_text("{{ messages }}")

    model = fetch(str(folder))

    with Bare(model.path) as bare:
        the = ggufs.TOKENS.index("Ġthe")
        assert bare.tokenize(" the<|im_end|>") == [ggufs.IM_START, the, ggufs.IM_END]
        assert [bare.ends_reply(token) for token in (2, 300, 301)] == [True, True, False]
    template = gguf.GGUFReader(model.path).get_field("tokenizer.chat_template")
    assert template.contents() == "{{ messages }}"


def set_tensor(name, values):
    return lambda tensors: tensors.update({name: values})


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"architectures": ["GPT2LMHeadModel"]}, "architecture is GPT2LMHeadModel"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 4}}, "rope_type .* 'yarn'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 4}}, "rope_type .* 'dynamic'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "gelu"}, "hidden_act .* 'gelu'"),
        ({"quantization_config": {"bits": 4}}, "already quantized"),
        ({"tokenizer": {"model": bpe(byte_fallback=True)}}, "SentencePiece"),
        ({"tokenizer": {"model": bpe(ignore_merges=True)}}, "pre-tokenizer"),
        ({"tokenizer": {"model": {"type": "BPE"}}}, "malformed"),
        ({"tokenizer": {"pre_tokenizer": {"type": "Whitespace"}}}, r"pre-tokenizer \(Whitespace"),
        ({"tokenizer": {"pre_tokenizer": BYTE_LEVEL | {"add_prefix_space": True}}}, "pre-token"),
        ({"tokenizer": {"normalizer": {"type": "NFKC"}}}, "normalizer NFKC"),
        ({"vocab_size": 100}, "vocab_size is 100"),
        ({"edit": lambda tensors: tensors.pop("lm_head.weight")}, "lm_head.weight is missing"),
        ({"edit": set_tensor("model.q_norm.weight", np.ones(4, "f"))}, "q_norm.weight has no"),
        ({"edit": set_tensor("model.norm.weight", np.ones(4, "f"))}, r"shape \(4,\), not \(64,\)"),
        ({"edit": set_tensor("model.norm.weight", np.ones(64, "b"))}, "weights are I8"),
        ({"edit": set_tensor("model.norm.weight", np.full(64, np.nan, "f"))}, "NaN"),
        ({"edit": set_tensor("lm_head.weight", np.full((320, 64), 1e9, "f"))}, "bf16"),
        (
            {
                "tie_word_embeddings": True,
                "edit": set_tensor("lm_head.weight", np.ones((320, 64), "f")),
            },
            "isn't the embedding",
        ),
    ],
)
def test_what_cannot_be_converted_exactly_is_refused(folder, cache, options, cause):
    write_checkpoint(folder, **options)

    with pytest.raises(FailedPrecondition, match=f"{folder} exactly: .*{cause}.*Use a GGUF"):
        fetch(str(folder))
    assert not list(cache.glob("*.gguf*"))


def test_a_sentencepiece_model_file_is_refused(folder):
    (write_checkpoint(folder) / "tokenizer.json").rename(folder / "tokenizer.model")

    with pytest.raises(FailedPrecondition, match="SentencePiece"):
        fetch(str(folder))


def test_a_sliding_window_becomes_the_context_length(folder):
    write_checkpoint(folder, **VARIANTS["mistral"] | {"sliding_window": 128})

    assert fetch(str(folder)).context_length == 128


@pytest.mark.parametrize(
    "name", ["config.json", "tokenizer.json", "model-00002-of-00002.safetensors"]
)
def test_a_truncated_or_missing_file_is_named(folder, name):
    file = write_checkpoint(folder, shards=2) / name

    file.write_bytes(file.read_bytes()[:-10])
    with pytest.raises(FailedPrecondition, match=name):
        fetch(str(folder))
    file.unlink()
    with pytest.raises(FailedPrecondition, match=name):
        fetch(str(folder))


def test_a_conversion_is_kept_until_its_checkpoint_changes(folder):
    first = fetch(str(write_checkpoint(folder)))
    inode = first.path.stat().st_ino

    assert fetch(str(folder)) == first
    assert first.path.stat().st_ino == inode
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 64}))
    assert fetch(str(folder)).context_length == 64


def test_a_damaged_cache_heals(folder, cache):
    first = fetch(str(write_checkpoint(folder)))

    first.path.write_bytes(b"GGUF")
    assert fetch(str(folder)) == first
    next(cache.glob("records/*.json")).write_text('{"files": 1')
    assert fetch(str(folder)) == first


def test_a_full_disk_is_reported_and_leaves_nothing_behind(folder, cache, monkeypatch):
    def no_space(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(gguf.GGUFWriter, "write_tensor_data", no_space)

    with pytest.raises(FailedPrecondition, match=f"{folder}.*No space left"):
        fetch(str(write_checkpoint(folder)))
    assert not list(cache.glob("*.gguf*"))


def test_processes_that_race_convert_once(folder):
    script = (
        "import sys; from layaway.worker.models import fetch, preparing;"
        "print(flush=True); input(); stat = fetch(sys.argv[1]).path.stat();"
        "print(stat.st_ino, stat.st_mtime_ns)"
    )
    command = [sys.executable, "-c", script, write_checkpoint(folder)]
    racers = [
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        for _ in range(3)
    ]
    for racer in racers:
        racer.stdout.readline()
    for racer in racers:
        racer.stdin.write(b"\n")

    assert len({racer.communicate()[0] for racer in racers}) == 1
    assert [racer.returncode for racer in racers] == [0, 0, 0]
