"""Builds requests from plain Python values."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, Literal, TypeAlias, TypedDict, Unpack

from layaway.shared import limits
from layaway.shared.errors import InvalidArgument
from layaway.shared.images import decode_image, with_content
from layaway.shared.templates import ReasoningEffort
from layaway.shared.text import join_parts, replace_surrogates
from layaway.v1 import generation_pb2 as pb


@dataclass(frozen=True, slots=True)
class Raw:
    """Text or token ids to continue as they are, with no chat template."""

    prompt: str | Sequence[int]


@dataclass(frozen=True, slots=True)
class Gap:
    """A gap in a file, for a code model to fill in."""

    prefix: str
    suffix: str
    files: Mapping[str, str] | None = None
    """Other files that may help: the text of each, by its name."""


Messages: TypeAlias = str | Sequence[pb.Message | Mapping[str, Any]]
"""A conversation. A string is one turn of the user."""

Input: TypeAlias = Messages | Raw | Gap | pb.GenerateRequest
Text: TypeAlias = str | Sequence[int]


class TemplateOptions(TypedDict, total=False):
    """The options that change the prompt."""

    tools: Sequence[pb.Tool | Mapping[str, Any]] | None
    """As a mapping: `name`, `description`, `parameters`, a JSON Schema, and `strict`."""
    reasoning_effort: ReasoningEffort | None
    template_kwargs: str | Mapping[str, Any] | None
    continue_final_message: bool | None
    time: str | None


class Options(TemplateOptions, total=False):
    """generation.proto describes each. One left out, or None, takes the model's default."""

    model: str | None
    session: str | None
    device: str | None
    cache_salt: str | None
    prompt_cache_key: str | None
    background: bool | None

    max_tokens: int | None
    min_tokens: int | None
    reasoning_budget: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    repeat_penalty: float | None
    repeat_last_n: int | None
    frequency_penalty: float | None
    presence_penalty: float | None
    dry_multiplier: float | None
    dry_base: float | None
    dry_allowed_length: int | None
    dry_penalty_last_n: int | None
    dry_sequence_breakers: str | Sequence[str] | None
    logit_bias: Mapping[int, float] | None
    allowed_token_ids: Sequence[int] | None
    mirostat: int | None
    mirostat_tau: float | None
    mirostat_eta: float | None
    logprobs: bool | None
    top_logprobs: int | None
    entropy_control: bool | None
    entropy_trace: bool | None
    speculation: bool | None

    json_schema: str | Mapping[str, Any] | None
    strict: bool | None
    """False serves `json_schema` as far as it can be enforced; see `Reply.unenforced`."""
    json_object: bool | None
    regex: str | None
    choices: Sequence[str] | None
    gbnf: str | None

    tool_choice: Literal["auto", "none", "required"] | str | None
    """A mode, or the name of the tool that must be called."""
    parallel_tool_calls: bool | None


_PARAMS = pb.Params.DESCRIPTOR.fields_by_name.keys()
_CONSTRAINTS = pb.Constraint.DESCRIPTOR.fields_by_name.keys()
_KINDS = {field.name for field in pb.Constraint.DESCRIPTOR.oneofs_by_name["kind"].fields}
_PART_TYPES = {"text", "thinking", "image", "image_url"}
_TOOL_MODES = {
    "auto": pb.TOOL_MODE_AUTO,
    "none": pb.TOOL_MODE_NONE,
    "required": pb.TOOL_MODE_REQUIRED,
}


def build_request(input: Input, **options: Unpack[Options]) -> pb.GenerateRequest:
    """The message that `generate` would send. Given one as input, it adds the options to a copy."""
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    if unknown := options.keys() - Options.__optional_keys__:
        raise TypeError(f"unknown option {min(unknown)!r}")
    if len(constraints := sorted(given.keys() & _KINDS)) > 1:
        raise InvalidArgument(f"set only one of {' and '.join(constraints)}")

    request = pb.GenerateRequest()
    if isinstance(input, pb.GenerateRequest):
        request.CopyFrom(input)
    elif isinstance(input, Gap):
        with _naming("infill"):
            files = [
                pb.InfillFile(name=name, text=text) for name, text in (input.files or {}).items()
            ]
            request.infill.CopyFrom(
                pb.Infill(prefix=input.prefix, suffix=input.suffix, files=files)
            )
    elif not isinstance(input, Raw):
        request.messages.extend(to_messages(input))
    elif isinstance(input.prompt, str):
        with _naming("prompt"):
            request.prompt = input.prompt
    else:
        with _naming("token_ids"):
            request.token_ids.extend(input.prompt)
    for name, value in given.items():
        with _naming(name):
            request.MergeFrom(_option(name, value))
    return request


def to_messages(messages: Messages) -> list[pb.Message]:
    turns = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    with _naming("messages"):
        return [turn if isinstance(turn, pb.Message) else _message(turn) for turn in turns]


def template_request(
    messages: Messages, model: str, **options: Unpack[TemplateOptions]
) -> pb.ApplyTemplateRequest:
    given = build_request(messages, model=model, **options).ListFields()
    return pb.ApplyTemplateRequest(**{field.name: value for field, value in given})


def batch_request(inputs: Iterable[Input], **options: Unpack[Options]) -> pb.GenerateBatchRequest:
    each = [inputs] if isinstance(inputs, str) else inputs
    return pb.GenerateBatchRequest(requests=[build_request(input, **options) for input in each])


