"""A reply, whether it came whole or in a stream."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, Literal, Self

import grpc

from layaway.client.routers import Tries
from layaway.shared.errors import Cancelled, FailedPrecondition, LayawayError
from layaway.shared.replies import add_event
from layaway.shared.runtime.channels import error_from_code
from layaway.v1 import generation_pb2 as pb
from layaway.v1.route_pb2 import Route
from layaway.v1.router_pb2 import ModelProgress

FinishReason = Literal["stop", "length", "tool_calls"]

_FINISH_REASONS: dict[int, FinishReason] = {
    pb.FINISH_REASON_LENGTH: "length",
    pb.FINISH_REASON_TOOL_CALLS: "tool_calls",
}

OnProgress = Callable[[ModelProgress], object]


@dataclass(frozen=True, slots=True)
class Reply:
    text: str
    finish_reason: FinishReason
    reasoning: str
    tool_calls: Sequence[pb.ToolCall]
    ids: Sequence[int]
    logprobs: Sequence[pb.TokenLogprob]
    traces: Sequence[pb.EntropyTrace]
    seed: int
    usage: pb.Usage
    timings: pb.Timings
    """Where the time went. `timings.attempts` has each worker's part, after a failover too."""
    route: Route
    """Where it ran, and why."""
    time: str = ""
    """The time that the chat template saw."""
    unenforced: Sequence[pb.UnenforcedKeyword] = ()
    """What the reply wasn't held to, in schemas that aren't strict."""

    @property
    def message(self) -> pb.Message:
        """The turn to append to the conversation."""
        return pb.Message(
            role="assistant",
            content=self.text,
            reasoning=self.reasoning,
            tool_calls=self.tool_calls,
        )

    @classmethod
    def from_response(cls, response: pb.GenerateOnceResponse) -> Self:
        result = response.result
        return cls(
            text=result.text,
            finish_reason=_FINISH_REASONS.get(result.finish_reason, "stop"),
            reasoning=result.reasoning,
            tool_calls=list(result.tool_calls),
            ids=list(result.ids),
            logprobs=list(response.logprobs),
            traces=list(response.traces),
            seed=result.seed,
            usage=result.usage,
            timings=result.timings,
            route=response.route,
            time=result.time,
            unenforced=list(result.unenforced),
        )


def batch_outcomes(response: pb.GenerateBatchResponse) -> list[Reply | LayawayError]:
    return [
        error_from_code(item.error.code, item.error.message)
        if item.HasField("error")
        else Reply.from_response(item.reply)
        for item in response.items
    ]


class StreamBase:
    """Collects a stream's events into its reply. Both clients' streams extend it."""

    def __init__(
        self, generate: Callable[..., Any], request: pb.GenerateRequest, tries: Tries
    ) -> None:
        self._generate = generate
        self._request = request
        self._tries = tries
        self._whole = pb.GenerateOnceResponse()
        self._ids: list[int] = []
        self._resumable = True
        """False once some text has come without its ids, as it does from an upstream."""
        self._cancelled = False
        self._call = generate(request, **tries.begin())

    def cancel(self) -> None:
        self._cancelled = True
        self._call.cancel()

    @property
    def route(self) -> Route:
        """Where the reply is running. It is known by the first token, and changes on a failover."""
        return self._whole.route

    @property
    def reply(self) -> Reply:
        if not self._finished:
            raise FailedPrecondition("the reply is there once its stream has been read to the end")
        return Reply.from_response(self._whole)

    @property
    def _finished(self) -> bool:
        return self._whole.HasField("result")

    def _wait_to_resume(self, failure: grpc.RpcError) -> float:
        """In seconds. Raises the call's error if the reply can't go on."""
        # With no router there, each new call fails before it can be cancelled.
        if self._cancelled:
            raise Cancelled("the reply was cancelled") from None
        return self._tries.failed(failure, repeatable=self._resumable)

    def _resume(self) -> None:
        """Asks for the rest of the same reply. The route has what the lost router chose."""
        request, route = deepcopy(self._request), self._whole.route
        if self._ids:
            request.model, request.resume_worker = route.model, route.worker
            request.resume_ids.extend(self._ids)
            # A router of an earlier release reports none of these, so the request keeps its own.
            if route.time:
                request.params.seed, request.time = route.seed, route.time
                request.reasoning_effort = route.reasoning_effort
        self._call = self._generate(request, **self._tries.begin())
        if self._cancelled:
            self._call.cancel()

    def _take(self, event: pb.GenerateResponse) -> pb.Token | None:
        add_event(self._whole, event)
        if not event.HasField("token"):
            return None
        self._tries.progressed()
        self._resumable &= bool(event.token.ids)
        self._ids += event.token.ids
        return event.token
