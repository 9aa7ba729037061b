"""The MiniLM embedder and cross-encoder, converted and served, against transformers."""

import json
import subprocess

import numpy as np
import pytest

from layaway.client import Client
from tests.real_models.pulling import pull
from tests.support.stack import ROOT, Process

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "Where can I buy fuel for my boat?"
PASSAGES = [
    "Fuel is sold on the south quay, and fresh water on the north quay.",
    "Boats can buy diesel fuel at the marina's pump, from 8:30 until dusk.",
    "Dogs must be kept on a lead.",
    "naïve café, 東京タワー, привет!",
    "def f(x):\n    return {'a': x ** 2}",
    "The ferry left before the bakery had opened. " * 70,  # It is cut at 512 tokens.
]


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    folder = tmp_path_factory.mktemp("oracle")
    jobs = [
        {"name": "embedder", "model": EMBEDDER, "passages": PASSAGES},
        {"name": "reranker", "model": RERANKER, "passages": PASSAGES, "query": QUERY},
    ]
    (folder / "jobs.json").write_text(json.dumps(jobs))
    oracle = [ROOT / ".venv-reference/bin/python", ROOT / "tests/reference/transformers_oracle.py"]
    subprocess.run([*oracle, folder / "jobs.json", folder / "out.npz"], check=True)
    return np.load(folder / "out.npz")


@pytest.mark.parametrize(
    ("quant", "least_cosine", "score_error"), [("f32", 0.99999, 0.01), ("q8_0", 0.999, 0.1)]
)
def test_vectors_and_scores_agree(tmp_path, expected, quant, least_cosine, score_error):
    models = {
        name: {"source": pull(source, "--quant", quant)}
        for name, source in {"embedder": EMBEDDER, "reranker": RERANKER}.items()
    }
    with Process(tmp_path, "serve", models=models) as server, Client(server.address) as client:
        vectors = client.embed(PASSAGES, model="embedder", truncate=True)
        ranked = client.rerank(QUERY, PASSAGES, model="reranker", truncate=True)
    cosine = (expected["embedder/vectors"] * vectors).sum(axis=1).min()
    error = max(abs(each.score - expected["reranker/scores"][each.index]) for each in ranked)
    print(
        f"{quant}: the least cosine is {cosine:.6f}, and the largest error in a score {error:.4f}"
    )
    assert cosine > least_cosine
    assert error < score_error
