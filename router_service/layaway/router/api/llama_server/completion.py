"""POST /completion and /infill."""

from collections.abc import Sequence
from contextlib import suppress
from functools import reduce
from operator import getitem
from typing import Annotated

from pydantic import AliasChoices, Field
from starlette.types import ASGIApp

from layaway.router.api.http.bodies import Body, Count, Inputs, split_inputs
from layaway.router.api.http.generation import collect
from layaway.router.api.http.protocol import Call, Json, json_response, worker_header
from layaway.router.api.http.streams import SSE, SSE_COMMENT, StreamedResponse, sse_event
from layaway.router.api.llama_server.errors import llama_server_error
from layaway.router.api.shapes.extensions import route_and_timings, unenforced_keywords
from layaway.router.api.shapes.logprobs import logprob_entries
from layaway.router.api.shapes.prompts import PromptBody, RawPrompt
from layaway.shared import limits
from layaway.shared.errors import LayawayError
from layaway.v1 import generation_pb2 as pb
from layaway.v1.route_pb2 import Route

_FieldPath = Annotated[str, Field(max_length=limits.NAME_CHARACTERS)]


class NativeBody(PromptBody):
    unsupported = {**PromptBody.unsupported, "post_sampling_probs": (False,)}

    n: int = Field(1, ge=1, le=limits.BATCH_REQUESTS, validation_alias=AliasChoices("n_cmpl", "n"))
    n_probs: Count = 0
    return_tokens: bool = False
    response_fields: list[_FieldPath] = Field([], max_length=64, fail_fast=True)


class NativeCompletionBody(NativeBody):
    prompt: Inputs


class ExtraFile(Body):
    filename: str = "file"
    text: str


class InfillBody(NativeBody):
    input_prefix: str
    input_suffix: str
    input_extra: list[ExtraFile] = Field([], max_length=limits.INFILL_FILES, fail_fast=True)
    prompt: str = ""
    """The end of the prefix: the line so far."""


async def complete(call: Call) -> ASGIApp:
    body = await NativeCompletionBody.load(call.body)
    return await NativeEncoder(body).respond(call, split_inputs(body.prompt, "prompt"))


async def infill(call: Call) -> ASGIApp:
    body = await InfillBody.load(call.body)
    prompt = pb.Infill(
        prefix=body.input_prefix + body.prompt,
        suffix=body.input_suffix,
        files=[pb.InfillFile(name=each.filename, text=each.text) for each in body.input_extra],
    )
    return await NativeEncoder(body).respond(call, [prompt])


class NativeEncoder:
    media_type = SSE

    def __init__(self, body: NativeBody) -> None:
        self._body = body
        self._routes: dict[int, Route] = {}

    async def respond(self, call: Call, prompts: Sequence[RawPrompt]) -> ASGIApp:
        top_logprobs = self._body.n_probs or None
        requests = await call.convert(lambda: self._body.to_requests(prompts, top_logprobs))
        if self._body.stream:
            return StreamedResponse(call, self, *requests)
        replies = await collect(call, *requests)
        objects = [self._whole(index, reply) for index, reply in enumerate(replies)]
        workers = worker_header(*(reply.route.worker for reply in replies))
        return json_response(objects if len(objects) > 1 else objects[0], workers)

    def encode(self, index: int, event: pb.GenerateResponse) -> bytes:
        if event.HasField("route"):
            self._routes[index] = event.route
            return b""
        token = event.token
        output = _output(index, token.text, token.ids, token.logprobs)
        if event.HasField("result"):
            return sse_event(self._chosen(output | _ending(self._routes[index], event.result)))
        return sse_event(output)

    def keep_alive(self) -> bytes:
        return SSE_COMMENT

    def finish(self) -> bytes:
        return b""

    def fail(self, error: LayawayError) -> bytes:
        return sse_event(llama_server_error(error))

    def _whole(self, index: int, reply: pb.GenerateOnceResponse) -> Json:
        ids = reply.result.ids if self._body.return_tokens else ()
        output = _output(index, reply.result.text, ids, reply.logprobs)
        return self._chosen(output | _ending(reply.route, reply.result))

    def _chosen(self, fields: Json) -> Json:
        """Only `response_fields`, if there are any. A path such as `timings/cache_n` is its key."""
        chosen = {}
        for path in self._body.response_fields:
            with suppress(KeyError, TypeError):
                chosen[path] = reduce(getitem, path.split("/"), fields)
        return chosen if self._body.response_fields else fields


def _output(index: int, text: str, ids: Sequence[int], logprobs: Sequence[pb.TokenLogprob]) -> Json:
    output = {"index": index, "content": text, "tokens": list(ids), "stop": False}
    return output | {"completion_probabilities": logprob_entries(logprobs)} if logprobs else output


def _ending(route: Route, result: pb.Result) -> Json:
    usage, cut = result.usage, result.finish_reason == pb.FINISH_REASON_LENGTH
    return {
        "stop": True,
        "model": route.model,
        "stop_type": "limit" if cut else "word" if result.stop else "eos",
        "stopping_word": result.stop,
        "truncated": False,
        "tokens_evaluated": usage.prompt_tokens,
        "tokens_predicted": usage.completion_tokens,
        "tokens_cached": usage.reused_tokens,
        **route_and_timings(route, result),
        **unenforced_keywords(result),
    }
