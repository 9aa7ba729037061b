"""Streams a reply to its caller, and counts it."""

import logging
from time import monotonic

from layaway.router import metrics
from layaway.router.requests.generation import GenerationRequest
from layaway.router.requests.loop import RequestLoop
from layaway.shared.replies import Emit, Events, events_of
from layaway.shared.runtime.auth import Caller
from layaway.shared.runtime.service import outcome_of
from layaway.v1 import generation_pb2 as pb

log = logging.getLogger(__name__)


def stream_reply(loop: RequestLoop, message: pb.GenerateRequest, caller: Caller) -> Events:
    return events_of(lambda emit: _generate(loop, message, caller, emit))


async def _generate(
    loop: RequestLoop, message: pb.GenerateRequest, caller: Caller, emit: Emit
) -> pb.Result:
    began = monotonic()
    try:
        request = await GenerationRequest.create(message, caller, emit)
        result = await loop.run(request)
    except BaseException as error:
        _count_outcome(outcome_of(error), monotonic() - began)
        raise
    model, seconds = request.model, monotonic() - began
    _count_outcome("ok", seconds, model=model, worker=result.worker)
    metrics.REQUEST.labels(model).observe(seconds)
    metrics.TOKENS.labels(model, "prompt").inc(result.usage.prompt_tokens)
    metrics.TOKENS.labels(model, "reused").inc(result.usage.reused_tokens)
    metrics.TOKENS.labels(model, "completion").inc(result.usage.completion_tokens)
    return result


def _count_outcome(outcome: str, seconds: float, **fields: str) -> None:
    metrics.REQUESTS.labels(outcome).inc()
    log.info("reply ended", extra={"outcome": outcome, "seconds": round(seconds, 3), **fields})
