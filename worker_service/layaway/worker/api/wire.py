"""Converts protobuf requests to the worker's own types, and replies back to protobuf."""

import secrets
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from layaway.shared import limits, prefix_hashes
from layaway.shared.errors import InvalidArgument
from layaway.shared.images import text_bytes
from layaway.shared.runtime.auth import current_caller
from layaway.shared.runtime.offload import entries
from layaway.shared.settings.models import SamplingDefaults
from layaway.shared.templates import current_time, first_reserved, parse_time
from layaway.v1 import generation_pb2 as pb
from layaway.worker.backends.base import Rows
from layaway.worker.chat.infill import InfillInput
from layaway.worker.chat.json_text import parse_json
from layaway.worker.chat.messages import Message, Role, Tool, ToolCall
from layaway.worker.chat.options import PromptOptions
from layaway.worker.chat.tools.text_tools import text_tool
from layaway.worker.chat.tools.toolset import Toolset
from layaway.worker.grammar.constraints import Choices, Constraint, Gbnf, JsonSchema, Regex
from layaway.worker.grammar.schema import parse_schema
from layaway.worker.kv_cache.conversation import CacheKey
from layaway.worker.reply.reply import Output, RunningReply, TokenLogprob, join
from layaway.worker.reply.request import ReplyRequest
from layaway.worker.sampling.params import SamplingParams

_ROLES = {role.value: role for role in Role} | {"developer": Role.SYSTEM}
_NO_ARGUMENTS = '{"type": "object", "properties": {}, "additionalProperties": false}'


def read_request(message: pb.GenerateRequest, defaults: SamplingDefaults) -> ReplyRequest:
    """Validates what can be validated without the model, and fixes the seed and the time."""
    limits.check_generate(message)
    values = _read_params(message.params, defaults)
    max_tokens = values.pop("max_tokens", -1)
    if max_tokens < -1:
        raise InvalidArgument(f"max_tokens is {max_tokens}; it must be -1 or more")
    stop = tuple(values.pop("stop", ()))
    if "" in stop:
        raise InvalidArgument("stop has an empty string")
    stop_token_ids = frozenset(values.pop("stop_token_ids", ()))
    speculation = values.pop("speculation", True)
    reasoning_budget = values.pop("reasoning_budget", None)
    return ReplyRequest(
        messages=read_messages(message.messages),
        prompt=message.prompt,
        token_ids=message.token_ids,
        infill=_read_infill(message.infill) if message.HasField("infill") else None,
        sampling=SamplingParams(**values),
        sampling_set=frozenset(values),
        prompt_options=read_prompt_options(message),
        max_tokens=None if max_tokens == -1 else max_tokens,
        reasoning_budget=reasoning_budget,
        stop=stop,
        stop_token_ids=stop_token_ids,
        constraint=_read_constraint(message.constraint),
        tools=_read_toolset(message),
        resume_ids=message.resume_ids,
        speculation=speculation,
    )


def read_messages(messages: Sequence[pb.Message]) -> tuple[Message, ...]:
    limits.check_size("messages", len(messages), limits.MESSAGES, "entries")
    return tuple(_read_message(f"messages[{at}]", each) for at, each in enumerate(messages))


def read_tools(tools: Sequence[pb.Tool]) -> tuple[Tool, ...]:
    limits.check_size("tools", len(tools), limits.TOOLS, "entries")
    grammars = sum(tool.text_input.ByteSize() for tool in tools)
    limits.check_size("the tools' text_input", grammars, limits.TEXT_GRAMMARS_BYTES, "bytes")
    by_name: dict[str, Tool] = {}
    for at, tool in enumerate(tools):
        field = f"tools[{at}]"
        limits.check_size(f"{field}.name", len(tool.name), limits.NAME_CHARACTERS, "characters")
        if not tool.name or tool.name in by_name:
            raise InvalidArgument(f"{field}.name is {tool.name!r}; each tool needs its own name")
        by_name[tool.name] = _read_tool(field, tool)
    return tuple(by_name.values())


