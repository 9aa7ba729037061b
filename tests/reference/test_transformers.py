"""Conversions, and the worker that runs them, against transformers.

With LAYAWAY_RECORD=1 this also rewrites the logits that `make test` compares with.
"""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from layaway.v1 import generation_pb2 as pb
from layaway.v1 import worker_pb2
from layaway.worker.models import fetch
from layaway.worker.models.conversion.vocabulary import LLAMA_3_PATTERN
from layaway.worker.models.tokenizer_folder import fetch_tokenizer
from tests.models.test_conversion import RECORDED
from tests.support.bare_llama import Bare
from tests.support.checkpoints import BYTE_LEVEL, PROBE, VARIANTS, bpe, write_checkpoint
from tests.support.stack import ROOT, Process

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PASSAGE = (
    "The ferry left at 6:45, before the bakery had opened, and by the time it cleared the harbour "
    "wall the rain had thinned to mist. Most of the passengers were asleep. A boy in a yellow coat "
    "counted the buoys aloud, lost his place at seventeen, and began again from one."
)
TEXTS = [
    PASSAGE,
    "  two leading spaces,\ttabs\t\tand\n\n\nblank lines \r\n ",
    "I'm sure they'LL pay 1234567.89 for 3½ of it, won't you",
    "def f(x):\n    return {'a': x ** 2}  # note\n",
    "naïve café, 東京タワー, привет, مرحبا, 👩‍👩‍👧 🎉",
    "<|im_start|>user\nHello<|im_end|>\n",
]
LLAMA_3_SPLIT = {
    "type": "Split",
    "pattern": {"Regex": LLAMA_3_PATTERN},
    "behavior": "Isolated",
    "invert": False,
}


def smol_bpe(**overrides):
    """A real vocabulary, in which a wrong split shows."""
    model = json.loads((fetch_tokenizer(SMOL) / "tokenizer.json").read_text())["model"]
    return bpe(vocab=model["vocab"], merges=model["merges"], **overrides)


@pytest.fixture(scope="module")
def passage():
    with Bare(fetch(SMOL).path) as model:
        return model.tokenize(PASSAGE)


@pytest.fixture(scope="module")
def variants(tmp_path_factory):
    root = tmp_path_factory.mktemp("variants")
    return {name: str(write_checkpoint(root / name, **VARIANTS[name])) for name in VARIANTS}


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    root = tmp_path_factory.mktemp("tokenizers")
    llama_3 = {
        "model": smol_bpe(ignore_merges=True),
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [LLAMA_3_SPLIT, BYTE_LEVEL | {"use_regex": False}],
        },
    }
    families = {"gpt-2": {"model": smol_bpe()}, "llama-bpe": llama_3}
    return {"smollm": SMOL} | {
        name: str(write_checkpoint(root / name, tokenizer=tokenizer, vocab_size=49152))
        for name, tokenizer in families.items()
    }


@pytest.fixture(scope="module")
def expected(tmp_path_factory, passage, variants, tokenizers):
    jobs = [{"name": "smol", "model": SMOL, "tokens": passage}]
    jobs += [{"name": name, "model": model, "tokens": PROBE} for name, model in variants.items()]
    jobs += [{"name": name, "model": model, "texts": TEXTS} for name, model in tokenizers.items()]
    folder = tmp_path_factory.mktemp("oracle")
    (folder / "jobs.json").write_text(json.dumps(jobs))
    oracle = [
        ROOT / ".venv-reference/bin/python",
        Path(__file__).with_name("transformers_oracle.py"),
    ]
    subprocess.run([*oracle, folder / "jobs.json", folder / "out.npz"], check=True)
    return np.load(folder / "out.npz")


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    models = {"smol": {"source": SMOL, "quant": "f16", "ctx": 512}}
    fetch(SMOL, "f16")
    with Process(tmp_path_factory.mktemp("worker"), "worker", models=models) as process:
        process.stub.Activate(worker_pb2.ModelRequest(model="smol"))
        yield process.stub


@pytest.mark.parametrize(("quant", "tolerance"), [("f32", 0.002), ("f16", 0.1)])
def test_a_real_models_logits_agree(expected, passage, quant, tolerance):
    with Bare(fetch(SMOL, quant).path) as model:
        error = np.abs(model.logits(passage) - expected["smol/logits"]).max()

    print(f"{quant}: the largest logit error over {len(passage)} tokens is {error:.2g}")
    assert error < tolerance


def test_the_default_quantization_keeps_the_distribution(expected, passage):
    def log_softmax(logits):
        return logits - np.logaddexp.reduce(logits.astype(np.float64), axis=1, keepdims=True)

    with Bare(fetch(SMOL).path) as model:
        ours, theirs = log_softmax(model.logits(passage)), log_softmax(expected["smol/logits"])
    divergence = (np.exp(theirs) * (theirs - ours)).sum(axis=1).mean()

    print(f"q8_0: the mean KL divergence is {divergence:.2g}")
    assert divergence < 0.01


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_variant_of_the_architecture_agrees(expected, variants, variant):
    with Bare(fetch(variants[variant], "f32").path) as model:
        np.testing.assert_allclose(model.logits(PROBE), expected[f"{variant}/logits"], atol=1e-3)


def test_the_recorded_logits_are_those_of_transformers(expected):
    current = {variant: expected[f"{variant}/logits"][-1] for variant in VARIANTS}
    if os.environ.get("LAYAWAY_RECORD"):
        np.savez(RECORDED, **current)

    for variant, logits in current.items():
        np.testing.assert_allclose(np.load(RECORDED)[variant], logits, atol=2e-4)


@pytest.mark.parametrize("family", ["smollm", "gpt-2", "llama-bpe"])
def test_each_family_of_tokenizer_agrees(expected, tokenizers, family):
    with Bare(fetch(tokenizers[family]).path) as model:
        for index, text in enumerate(TEXTS):
            assert model.tokenize(text) == expected[f"{family}/{index}"].tolist(), text


def test_a_workers_perplexity_is_within_one_percent(expected, passage, worker):
    result = worker.EvaluateLogprobs(pb.EvaluateLogprobsRequest(model="smol", text=PASSAGE))

    print(f"perplexity: {result.perplexity:.4f}, against {expected['smol/perplexity']:.4f}")
    assert len(result.logprobs) == len(passage) - 1
    assert result.perplexity == pytest.approx(expected["smol/perplexity"], rel=0.01)


def test_a_workers_embedding_is_the_normalised_mean_of_the_hidden_states(expected, worker):
    request = pb.EmbedRequest(model="smol", inputs=[pb.Input(text=PASSAGE)])
    (embedding,) = worker.Embed(request).embeddings
    error = np.abs(np.array(embedding.values) - expected["smol/embedding"]).max()

    print(f"embedding: the largest error is {error:.2g}")
    assert error < 1e-3
