"""A real scorer process, over gRPC."""

import json
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from layaway.v1 import scorer_pb2 as pb
from tests.support.laya_gate import CASES, RECORDED
from tests.support.stack import Process

CHOICE, SCORE, NOUL = pb.QUESTION_TYPE_CHOICE, pb.QUESTION_TYPE_SCORE, pb.QUESTION_TYPE_NOUL


def text(value):
    return pb.Content(text=value)


def question(kind=CHOICE, labels=("a", "b"), **fields):
    options = [pb.QuestionOption(label=label) for label in labels]
    return pb.Question(
        **{"type": kind, "instructions": text("Which?"), "options": options} | fields
    )


def request(*questions, **fields):
    return pb.ScoreRequest(**{"state": text("Hello"), "questions": questions} | fields)


@pytest.fixture(scope="module")
def scorer(tiny_laya, tmp_path_factory):
    """Its first tier is never sure, so that Classify reaches Laya whenever it may."""
    folder = tmp_path_factory.mktemp("server")
    with Process(folder, "scorer", laya=tiny_laya, classifier_confidence=1) as process:
        process.stub.Score(request())
        yield process


def test_every_type_of_question_is_answered_as_the_reference_answers_it(scorer):
    levels = [text("calm"), pb.Content(json='{"tone":"cross","n":1}'), pb.Content(json="3")]
    sides = [pb.QuestionOption(label="no"), pb.QuestionOption(label="y", description=text("now"))]
    reply = scorer.stub.Score(
        request(
            question(
                SCORE,
                id="anger",
                instructions=text("How angry is the writer? " * 6),
                options=[pb.QuestionOption(description=level) for level in levels],
            ),
            question(NOUL, id="worded", instructions=text("Is it urgent?"), options=sides),
            question(
                labels="abcdefg", instructions=text("Pick."), option_order=[3, 0, 6, 1, 2, 5, 4]
            ),
            state=pb.Content(json=json.dumps(CASES["mixed lengths"]["state"], indent=2)),
        )
    )
    recorded = json.loads((RECORDED / "old-style.json").read_text())["mixed lengths"]
    expected = recorded["answers"]
    anger, worded, reordered = reply.answers
    assert [answer.id for answer in reply.answers] == ["anger", "worded", "2"]
    assert anger.score == pytest.approx(expected["anger"]["score"], abs=1e-4)
    assert anger.confidence == pytest.approx(expected["anger"]["confidence"], abs=1e-4)
    assert worded.noul == pytest.approx(expected["worded"]["noul"], abs=1e-4)
    assert reordered.choice == expected["reordered"]["choice"]
    assert (reply.model, reply.state_tokens) == ("tiny", recorded["usage"]["state_tokens"])
    assert reply.input_tokens == sum(answer.usage.input_tokens for answer in reply.answers)


def test_a_single_option_is_chosen_with_certainty(scorer):
    [answer] = scorer.stub.Score(request(question(labels=["cpu"]))).answers
    assert (answer.choice, answer.probabilities, answer.confidence) == ("cpu", [1], 1)


def test_what_was_dropped_or_cut_is_reported(scorer):
    crowded = question(labels=[f"desk {n}" for n in range(100)])
    reply = scorer.stub.Score(request(crowded, state=text("字" * 50_000)))
    usage = reply.answers[0].usage
    assert usage.input_tokens == 512
    assert reply.state_tokens - 512 < usage.state_tokens_dropped < reply.state_tokens == 150_000
    assert (usage.tokens_per_option, usage.distinct_options) == (4, 1)


def test_short_questions_share_forward_passes(scorer):
    before = scorer.metric("layaway_scorer_batches_total")
    assert len(scorer.stub.Score(request(*[question()] * 64)).answers) == 64
    assert scorer.metric("layaway_scorer_batches_total") - before <= 8


def test_concurrent_callers_each_get_their_own_answer(scorer):
    def ask(number):
        reply = scorer.stub.Score(request(question(), state=text(f"{number} " * number)))
        return reply.answers[0].probabilities[0]

    alone = [ask(number) for number in range(16)]
    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(ask, range(16))) == pytest.approx(alone, abs=1e-4)
    assert len({round(probability, 3) for probability in alone}) > 8


def many(count):
    return [str(number) for number in range(count)]


