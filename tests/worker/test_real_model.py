"""SmolLM2-135M on a worker."""

import pytest

from layaway.v1 import generation_pb2 as pb
from tests.support.calls import first_token, greedy, model_status, reply
from tests.support.stack import Process


@pytest.fixture(scope="module")
def stub(tmp_path_factory, smol):
    # An evaluation of several steps takes KV cells between a reply's, which changes the order of
    # that reply's sums. So its steps mustn't shrink when the machine is busy.
    models = {"m": {"source": smol, "prefill_chunk": 64}}
    with Process(tmp_path_factory.mktemp("smol"), "worker", models=models, ctx=1024) as worker:
        yield worker.stub


def test_it_names_the_capital_of_france(stub):
    assert "Paris" in reply(stub, "What is the capital of France?").text


def test_info_gives_the_facts_of_the_file(stub):
    status = model_status(stub, "m")
    facts = (status.format, status.architecture, status.quantization, status.parameters)
    assert facts == ("gguf", "llama", "Q8_0", 134_515_008)


def test_sense_is_less_perplexing_than_nonsense(stub):
    def perplexity(text):
        request = pb.EvaluateLogprobsRequest(text=text, activate=True)
        return stub.EvaluateLogprobs(request).perplexity

    assert 10 * perplexity("The capital of France is Paris.") < perplexity(
        "Paris of The is capital"
    )


def test_an_evaluation_during_a_reply_changes_none_of_its_logits(stub):
    fields = {"max_tokens": 48, "logprobs": True, "ignore_eos": True, "speculation": False}
    alone = stub.GenerateOnce(greedy("Tell me about owls.", cache_salt="alone", **fields))
    stream = stub.Generate(greedy("Tell me about owls.", cache_salt="beside", **fields))
    logprobs = list(first_token(stream).logprobs)
    stub.EvaluateLogprobs(pb.EvaluateLogprobsRequest(text="Larks are up before the sun. " * 3))
    assert model_status(stub, "m").work, "the reply should still be running"
    logprobs += [each for event in stream for each in event.token.logprobs]
    assert logprobs == list(alone.logprobs)


def test_a_copy_is_drafted_from_the_prompt(stub):
    line = (
        "The harbour master counts nine grey boats at dawn and writes their names in a red book. "
    )
    drafted = reply(stub, prompt=(line * 3).strip(), max_tokens=30)
    plain = reply(stub, prompt=(line * 3).strip(), max_tokens=30, speculation=False)
    assert drafted.text == plain.text
    assert drafted.usage.accepted_tokens > 0
    assert (plain.usage.drafted_tokens, plain.usage.steps) == (0, 30)
