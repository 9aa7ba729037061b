"""Laya's wire format. The checkpoint is a stand-in, so only the answers' form means anything."""

import pytest

PATH = "/v1/systemone"
QUESTIONS = {
    "team": {"type": "choice", "instructions": "Who?", "criteria": {"sales": "money", "it": None}},
    "number": {"type": "choice", "instructions": {"ask": "Which?"}, "criteria": [1, 2.5, "x"]},
    "urgency": {"type": "score", "instructions": "How?", "criteria": ["low", {"a": 1}, "high"]},
    "angry": {"type": "noul", "instructions": "Angry?", "labels": {"true": "yes", "false": "no"}},
}
BODY = {"state": {"subject": "Refund", "amount": 1}, "questions": QUESTIONS, "model": "jev-1"}


def test_each_type_of_question_is_answered_in_layas_form(http):
    result = http.post(PATH, json=BODY).raise_for_status().json()
    team, number, urgency, angry = (result["answers"][name] for name in QUESTIONS)
    assert team["choice"] == max(team["probabilities"], key=team["probabilities"].get)
    assert team["x_jev_confidence"] == pytest.approx(2 * team["answer_confidence"] - 1, abs=1e-3)
    assert list(number["probabilities"]) == ["1", "2.5", "x"]
    assert number["choice"] in (1, 2.5, "x")
    assert urgency["legend"] == {"0": "low", "1": '{"a": 1}', "2": "high"}
    expected = sum(int(level) * p for level, p in urgency["probabilities"].items())
    assert urgency["score"] == pytest.approx(expected, abs=1e-3)
    assert angry.keys() == {"type", "noul", "confidence", "answer_confidence", "action"}
    assert result["usage"]["input_tokens"] > 0
    assert result["usage"]["truncated"] is False


def test_a_threshold_marks_the_answers_below_it(http):
    thresholds = {"choice:3-5": 1, "default": 0.01}
    answers = http.post(PATH, json=BODY | {"min_confidence": thresholds}).json()["answers"]
    assert [name for name in answers if answers[name].get("low_confidence")] == ["number"]
    assert answers["number"]["abstention"] == "abstained"
    assert answers["team"]["abstention"] == "passed"


def test_a_state_that_doesnt_fit_is_reported(http):
    usage = http.post(PATH, json=BODY | {"state": "word " * 2000}).json()["usage"]
    assert usage["truncated_questions"] == list(QUESTIONS)
    assert 0 < usage["state_tokens_dropped"] < usage["state_tokens"]


def test_a_batch_gives_what_single_requests_give(http):
    states = ["one", ["a", "list"]]
    singles = [http.post(PATH, json=BODY | {"state": state}).json() for state in states]
    batch = http.post(f"{PATH}/batch", json={"states": states, "questions": QUESTIONS}).json()
    assert batch["results"] == singles
    assert batch["total_usage"]["input_tokens"] == sum(s["usage"]["input_tokens"] for s in singles)


def question(**fields):
    return {"questions": {"q": {"type": "choice", "instructions": "Which?", **fields}}}


@pytest.mark.parametrize(
    ("fields", "status", "detail"),
    [
        ({"state": None}, 400, "state is required"),
        ({"questions": []}, 400, "questions"),
        (question(type="essay"), 422, "questions.q.type"),
        (question(criteria=[]), 422, "'q'"),
        (question(criteria=[["a"]]), 422, "label"),
        (question(type="score", criteria=["a", None]), 422, "each level"),
        (question(type="noul", criteria={"maybe": "x"}), 422, "true and false"),
        ({"min_confidence": 2}, 422, "min_confidence"),
        ({"hooks": ["x"]}, 422, "hooks"),
        ({"model": "multilingual"}, 422, "this server runs"),
    ],
)
def test_a_wrong_request_gets_layas_status_and_a_detail(http, fields, status, detail):
    response = http.post(PATH, json=BODY | fields)
    assert response.status_code == status
    assert detail in response.json()["detail"]
