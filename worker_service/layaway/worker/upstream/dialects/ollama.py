"""Ollama, by its own API: over OpenAI's, it cuts a long prompt short and says nothing."""

import re
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from layaway.shared.errors import TooLong
from layaway.v1 import generation_pb2 as pb
from layaway.worker.chat.json_text import dump_json, parse_json
from layaway.worker.chat.messages import Message
from layaway.worker.grammar.constraints import JsonSchema
from layaway.worker.reply.request import ReplyRequest
from layaway.worker.upstream.connection import Connection, Json, Refusal
from layaway.worker.upstream.dialects.base import (
    EMBEDS,
    GENERATES,
    Dialect,
    Listing,
    ReplyChunk,
    UpstreamModel,
    UpstreamRequest,
    read_logprob,
    same_names,
)
from layaway.worker.upstream.dialects.openai import write_tool

_NUM_CTX = re.compile(r"^num_ctx +(\d+)", re.MULTILINE)
_EFFORTS = {"minimal": "low", "xhigh": "high", "max": "high"}


class OllamaDialect(Dialect):
    name = "Ollama"
    option_names = {
        **same_names("temperature top_k top_p min_p seed stop repeat_penalty repeat_last_n"),
        **same_names("frequency_penalty presence_penalty"),
        "max_tokens": "num_predict",
    }

    def __init__(self, connection: Connection, ctx: int | None) -> None:
        super().__init__(connection)
        self._fixed_options = {"num_ctx": ctx} if ctx else {}

    async def list_models(self) -> list[Listing]:
        """Cloud models are left out, since their prompts would leave the operator's machines."""
        tags = await self._connection.ask(f"{self._connection.root}/api/tags")
        running = await self._connection.ask(f"{self._connection.root}/api/ps")
        contexts = {it["name"]: it.get("context_length", 0) for it in running["models"] or ()}
        local = {it["name"]: it for it in tags["models"] or () if not it.get("remote_host")}
        return [
            Listing(name, name in contexts, contexts.get(name, 0), {"digest": entry["digest"]})
            for name, entry in local.items()
        ]

    async def inspect(self, listing: Listing) -> UpstreamModel:
        url = f"{self._connection.root}/api/show"
        shown = await self._connection.ask(url, {"model": listing.id})
        has, info = shown.get("capabilities") or ["completion"], shown.get("model_info") or {}
        architecture = info.get("general.architecture", "")
        parameters = info.get("general.parameter_count", 0)
        num_ctx = _NUM_CTX.search(shown.get("parameters", ""))
        return UpstreamModel(
            listing.id,
            GENERATES if "completion" in has else EMBEDS,
            slots=1,
            loaded=listing.loaded,
            context=listing.context or (int(num_ctx[1]) if num_ctx else 0),
            shape=f"{architecture}, {parameters} weights",
            architecture=architecture,
            parameters=parameters,
            quantization=shown["details"].get("quantization_level", ""),
            calls_tools="tools" in has,
            thinks="thinking" in has,
        )

    async def generate(self, request: UpstreamRequest) -> AsyncGenerator[ReplyChunk, None]:
        reply, context = request.reply, request.model.context
        url = f"{self._connection.root}/api/{'chat' if reply.messages else 'generate'}"
        try:
            async with aclosing(self._connection.lines(url, self._body(request))) as events:
                async for event in events:
                    yield _chunk(event, reply)
        except Refusal as refusal:
            if context and "exceeds the context length" in str(refusal):
                raise TooLong(context + 1, context) from None
            raise

    async def embed(
        self, model: UpstreamModel, texts: Sequence[str], truncate: bool
    ) -> tuple[list[list[float]], int]:
        body = {"model": model.id, "input": texts, "truncate": truncate}
        answer = await self._connection.ask(f"{self._connection.root}/api/embed", body)
        return answer["embeddings"], answer.get("prompt_eval_count", 0)

    def _body(self, request: UpstreamRequest) -> Json:
        model, reply = request.model, request.reply
        if reply.token_ids:
            raise self.cannot("token_ids")
        options = self._options(reply) | self._fixed_options
        body: Json = {"model": model.id, "options": options, "truncate": False, "shift": False}
        if reply.messages:
            body |= self._chat(model, reply)
        else:
            body |= {"prompt": reply.prompt, "raw": True}
        if isinstance(reply.constraint, JsonSchema):
            body["format"] = reply.constraint.schema
        elif reply.constraint:
            raise self.cannot("a constraint other than JSON")
        if reply.sampling.wants_logprobs:
            body |= {"logprobs": True, "top_logprobs": reply.sampling.top_logprobs}
        return body

    def _chat(self, model: UpstreamModel, reply: ReplyRequest) -> Json:
        called = {call.id: call.name for each in reply.messages for call in each.tool_calls}
        body: Json = {"messages": [_message(each, called) for each in reply.messages]}
        if reply.tools:
            if reply.tools.required:
                raise self.cannot("a tool_choice that requires a call")
            body["tools"] = list(map(write_tool, reply.tools.offered))
        kwargs = dict(reply.prompt_options.template_kwargs)
        effort = kwargs.pop("reasoning_effort", reply.prompt_options.reasoning_effort)
        think = kwargs.pop("enable_thinking", False if effort == "none" else None)
        if kwargs:
            raise self.cannot("template_kwargs other than enable_thinking and reasoning_effort")
        if model.thinks and (think is not None or effort):
            body["think"] = _EFFORTS.get(str(effort), effort) if think is None else think
        return body


def _message(message: Message, called: dict[str, str]) -> Json:
    calls = [
        {
            "id": call.id,
            "function": {
                "name": call.name,
                "arguments": parse_json("a tool call's arguments", call.arguments or "{}"),
            },
        }
        for call in message.tool_calls
    ]
    return {
        "role": message.role.value,
        "content": message.content,
        "thinking": message.reasoning,
        "tool_calls": calls,
        "tool_call_id": message.tool_call_id,
        "tool_name": called.get(message.tool_call_id, "") if message.tool_call_id else "",
    }


def _chunk(event: Json, reply: ReplyRequest) -> ReplyChunk:
    message, top = event.get("message") or {}, reply.sampling.top_logprobs
    token = pb.Token(
        text=message.get("content") or event.get("response", ""),
        reasoning=message.get("thinking", ""),
        tool_calls=map(_call, message.get("tool_calls") or ()),
        logprobs=[read_logprob(each, top) for each in event.get("logprobs") or ()],
    )
    if not event.get("done"):
        return ReplyChunk(token)
    reasons = {"stop": pb.FINISH_REASON_STOP, "length": pb.FINISH_REASON_LENGTH}
    return ReplyChunk(
        token,
        finish_reason=reasons.get(event.get("done_reason", ""), pb.FINISH_REASON_UNSPECIFIED),
        usage=pb.Usage(
            prompt_tokens=event.get("prompt_eval_count", 0),
            completion_tokens=event.get("eval_count", 0),
        ),
        prefill_seconds=event.get("prompt_eval_duration", 0) / 1e9,
    )


def _call(call: Json) -> pb.ToolCall:
    function = call["function"]
    arguments = dump_json(function.get("arguments") or {})
    return pb.ToolCall(
        index=function.get("index"),
        id=call.get("id", ""),
        name=function["name"],
        arguments=arguments,
    )
