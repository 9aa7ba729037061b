"""Any OpenAI-compatible server. llama-server and vLLM add to this."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from layaway.shared.errors import TooLong
from layaway.shared.settings.models import DEFAULT_SLOTS
from layaway.v1 import generation_pb2 as pb
from layaway.worker.chat.messages import Message, Tool
from layaway.worker.chat.tools.toolset import Toolset
from layaway.worker.grammar.constraints import Constraint, JsonSchema
from layaway.worker.reply.request import ReplyRequest
from layaway.worker.upstream.connection import Json, Refusal
from layaway.worker.upstream.dialects.base import (
    Dialect,
    Listing,
    ReplyChunk,
    UpstreamModel,
    UpstreamRequest,
    read_logprob,
    same_names,
)

_STREAMED = {"stream": True, "stream_options": {"include_usage": True}}


class OpenAiDialect(Dialect):
    name = "OpenAI-compatible"
    answers_while_busy = False
    keeps_alive = True
    """A connection can be used again after a stream."""
    option_names = same_names(
        "max_tokens temperature top_p seed stop frequency_penalty presence_penalty logit_bias"
    )

    async def list_models(self) -> list[Listing]:
        answer = await self._connection.ask(f"{self._connection.api}/models")
        return [self._listing(entry) for entry in answer["data"] or ()]

    async def inspect(self, listing: Listing) -> UpstreamModel:
        capabilities = {"streaming", "grammar"}
        for capability, route in (("raw_completion", "completions"), ("embeddings", "embeddings")):
            if await self._connection.has_route(f"{self._connection.api}/{route}"):
                capabilities.add(capability)
        return UpstreamModel(listing.id, frozenset(capabilities), DEFAULT_SLOTS)

    async def generate(self, request: UpstreamRequest) -> AsyncGenerator[ReplyChunk, None]:
        try:
            route, body = await self._body(request)
            url = f"{self._connection.api}/{route}"
            async with aclosing(self._connection.events(url, body, self.keeps_alive)) as events:
                async for event in events:
                    yield self._chunk(event, request.reply)
        except Refusal as refusal:
            raise self._too_long(refusal) or refusal from None

    async def embed(
        self, model: UpstreamModel, texts: Sequence[str], truncate: bool
    ) -> tuple[list[list[float]], int]:
        body = {"model": model.id, "input": texts, "encoding_format": "float"}
        answer = await self._connection.ask(f"{self._connection.api}/embeddings", body)
        entries = sorted(answer["data"], key=lambda entry: entry.get("index", 0))
        tokens = (answer.get("usage") or {}).get("prompt_tokens", 0)
        return [entry["embedding"] for entry in entries], tokens

    def _listing(self, entry: Json) -> Listing:
        return Listing(entry["id"])

    async def _body(self, request: UpstreamRequest) -> tuple[str, Json]:
        """The route, and what to send there."""
        reply = request.reply
        if reply.messages:
            return "chat/completions", self._common(request) | self._chat(reply)
        if reply.token_ids or reply.constraint or reply.sampling.wants_logprobs:
            raise self.cannot("token_ids, a constraint or logprobs without messages")
        return "completions", self._common(request) | {"prompt": reply.prompt}

    def _common(self, request: UpstreamRequest) -> Json:
        reply = request.reply
        body = {"model": request.model.id, **_STREAMED, **self._options(reply)}
        return body | (self._constraint(reply.constraint) if reply.constraint else {})

    def _chat(self, reply: ReplyRequest) -> Json:
        """What decides the prompt."""
        options = reply.prompt_options
        body: Json = {"messages": [self._message(each) for each in reply.messages]}
        if reply.tools:
            body |= _toolset(reply.tools)
        if options.reasoning_effort:
            body["reasoning_effort"] = options.reasoning_effort
        if options.template_kwargs:
            body["chat_template_kwargs"] = options.template_kwargs
        if options.continue_final_message:
            body |= {"continue_final_message": True, "add_generation_prompt": False}
        if reply.sampling.wants_logprobs:
            body |= self._logprobs(reply.sampling.top_logprobs)
        return body

    def _logprobs(self, alternatives: int) -> Json:
        return {"logprobs": True, "top_logprobs": alternatives}

    def _message(self, message: Message) -> Json:
        calls = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": call.arguments or "{}"},
            }
            for call in message.tool_calls
        ]
        optional = {
            "tool_calls": calls,
            "tool_call_id": message.tool_call_id,
            "name": message.name,
            "reasoning_content": message.reasoning,
        }
        given = {key: value for key, value in optional.items() if value}
        return {"role": message.role.value, "content": message.content, **given}

    def _constraint(self, constraint: Constraint) -> Json:
        if not isinstance(constraint, JsonSchema):
            raise self.cannot(f"a {type(constraint).__name__.lower()} constraint")
        if constraint.schema == {"type": "object"}:
            return {"response_format": {"type": "json_object"}}
        schema = {"name": "answer", "schema": constraint.schema, "strict": constraint.strict}
        return {"response_format": {"type": "json_schema", "json_schema": schema}}

    def _too_long(self, refusal: Refusal) -> TooLong | None:
        return None

    def _chunk(self, event: Json, reply: ReplyRequest) -> ReplyChunk:
        chunk = ReplyChunk(usage=_usage(event["usage"]) if event.get("usage") else None)
        for choice in event.get("choices") or ():
            delta = choice.get("delta") or {}
            chunk.token = pb.Token(
                text=delta.get("content") or choice.get("text"),
                reasoning=delta.get("reasoning_content") or delta.get("reasoning", ""),
                tool_calls=map(_call, delta.get("tool_calls") or ()),
                ids=self._ids(choice),
            )
            if reply.sampling.wants_logprobs:
                top = reply.sampling.top_logprobs
                chunk.token.logprobs.extend(read_logprob(it, top) for it in logprobs_in(choice))
            if reason := choice.get("finish_reason"):
                chunk.finish_reason = self._finish_reason(reason)
        return chunk

    def _ids(self, choice: Json) -> Sequence[int]:
        return ()

    def _finish_reason(self, reason: str) -> pb.FinishReason.ValueType:
        if reason in ("abort", "error"):
            raise self._connection.failure(f"ended the reply with the reason {reason}")
        return pb.FINISH_REASON_LENGTH if reason == "length" else pb.FINISH_REASON_STOP


def logprobs_in(choice: Json) -> list[Json]:
    return (choice.get("logprobs") or {}).get("content") or []


def write_tool(tool: Tool) -> Json:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function | ({"strict": True} if tool.strict else {})}


def _toolset(tools: Toolset) -> Json:
    """llama-server ignores a choice by name, so the one tool that may be called is sent alone."""
    body: Json = {"tools": list(map(write_tool, tools.callable))}
    body["parallel_tool_calls"] = tools.parallel and not tools.only
    return body | ({"tool_choice": "required"} if tools.required else {})


def _call(part: Json) -> pb.ToolCall:
    function = part.get("function") or {}
    return pb.ToolCall(
        index=part.get("index", 0),
        id=part.get("id", ""),
        name=function.get("name", ""),
        arguments=function.get("arguments", ""),
    )


def _usage(usage: Json) -> pb.Usage:
    return pb.Usage(
        prompt_tokens=usage.get("prompt_tokens", 0),
        completion_tokens=usage.get("completion_tokens", 0),
        reused_tokens=(usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0),
        reasoning_tokens=(usage.get("completion_tokens_details") or {}).get("reasoning_tokens", 0),
    )
