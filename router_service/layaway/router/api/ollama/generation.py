"""POST /api/chat and /api/generate."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from datetime import UTC, datetime
from time import monotonic

from starlette.types import ASGIApp

from layaway.router.api.http.generation import collect
from layaway.router.api.http.protocol import Call, Json, json_response, worker_header
from layaway.router.api.http.streams import NDJSON, StreamedResponse, ndjson_line
from layaway.router.api.ollama.bodies import OllamaBody, OllamaChatBody, OllamaGenerateBody
from layaway.router.api.ollama.errors import error_line
from layaway.router.api.ollama.models import check_model, nanoseconds
from layaway.router.api.shapes.extensions import unenforced_keywords
from layaway.router.api.shapes.logprobs import logprob_entries
from layaway.router.api.shapes.messages import arguments_object
from layaway.shared.errors import LayawayError
from layaway.v1 import generation_pb2 as pb


async def chat(call: Call) -> ASGIApp:
    return await OllamaChatEncoder(await OllamaChatBody.load(call.body)).respond(call)


async def generate(call: Call) -> ASGIApp:
    return await OllamaTextEncoder(await OllamaGenerateBody.load(call.body)).respond(call)


class OllamaEncoder(ABC):
    """A stream is one JSON object a line. A subclass says where the output goes in each."""

    media_type = NDJSON

    def __init__(self, body: OllamaBody) -> None:
        self._body = body
        self._model = body.model
        self._began = monotonic()

    @abstractmethod
    def output(self, text: str, extras: Json) -> Json: ...

    async def respond(self, call: Call) -> ASGIApp:
        if (request := await call.convert(self._body.to_request)) is None:
            await check_model(call, self._body.model)
            return json_response(self._object() | {"done": True, "done_reason": "load"})
        if self._body.stream:
            return StreamedResponse(call, self, request)
        (reply,) = await collect(call, request)
        result, self._model = reply.result, self._model or reply.route.model
        whole = self._object(result.text, result.reasoning, result.tool_calls, reply.logprobs)
        return json_response(whole | self._ending(result), worker_header(result.worker))

    def encode(self, index: int, event: pb.GenerateResponse) -> bytes:
        token = event.token
        if token.text or token.reasoning or token.logprobs:
            return ndjson_line(self._object(token.text, token.reasoning, logprobs=token.logprobs))
        if not event.HasField("result"):
            self._model = self._body.model or event.route.model or self._model
            return b""
        # Calls come whole, and before the last line, in which clients expect no output.
        calls = event.result.tool_calls
        last = ndjson_line(self._object() | self._ending(event.result))
        return ndjson_line(self._object(calls=calls)) + last if calls else last

    def keep_alive(self) -> bytes:
        """An object with no output, because clients parse every line, even an empty one."""
        return ndjson_line(self._object())

    def finish(self) -> bytes:
        return b""

    def fail(self, error: LayawayError) -> bytes:
        return error_line(error)

    def _object(
        self,
        text: str = "",
        thinking: str = "",
        calls: Sequence[pb.ToolCall] = (),
        logprobs: Sequence[pb.TokenLogprob] = (),
    ) -> Json:
        extras = {"thinking": thinking, "tool_calls": _whole_calls(calls)}
        return {
            "model": self._model,
            "created_at": datetime.now(UTC).isoformat(),
            **self.output(text, {name: value for name, value in extras.items() if value}),
            **({"logprobs": logprob_entries(logprobs)} if logprobs else {}),
            "done": False,
        }

    def _ending(self, result: pb.Result) -> Json:
        return {
            "done": True,
            "done_reason": "length" if result.finish_reason == pb.FINISH_REASON_LENGTH else "stop",
            "total_duration": nanoseconds(monotonic() - self._began),
            "load_duration": nanoseconds(result.timings.queue_seconds),
            "prompt_eval_count": result.usage.prompt_tokens,
            "prompt_eval_cached_count": result.usage.reused_tokens,
            "prompt_eval_duration": nanoseconds(result.timings.prefill_seconds),
            "eval_count": result.usage.completion_tokens,
            "eval_duration": nanoseconds(result.timings.decode_seconds),
            **unenforced_keywords(result),
        }


class OllamaChatEncoder(OllamaEncoder):
    def output(self, text: str, extras: Json) -> Json:
        return {"message": {"role": "assistant", "content": text, **extras}}


class OllamaTextEncoder(OllamaEncoder):
    def output(self, text: str, extras: Json) -> Json:
        return {"response": text, **extras}


def _whole_calls(calls: Sequence[pb.ToolCall]) -> list[Json]:
    """A call that was cut short is left out, or a client would run it with some arguments lost."""
    return [
        {"id": call.id, "function": {"index": call.index, "name": call.name, "arguments": given}}
        for call in calls
        if (given := arguments_object(call.arguments)) is not None
    ]