def read_prompt_options(message: pb.GenerateRequest | pb.ApplyTemplateRequest) -> PromptOptions:
    limits.check_template_options(message)
    kwargs = parse_json("template_kwargs", text) if (text := message.template_kwargs) else {}
    if not isinstance(kwargs, dict):
        raise InvalidArgument("template_kwargs must be a JSON object")
    if name := first_reserved(kwargs):
        raise InvalidArgument(
            f"template_kwargs has {name[:40]!r}; it can't replace messages, tools or tokens"
        )
    chosen = message.HasField("continue_final_message")
    if message.continue_final_message and not message.messages:
        raise InvalidArgument("continue_final_message needs messages, not prompt or token_ids")
    return PromptOptions(
        reasoning_effort=message.reasoning_effort,
        template_kwargs=kwargs,
        continue_final_message=message.continue_final_message if chosen else None,
        time=parse_time(message.time or current_time()),
    )


def read_cache_key(session: str, cache_salt: str = "", hashes: tuple[int, ...] = ()) -> CacheKey:
    limits.check_names(session=session)
    tenant = current_caller.get().tenant
    named = prefix_hashes.session_hash(tenant, session) if session else None
    return CacheKey(tenant, prefix_hashes.scope_of(tenant, cache_salt), named, hashes)


def read_prefix_hashes(
    message: pb.GenerateRequest, tenant: str, reply: str | None = None
) -> tuple[int, ...]:
    return prefix_hashes.published(prefix_hashes.hash_prefixes(message, tenant, reply))


def estimate_text_tokens(message: pb.GenerateRequest) -> int:
    return len(message.token_ids) or text_bytes(message) // prefix_hashes.CHARACTERS_PER_TOKEN


def write_token(outputs: Sequence[Output]) -> pb.Token:
    delta = join([output.delta for output in outputs])
    token = pb.Token(text=delta.text, ids=[output.token for output in outputs])
    if delta.reasoning:
        token.reasoning = delta.reasoning
    if delta.tool_calls:
        token.tool_calls.extend(_write_calls(delta.tool_calls))
    for output in outputs:
        if output.logprob:
            token.logprobs.append(write_logprob(output.logprob))
        if output.trace:
            token.traces.add(**asdict(output.trace))
    return token


def write_result(reply: RunningReply) -> pb.Result:
    """The result, except for the timings and cache figures, which come from the job."""
    whole = reply.whole()
    reason = reply.finish_reason.name if reply.finish_reason else "UNSPECIFIED"
    return pb.Result(
        text=whole.text,
        finish_reason=pb.FinishReason.Value(f"FINISH_REASON_{reason}"),
        usage=pb.Usage(
            prompt_tokens=len(reply.prompt),
            completion_tokens=len(reply.tokens),
            forced_tokens=reply.forced_tokens,
            reasoning_tokens=reply.reasoning_tokens,
        ),
        ids=reply.tokens,
        reasoning=whole.reasoning,
        tool_calls=_write_calls(whole.tool_calls),
        stop=reply.stop,
        seed=reply.request.sampling.seed,
        time=reply.request.prompt_options.time.isoformat(),
        unenforced=[pb.UnenforcedKeyword(**asdict(each)) for each in reply.request.unenforced],
        grammar=pb.GrammarSource.Value(f"GRAMMAR_SOURCE_{reply.grammar.name}"),
    )


def write_embeddings(response: pb.EmbedResponse, vectors: Rows, dimensions: int) -> None:
    """Adds each vector's first `dimensions` values, or with 0 all, scaled to length 1."""
    for vector in vectors[:, : dimensions or None]:
        response.embeddings.add(values=(vector / (np.linalg.norm(vector) or 1)).tolist())


