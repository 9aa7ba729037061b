"""Work that would abort llama.cpp if it were passed on whole, or that its samplers abort on."""

import math

import pytest

from layaway.v1 import generation_pb2 as pb
from tests.support.calls import greedy, reply, together
from tests.support.stack import ROOT, Process

BATCH = 32
LONG = [3 + index % 250 for index in range(20 * BATCH + 1)]


@pytest.fixture(scope="module")
def stub(tmp_path_factory, tiny_llama):
    """`narrow` has the smallest batch, and `wide` a batch with fewer rows of output than tokens."""
    models = {
        "narrow": {"source": tiny_llama, "batch": BATCH},
        "wide": {"source": tiny_llama, "batch": 1024},
        "crowded": {"source": tiny_llama, "batch": BATCH, "slots": 2 * BATCH, "ctx": 128},
    }
    folder = tmp_path_factory.mktemp("worker")
    with Process(folder, "worker", models=models, threads=1) as worker:
        yield worker.stub


def test_prompts_that_are_each_many_batches_long_are_read_together(stub):
    requests = [greedy(model="narrow", token_ids=[70 + n, *LONG]) for n in range(4)]
    assert [len(result.ids) for result in together(stub, requests)] == [12] * 4


def test_more_replies_run_than_the_batch_has_tokens(stub):
    requests = [greedy(model="crowded", token_ids=[70 + n], max_tokens=60) for n in range(64)]
    assert [len(result.ids) for result in together(stub, requests)] == [60] * 64


@pytest.mark.parametrize("model", ["narrow", "wide"])
def test_an_evaluation_may_want_more_rows_than_a_step_has(stub, model):
    request = pb.EvaluateLogprobsRequest(model=model, token_ids=LONG, activate=True)
    logprobs = stub.EvaluateLogprobs(request, timeout=120).logprobs

    assert len(logprobs) == len(LONG) - 1
    assert all(-math.inf < each < 0 for each in logprobs)


@pytest.mark.parametrize("model", ["narrow", "wide"])
def test_an_embedding_may_want_more_rows_than_a_step_has(stub, model):
    request = pb.EmbedRequest(model=model, inputs=[{"token_ids": LONG}] * 2, activate=True)
    embeddings = stub.Embed(request, timeout=120).embeddings

    assert [math.hypot(*each.values) for each in embeddings] == pytest.approx([1, 1], abs=1e-3)


def test_a_prompt_that_is_wholly_cached_still_has_logits_to_sample(stub):
    reply(stub, model="wide", token_ids=LONG, max_tokens=1)
    again = reply(stub, model="wide", token_ids=LONG, max_tokens=1)

    assert (len(again.ids), again.usage.reused_tokens) == (1, len(LONG) - 1)


def test_llama_cpps_samplers_and_grammars_are_never_called():
    sources = list((ROOT / "worker_service/layaway").rglob("*.py"))
    assert sources
    assert [path for path in sources if "llama_sampler" in path.read_text()] == []