BAD_REQUESTS = {
    "state is required": request(state=None),
    "state has 50001 characters; the limit is 50000": request(state=text("x" * 50_001)),
    "state.json is not valid JSON": request(state=pb.Content(json="{oops")),
    "state.json is not valid JSON text: 'utf-8'": request(state=pb.Content(json='"\\ud800"')),
    "state.json is not valid JSON text: max": request(state=pb.Content(json="[" * 100_000)),
    "questions has 65 entries; the limit is 64": request(*[question()] * 65),
    "600 options in all; the limit is 512": request(*[question(labels=many(100))] * 6),
    "questions[0].options has 101 entries": request(question(labels=many(101))),
    "1 to 100 options; it has 0": request(question(labels=[])),
    "1 to 32 options; it has 33": request(question(SCORE, many(33))),
    "level 0 has no description": request(question(SCORE)),
    "false and then true; it has 1": request(question(NOUL, ["yes"])),
    "2 options have the label 'a'": request(question(labels="aba")),
    "2 questions have the id 'q'": request(question(id="q"), question(id="q")),
    "questions[0].type": request(question(pb.QUESTION_TYPE_UNSPECIFIED)),
    "instructions are empty": request(question(instructions=text(" "))),
    "option_order": request(question(option_order=[1, 1])),
    "max_tokens is 0": request(question(), max_tokens=0),
    "max_question_tokens is 9000": request(question(), max_question_tokens=9000),
    "of its 100 options fit in 64 tokens": request(question(labels=many(100)), max_tokens=64),
}


@pytest.mark.parametrize("cause", BAD_REQUESTS)
def test_a_bad_request_is_refused_with_its_cause(scorer, cause):
    with pytest.raises(grpc.RpcError) as refusal:
        scorer.stub.Score(BAD_REQUESTS[cause])
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert cause in refusal.value.details()


def test_a_caller_may_take_the_first_tier_and_come_back_for_laya(scorer):
    def classify(wait_ms):
        return scorer.stub.Classify(pb.ClassifyRequest(text="Tell me more", laya_wait_ms=wait_ms))

    first = classify(0)
    assert (first.tier, first.unsure, first.cached) == (pb.CLASS_TIER_CLASSIFIER, True, False)
    assert first.laya_state == pb.LAYA_STATE_READY
    assert sum(each.probability for each in first.probabilities) == pytest.approx(1)
    assert first.probabilities[0] == pb.ClassProbability(
        name=first.request_class, probability=first.confidence
    )
    second = classify(60_000)
    assert (second.tier, second.unsure, second.cached) == (pb.CLASS_TIER_LAYA, False, False)
    third = classify(0)
    assert (third.tier, third.cached) == (pb.CLASS_TIER_LAYA, True)
    assert third.probabilities == second.probabilities
    assert scorer.metric("layaway_scorer_decisions_total", tier="laya") == 2
    assert scorer.metric("layaway_scorer_scoring_seconds_count", method="classify") >= 3
    assert "Tell me more" not in scorer.log


@pytest.mark.parametrize(
    ("prompt", "is_long"),
    [("", False), ("字" * 1023, False), ("字" * 1024, True), ("word " * 1_000_000, True)],
    ids=["empty", "1023 characters", "1024 characters", "5 MB"],
)
def test_the_size_gate_counts_characters(scorer, prompt, is_long):
    reply = scorer.stub.Classify(pb.ClassifyRequest(text=prompt, laya_wait_ms=0))
    assert (reply.request_class == "long_doc") == (reply.tier == pb.CLASS_TIER_SIZE) == is_long


def test_with_laya_off_the_first_tier_decides_and_keys_are_demanded(tmp_path):
    prompt = pb.ClassifyRequest(text="Write a Python function that reverses a list.")
    key = [("authorization", "Bearer secret")]
    with Process(tmp_path, "scorer", service_key="secret") as scorer:
        reply = scorer.stub.Classify(prompt, metadata=key)
        assert (reply.request_class, reply.laya_state) == ("code", pb.LAYA_STATE_OFF)
        with pytest.raises(grpc.RpcError, match="--laya off") as off:
            scorer.stub.Score(request(question()), metadata=key)
        assert off.value.code() == grpc.StatusCode.FAILED_PRECONDITION
        for call, message in ((scorer.stub.Classify, prompt), (scorer.stub.Score, request())):
            with pytest.raises(grpc.RpcError) as refusal:
                call(message)
            assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED
        assert scorer.stop() == 0
