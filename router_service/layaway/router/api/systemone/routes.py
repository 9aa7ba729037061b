"""POST /v1/systemone and /v1/systemone/batch: Laya's own wire format, answered by the scorer."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

from pydantic import Field
from starlette.responses import Response

from layaway.router.api.http.bodies import Body, Count
from layaway.router.api.http.errors import BadRequest, message_of
from layaway.router.api.http.protocol import Call, HttpProtocol, json_response
from layaway.router.api.shapes.errors import error_object
from layaway.router.api.systemone.questions import QuestionBody, to_content
from layaway.shared.errors import InvalidArgument, LayawayError
from layaway.v1 import scorer_pb2 as pb

_MOST = 64
_CHECKPOINTS = {
    "english": "english",
    "multilingual": "multilingual",
    "typed-decisions": "typed-decisions",
    "convaiinnovations/laya-multilingual": "multilingual",
    "convaiinnovations/laya-typed-decisions": "typed-decisions",
}
_HOOKS = ("hooks", "on_predict_start", "on_predict_end", "hooks_raise", "hooks_timeout")
_BUCKETS = ((2, "2"), (5, "3-5"), (10, "6-10"))

Threshold = Annotated[float, Field(ge=0, le=1, strict=True)]
Bucket = Annotated[str, Field(pattern=r"^(default|(choice|score|noul):(2|3-5|6-10|11\+))$")]


class ScoreBody(Body):
    unsupported = dict.fromkeys(_HOOKS, ())

    questions: dict[str, QuestionBody] = Field(max_length=_MOST)
    model: str = ""
    max_len: Count | None = None
    head_max_len: Count | None = None
    min_confidence: Threshold | dict[Bucket, Threshold] | None = None

    def to_request(self, state: Any) -> pb.ScoreRequest:
        return pb.ScoreRequest(
            state=to_content(state),
            questions=[question.to_question(name) for name, question in self.questions.items()],
            max_tokens=self.max_len,
            max_question_tokens=self.head_max_len,
        )


class SingleScoreBody(ScoreBody):
    state: Any


class BatchScoreBody(ScoreBody):
    states: list[Any] = Field(min_length=1, max_length=_MOST)


async def answer(call: Call) -> Response:
    with _laya_statuses():
        body = await SingleScoreBody.load(call.body)
        return json_response(await _score(call, body, body.state))


async def answer_batch(call: Call) -> Response:
    with _laya_statuses():
        body = await BatchScoreBody.load(call.body)
        if None in body.states:
            raise BadRequest("states holds a null", "states")
        results = [await _score(call, body, state) for state in body.states]
    read = sum(result["usage"]["input_tokens"] for result in results)
    total = {"input_tokens": read, "output_tokens": 0}
    return json_response({"results": results, "total_usage": total})


@contextmanager
def _laya_statuses() -> Iterator[None]:
    """Laya answers 400 to a body of the wrong shape, and 422 to a wrong value inside it."""
    try:
        yield
    except InvalidArgument as error:
        if not isinstance(error, BadRequest):
            raise BadRequest(str(error), status=422) from None
        if error.param not in (None, "state", "states", "questions"):
            error.status = 422
        raise


async def _score(call: Call, body: ScoreBody, state: Any) -> dict[str, Any]:
    request = await call.convert(lambda: body.to_request(state))
    scored = await call.gateway.scorer.score(request, call.caller)
    _check_checkpoint(body.model, scored.model)
    answers = {}
    for each in scored.answers:
        fields = body.questions[each.id].read(each)
        answers[each.id] = fields | _abstention(body, fields, len(each.probabilities))
    return {
        "model": "laya-rl-agent",
        "answers": answers,
        "usage": _usage(scored),
        "routing": {"model": scored.model, "reason": "the checkpoint that this server runs"},
    }


def _check_checkpoint(asked: str, served: str) -> None:
    """Refuses a `model` that names another checkpoint. Jev's ids and the bundle's name none."""
    name = asked.strip().lower()
    if name in _CHECKPOINTS or ("/" in name and name != "convaiinnovations/laya"):
        wanted = _CHECKPOINTS.get(name, name)
        if wanted != served.lower():
            raise BadRequest(f"model is {asked!r}, but this server runs {served!r}", "model")


def _abstention(body: ScoreBody, fields: dict[str, Any], options: int) -> dict[str, Any]:
    threshold = body.min_confidence
    if threshold is None:
        return {}
    if isinstance(threshold, dict):
        size = next((name for most, name in _BUCKETS if options <= most), "11+")
        threshold = threshold.get(f"{fields['type']}:{size}", threshold.get("default", 0.0))
    if fields["answer_confidence"] >= threshold:
        return {"abstention": "passed", "abstention_threshold": threshold}
    return {"low_confidence": True, "abstention": "abstained", "abstention_threshold": threshold}


def _usage(scored: pb.ScoreResponse) -> dict[str, Any]:
    dropped = {each.id: each.usage.state_tokens_dropped for each in scored.answers}
    collapsed = {
        each.id: {
            "total": len(each.probabilities),
            "distinct": each.usage.distinct_options,
            "tokens_per_option": each.usage.tokens_per_option or None,
        }
        for each in scored.answers
        if each.usage.distinct_options < len(each.probabilities)
    }
    return {
        "input_tokens": scored.input_tokens,
        "output_tokens": 0,
        "state_tokens": scored.state_tokens,
        "state_tokens_dropped": max(dropped.values(), default=0),
        "truncated": any(dropped.values()),
        "truncated_questions": [name for name, tokens in dropped.items() if tokens],
        **({"options": collapsed} if collapsed else {}),
    }


def _encode_error(error: LayawayError) -> dict[str, Any]:
    """Laya's clients read `detail`."""
    return error_object(error) | {"detail": message_of(error)}


SYSTEMONE = HttpProtocol(
    [("POST", "/v1/systemone", answer), ("POST", "/v1/systemone/batch", answer_batch)],
    _encode_error,
)