def embed_request(
    texts: str | Sequence[Text], model: str, device: str, truncate: bool, dimensions: int
) -> pb.EmbedRequest:
    inputs = [_input(text) for text in ([texts] if isinstance(texts, str) else texts)]
    with _naming("dimensions"):
        return pb.EmbedRequest(
            model=model, inputs=inputs, device=device, truncate=truncate, dimensions=dimensions
        )


def rerank_request(
    query: str, documents: Sequence[str], model: str, device: str, truncate: bool, top_n: int
) -> pb.RerankRequest:
    request = pb.RerankRequest(model=model, device=device, truncate=truncate)
    with _naming("query"):
        request.query = replace_surrogates(query)
    with _naming("documents"):
        each = [documents] if isinstance(documents, str) else documents
        request.documents.extend(map(replace_surrogates, each))
    with _naming("top_n"):
        request.top_n = top_n
    return request


def evaluate_request(
    text: Text | Raw, model: str, device: str, top_logprobs: int | None
) -> pb.EvaluateLogprobsRequest:
    given = _input(text.prompt if isinstance(text, Raw) else text)
    request = pb.EvaluateLogprobsRequest(
        model=model, token_ids=given.token_ids, device=device, top_logprobs=top_logprobs
    )
    if isinstance(text, Raw):
        request.prompt = given.text
    else:
        request.text = given.text
    return request


def clear_request(session: str | None, model: str) -> pb.ClearStateRequest:
    if session is None:
        return pb.ClearStateRequest(model=model, all=True)
    return pb.ClearStateRequest(model=model, session=session)


def restore_parts(state: bytes, first: pb.RestoreStateRequest) -> Iterator[pb.RestoreStateRequest]:
    """Checks `state` eagerly, since gRPC reports an error in an iterator as a cancellation."""
    try:
        data = memoryview(state)
    except TypeError:
        kind = type(state).__name__
        raise InvalidArgument(f"state must be the bytes from save_state, not a {kind}") from None
    size = limits.STATE_CHUNK_BYTES
    first.data = bytes(data[:size])
    starts = range(size, len(data), size)
    return chain([first], (pb.RestoreStateRequest(data=bytes(data[i : i + size])) for i in starts))


@contextmanager
def _naming(field: str) -> Iterator[None]:
    """Protobuf's own errors don't say which field they are about."""
    try:
        yield
    except (TypeError, ValueError, AttributeError) as error:
        raise InvalidArgument(f"{field}: {error}") from None


def _option(name: str, value: Any) -> pb.GenerateRequest:
    if name in ("stop", "choices", "dry_sequence_breakers") and isinstance(value, str):
        value = [value]
    if name in ("json_schema", "template_kwargs"):
        value = _json_text(value)
    elif name == "choices":
        value = pb.Choices(values=value)
    elif name == "tools":
        value = [tool if isinstance(tool, pb.Tool) else _tool(tool) for tool in value]
    elif name == "tool_choice":
        is_mode = value in _TOOL_MODES
        value = pb.ToolChoice(mode=_TOOL_MODES[value]) if is_mode else pb.ToolChoice(name=value)

    if name in _PARAMS:
        return pb.GenerateRequest(params=pb.Params(**{name: value}))
    if name in _CONSTRAINTS:
        return pb.GenerateRequest(constraint=pb.Constraint(**{name: value}))
    return pb.GenerateRequest(**{name: value})


def _message(fields: Mapping[str, Any]) -> pb.Message:
    if not isinstance(fields, Mapping):
        raise TypeError('give a list of turns such as {"role": "user", "content": "Hi"}')
    given = dict(fields)
    parts = given.pop("content") if isinstance(given.get("content"), list) else []
    _check_parts(parts)
    if thinking := join_parts(part["thinking"] for part in parts if part["type"] == "thinking"):
        given["reasoning"] = given.get("reasoning") or thinking
    for name, value in given.items():
        given[name] = replace_surrogates(value) if isinstance(value, str) else value
    message = pb.Message(**given)
    shown = [_part(part, message.role == "tool") for part in parts if part["type"] != "thinking"]
    return with_content(message, shown) if shown else message


def _check_parts(parts: list[Any]) -> None:
    for part in parts:
        if not isinstance(part, Mapping) or part.get("type") not in _PART_TYPES & part.keys():
            raise TypeError(
                "give a list of turns whose content is a string, or parts such as "
                '{"type": "text", "text": "Hi"}, {"type": "thinking", "thinking": "Hm"} '
                'and {"type": "image", "image": Path("cat.png")}'
            )


def _part(part: Mapping[str, Any], in_result: bool) -> str | pb.Image:
    value = part[part["type"]]
    if part["type"] == "text":
        return replace_surrogates(value or "")
    if isinstance(value, Mapping):
        value = value.get("url", "")
    if isinstance(value, Path):
        try:
            value = value.read_bytes()
        except OSError as error:
            raise ValueError(f"can't read {value}: {error.strerror}") from None
    data = decode_image(value) if isinstance(value, str) else value
    return pb.Image(data=data, skippable=in_result)


def _tool(fields: Mapping[str, Any]) -> pb.Tool:
    if "name" not in fields:
        raise TypeError("each needs its name, description and parameters at the top level")
    given: dict[str, Any] = {**fields, "parameters": _json_text(fields.get("parameters", ""))}
    return pb.Tool(**given)


def _input(text: Text) -> pb.Input:
    return pb.Input(text=text) if isinstance(text, str) else pb.Input(token_ids=text)


def _json_text(value: Any) -> str:
    return replace_surrogates(
        value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    )
