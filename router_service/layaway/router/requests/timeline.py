"""The stages that a request has been through, with their workers and times."""

from time import monotonic, time
from typing import TypeAlias

from layaway.shared import limits
from layaway.shared.errors import (
    Aborted,
    ModelNotFound,
    ModelUnavailable,
    Overloaded,
    TooLong,
    Unavailable,
)
from layaway.shared.runtime.auth import Caller
from layaway.shared.runtime.service import outcome_of
from layaway.v1 import router_pb2
from layaway.v1.generation_pb2 import Usage

Stage: TypeAlias = router_pb2.RequestStage.ValueType

QUEUED = router_pb2.REQUEST_STAGE_QUEUED
LOADING = router_pb2.REQUEST_STAGE_LOADING
TRANSFER = router_pb2.REQUEST_STAGE_TRANSFER
PREFILL = router_pb2.REQUEST_STAGE_PREFILL
DECODE = router_pb2.REQUEST_STAGE_DECODE
PAUSED = router_pb2.REQUEST_STAGE_PAUSED
MOVE = router_pb2.REQUEST_STAGE_MOVE
FAILOVER = router_pb2.REQUEST_STAGE_FAILOVER

_MAX_SPANS = 64


class Timeline:
    """It doesn't refer to its request, so that the history keeps no prompt in memory."""

    def __init__(self, caller: Caller) -> None:
        self._record = router_pb2.RequestTimeline(
            id=caller.call_id,
            request_id=caller.request_id,
            key=caller.key_name,
            unix_seconds=time(),
        )
        self._record.spans.add(stage=QUEUED)
        self._arrived_at = monotonic()

    @property
    def stage(self) -> Stage:
        return self._record.spans[-1].stage

    def set_model(self, model: str) -> None:
        self._record.model = model

    def enter(self, stage: Stage, worker: str = "") -> None:
        spans = self._record.spans
        if (stage, worker) != (spans[-1].stage, spans[-1].worker):
            spans.add(stage=stage, worker=worker, start_seconds=self._extend_last_span())
        if len(spans) > _MAX_SPANS:
            del spans[_MAX_SPANS // 2]

    def count_tokens(self, tokens: int) -> None:
        self._record.completion_tokens += tokens

    def finish(self, usage: Usage) -> None:
        self._extend_last_span()
        record = self._record
        record.outcome, record.completion_tokens = "ok", usage.completion_tokens
        record.prompt_tokens, record.reused_tokens = usage.prompt_tokens, usage.reused_tokens

    def fail(self, error: BaseException) -> None:
        self._extend_last_span()
        self._record.outcome = outcome_of(error)
        if _quotes_no_prompt(error):
            self._record.error = str(error)[: limits.STATUS_ERROR_CHARACTERS]

    def read(self) -> router_pb2.RequestTimeline:
        if not self._record.outcome:
            self._extend_last_span()
        return self._record

    def _extend_last_span(self) -> float:
        """Returns the seconds since the request arrived."""
        now, last = monotonic() - self._arrived_at, self._record.spans[-1]
        last.seconds = max(0, now - last.start_seconds)
        return now


def has_failed(timeline: router_pb2.RequestTimeline) -> bool:
    return timeline.outcome not in ("", "ok", "cancelled")


def _quotes_no_prompt(error: BaseException) -> bool:
    """An operator reads every key's timelines. ModelUnavailable may hold an upstream's words."""
    about_the_fleet = isinstance(error, (Aborted, ModelNotFound, Overloaded, TooLong, Unavailable))
    return about_the_fleet and not isinstance(error, ModelUnavailable)