def _read_params(params: pb.Params, defaults: SamplingDefaults) -> dict[str, Any]:
    """The model's defaults, overridden by each field that the request sets, even to zero."""
    given = {field.name: value for field, value in params.ListFields()}
    values = defaults.model_dump(exclude_none=True) | given
    values.setdefault("seed", secrets.randbits(53))  # As many bits as a JSON number holds.
    values["logit_bias"] = dict(params.logit_bias)
    values["allowed_token_ids"] = frozenset(entries(params.allowed_token_ids))
    if given.get("temperature") == 0 and "mirostat" not in given:
        values["mirostat"] = 0  # A model's default mustn't make a greedy request invalid.
    return values


def _read_infill(infill: pb.Infill) -> InfillInput:
    files = tuple((file.name, file.text) for file in infill.files)
    return InfillInput(infill.prefix, infill.suffix, files)


def _read_tool(field: str, tool: pb.Tool) -> Tool:
    if not tool.HasField("text_input"):
        schema = parse_schema(f"{field}.parameters", tool.parameters or _NO_ARGUMENTS)
        return Tool(tool.name, tool.description, schema, tool.strict)
    if tool.parameters:
        raise InvalidArgument(f"{field} has both parameters and text_input; set one")
    return text_tool(tool.name, tool.description, tool.text_input.lark, tool.text_input.regex)


def _read_message(field: str, message: pb.Message) -> Message:
    role = _ROLES.get(message.role)
    if role is None:
        raise InvalidArgument(
            f"{field}.role is {message.role[:40]!r}; it must be one of {', '.join(_ROLES)}"
        )
    if message.tool_calls and role is not Role.ASSISTANT:
        raise InvalidArgument(f"{field} has tool_calls, but its role is {role}, not assistant")
    calls = tuple(ToolCall(call.id, call.name, call.arguments) for call in message.tool_calls)
    return Message(
        role, message.content, calls, message.tool_call_id, message.name, message.reasoning
    )


def _read_constraint(constraint: pb.Constraint) -> Constraint | None:
    match constraint.WhichOneof("kind"):
        case "json_schema":
            schema = parse_schema("constraint.json_schema", constraint.json_schema)
            return JsonSchema(schema, constraint.strict or not constraint.HasField("strict"))
        case "json_object" if constraint.json_object:
            return JsonSchema({"type": "object"})
        case "regex":
            return Regex(constraint.regex)
        case "choices":
            if not constraint.choices.values:
                raise InvalidArgument("constraint.choices is empty; it needs at least one value")
            return Choices(tuple(constraint.choices.values))
        case "gbnf":
            return Gbnf(constraint.gbnf)
    return None


def _read_toolset(message: pb.GenerateRequest) -> Toolset | None:
    tools, mode, name = (
        read_tools(message.tools),
        message.tool_choice.mode,
        message.tool_choice.name,
    )
    if tools and not message.messages:
        raise InvalidArgument("tools need messages, not prompt or token_ids")
    if mode not in pb.ToolMode.values():
        raise InvalidArgument(f"tool_choice.mode is {mode}, which is no ToolMode")
    if name and all(tool.name != name for tool in tools):
        raise InvalidArgument(f"tool_choice.name is {name[:40]!r}, which isn't among the tools")
    if name and mode == pb.TOOL_MODE_NONE:
        raise InvalidArgument("tool_choice names a tool, but its mode is none")
    if mode == pb.TOOL_MODE_REQUIRED and not tools:
        raise InvalidArgument("tool_choice requires a call, but there are no tools")
    if mode == pb.TOOL_MODE_NONE or not tools:
        return None
    parallel = message.parallel_tool_calls or not message.HasField("parallel_tool_calls")
    return Toolset(tools, bool(name) or mode == pb.TOOL_MODE_REQUIRED, name, parallel)


def _write_calls(calls: Iterable[ToolCall]) -> list[pb.ToolCall]:
    return [
        pb.ToolCall(id=call.id, name=call.name, arguments=call.arguments, index=call.index)
        for call in calls
    ]


def write_logprob(entry: TokenLogprob) -> pb.TokenLogprob:
    top = map(write_logprob, entry.top)
    return pb.TokenLogprob(id=entry.token, piece=entry.piece, logprob=entry.logprob, top=top)
