"""What chat and text completions share in their replies, whole or streamed."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence

from starlette.types import ASGIApp

from layaway.router.api.http.generation import collect
from layaway.router.api.http.protocol import Call, Json, json_response, worker_header
from layaway.router.api.http.streams import SSE, SSE_COMMENT, SSE_DONE, StreamedResponse, sse_event
from layaway.router.api.shapes.errors import error_object
from layaway.router.api.shapes.extensions import route_and_timings, unenforced_keywords
from layaway.router.api.shapes.options import GenerationBody
from layaway.shared.errors import LayawayError
from layaway.v1 import generation_pb2 as pb
from layaway.v1.route_pb2 import Route

_FINISH_REASONS = {pb.FINISH_REASON_LENGTH: "length", pb.FINISH_REASON_TOOL_CALLS: "tool_calls"}


class CompletionEncoder(ABC):
    """A subclass gives a choice's fields, apart from its index and finish reason."""

    media_type = SSE
    id_prefix: str
    whole_object: str
    chunk_object: str
    closing: Json

    def __init__(self, body: GenerationBody) -> None:
        self._body = body
        self._head: Json = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
        }
        self._opened: set[int] = set()
        self._routes: dict[int, Route] = {}
        self._usages: dict[int, pb.Usage] = {}

    @abstractmethod
    def whole(self, index: int, reply: pb.GenerateOnceResponse) -> Json: ...

    @abstractmethod
    def opening(self, index: int) -> Json | None: ...

    @abstractmethod
    def delta(self, index: int, token: pb.Token) -> Json: ...

    async def respond(self, call: Call, requests: Sequence[pb.GenerateRequest]) -> ASGIApp:
        if self._body.stream:
            return StreamedResponse(call, self, *requests)
        replies = await collect(call, *requests)
        self._usages = {index: reply.result.usage for index, reply in enumerate(replies)}
        content = self._head | {
            "model": replies[0].route.model,
            "choices": [_choice(i, self.whole(i, r), r.result) for i, r in enumerate(replies)],
            "usage": self._usage(),
            **route_and_timings(replies[0].route, replies[0].result),
            **unenforced_keywords(replies[0].result),
        }
        return json_response(content, worker_header(*(reply.route.worker for reply in replies)))

    def encode(self, index: int, event: pb.GenerateResponse) -> bytes:
        token = event.token
        if token.text or token.reasoning or token.tool_calls or token.logprobs:
            data = self._chunk(_choice(index, self.delta(index, token)))
        elif event.HasField("result"):
            self._usages[index] = event.result.usage
            extensions = route_and_timings(self._routes[index], event.result)
            extensions |= unenforced_keywords(event.result)
            data = self._chunk(_choice(index, self.closing, event.result), **extensions)
        else:
            if event.HasField("route"):
                self._routes[index] = event.route
                self._head["model"] = event.route.model
            return b""
        if index not in self._opened:
            self._opened.add(index)
            if opening := self.opening(index):
                return self._chunk(_choice(index, opening)) + data
        return data

    def keep_alive(self) -> bytes:
        return SSE_COMMENT

    def finish(self) -> bytes:
        wanted = self._body.stream_options.include_usage
        return (self._chunk(usage=self._usage()) if wanted else b"") + SSE_DONE

    def fail(self, error: LayawayError) -> bytes:
        return sse_event(error_object(error))

    def _chunk(self, *choices: Json, **fields: Json) -> bytes:
        return sse_event({**self._head, "choices": choices, **fields})

    def _usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        usages, n = [self._usages[index] for index in sorted(self._usages)], self._body.n
        by_prompt = [usages[start : start + n] for start in range(0, len(usages), n)]
        prompt = sum(group[0].prompt_tokens for group in by_prompt)
        cached = sum(min(usage.reused_tokens for usage in group) for group in by_prompt)
        completion = sum(usage.completion_tokens for usage in usages)
        reasoning = sum(usage.reasoning_tokens for usage in usages)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {"reasoning_tokens": reasoning},
        }


def _choice(index: int, fields: Json, result: pb.Result | None = None) -> Json:
    reason = None if result is None else _FINISH_REASONS.get(result.finish_reason, "stop")
    return {"index": index, **fields, "finish_reason": reason}
