"""POST /v1/chat/completions."""

from collections.abc import Sequence

from pydantic import AliasChoices, Field
from starlette.types import ASGIApp

from layaway.router.api.http.bodies import Count
from layaway.router.api.http.errors import BadRequest
from layaway.router.api.http.protocol import Call, Json
from layaway.router.api.openai.replies import CompletionEncoder
from layaway.router.api.shapes.logprobs import logprob_entries
from layaway.router.api.shapes.messages import ChatInput
from layaway.router.api.shapes.options import GenerationBody
from layaway.v1 import generation_pb2 as pb


class ChatBody(GenerationBody, ChatInput):
    unsupported = {**GenerationBody.unsupported, "echo": (False,)}

    parallel_tool_calls: bool | None = None
    logprobs: bool = False
    top_logprobs: Count = Field(0, validation_alias=AliasChoices("top_logprobs", "n_probs"))

    def to_requests(self) -> list[pb.GenerateRequest]:
        if not (self.add_generation_prompt or self.continue_final_message):
            raise BadRequest(
                "add_generation_prompt can be false only with continue_final_message",
                "add_generation_prompt",
            )
        request = self.to_request(self.top_logprobs if self.logprobs or self.top_logprobs else None)
        request.MergeFrom(
            pb.GenerateRequest(
                messages=self.to_messages(),
                tools=self.to_tools(),
                tool_choice=self.to_tool_choice(),
                parallel_tool_calls=self.parallel_tool_calls,
                **self.to_template_options(),
            )
        )
        return self.choices(request)


async def create(call: Call) -> ASGIApp:
    body = await ChatBody.load(call.body)
    return await ChatEncoder(body).respond(call, await call.convert(body.to_requests))


class ChatEncoder(CompletionEncoder):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    closing = {"delta": {}, "logprobs": None}

    def whole(self, index: int, reply: pb.GenerateOnceResponse) -> Json:
        result = reply.result
        message: Json = {"role": "assistant", "content": result.text, "refusal": None}
        if result.reasoning:
            message["reasoning_content"] = result.reasoning
        if result.tool_calls:
            message["content"] = result.text or None
            message["tool_calls"] = [_tool_call(call) for call in result.tool_calls]
        return {"message": message, "logprobs": _logprobs(reply.logprobs)}

    def opening(self, index: int) -> Json:
        return {"delta": {"role": "assistant", "content": ""}, "logprobs": None}

    def delta(self, index: int, token: pb.Token) -> Json:
        delta: Json = {"content": token.text} if token.text else {}
        if token.reasoning:
            delta["reasoning_content"] = token.reasoning
        if token.tool_calls:
            delta["tool_calls"] = [{"index": c.index, **_tool_call(c)} for c in token.tool_calls]
        return {"delta": delta, "logprobs": _logprobs(token.logprobs)}


def _tool_call(call: pb.ToolCall) -> Json:
    """Clients join a stream's strings, so only a call's first part may name it."""
    if not call.name:
        return {"function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}


def _logprobs(tokens: Sequence[pb.TokenLogprob]) -> Json | None:
    return {"content": logprob_entries(tokens), "refusal": None} if tokens else None
