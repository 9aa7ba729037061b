"""Parses JSON request bodies. An error names the field that is wrong."""

import codecs
import json
import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails, PydanticKnownError, from_json

from layaway.router.api.http.errors import BadRequest
from layaway.shared import limits
from layaway.shared.runtime.offload import entries, offload_if_large


def _one_by_one(ids: Any) -> Any:
    """pydantic holds the GIL through a whole list, but not through a generator."""
    if not isinstance(ids, list):
        return ids
    if len(ids) > limits.TOKEN_IDS:
        sizes = {"max_length": limits.TOKEN_IDS, "actual_length": len(ids)}
        raise PydanticKnownError("too_long", {"field_type": "List", **sizes})
    return entries(ids)


Int32 = Annotated[int, Field(ge=-(1 << 31), lt=1 << 31)]
Count = Annotated[int, Field(ge=0, lt=1 << 31)]
TokenId = Annotated[int, Field(ge=0, lt=1 << 31, strict=True)]
TokenIds = Annotated[list[TokenId], Field(fail_fast=True), BeforeValidator(_one_by_one)]
Texts = Annotated[list[str], Field(fail_fast=True)]
Inputs = (
    str
    | TokenIds
    | Annotated[list[str | TokenIds], Field(max_length=limits.EMBED_INPUTS, fail_fast=True)]
)
"""One text or list of tokens, or several."""

_FREE_FORM = "a schema, a tool call or another JSON value"
_SURROGATE = re.compile(rb"\\(?:\\|u(?i:d[89ab]\w\w\\ud[c-f]\w\w|(d[89a-f][0-9a-f]{2})))")
"""An escaped backslash, a pair of surrogates, or a lone one, which alone fills the group."""


class Body(BaseModel):
    """Null means unset. Unknown fields are passed over, except those in `unsupported`."""

    model_config = ConfigDict(allow_inf_nan=False, frozen=True, defer_build=True)

    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {}
    """Fields that would change the answer, each with the values at which it does nothing."""

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        given = {key: value for key, value in data.items() if value is not None}
        for key in given.keys() & cls.unsupported.keys():
            if given[key] not in cls.unsupported[key]:
                raise BadRequest(f"{key} isn't supported here; leave it out", key)
        return given

    @classmethod
    async def load(cls, body: bytes) -> Self:
        """`parse`, off the event loop if the body is large."""
        return await offload_if_large(len(body), lambda: cls.parse(body))

    @classmethod
    def parse(cls, body: bytes) -> Self:
        _check_entries(body)
        try:
            data = _read_json(body.removeprefix(codecs.BOM_UTF8))
        except (ValueError, RecursionError) as error:
            raise BadRequest(f"the body isn't valid JSON: {error}") from None
        if not isinstance(data, dict):
            raise BadRequest("the body must be a JSON object")
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            # Of a union's alternatives, the one that got furthest is the one that was meant.
            fault = max(error.errors(), key=lambda e: (e["type"] == "too_long", len(e["loc"])))
            raise _explain(fault, data) from None


def split_inputs(inputs: Inputs, field: str) -> list[str | list[int]]:
    is_one = not inputs or isinstance(inputs, str) or isinstance(inputs[0], int)
    given: list[Any] = [inputs] if is_one else list(inputs)
    if not all(given):
        raise BadRequest(f"{field} is empty, or holds an empty entry", field)
    return given


def json_text(value: Any) -> str:
    """No other thread runs while a value is encoded, so its entries are counted first."""
    pending, count = [value], 0
    while pending:
        if isinstance(each := pending.pop(), dict | list):
            count += len(each)
            limits.check_size(_FREE_FORM, count, limits.MESSAGE_FIELDS, "entries or more")
            pending += each.values() if isinstance(each, dict) else each
    return json.dumps(value, ensure_ascii=False)


def _read_json(body: bytes) -> Any:
    # JavaScript may cut a string inside an emoji.
    body = _SURROGATE.sub(lambda found: rb"\ufffd" if found[1] else found[0], body)
    if body.count(b",") <= limits.MESSAGE_FIELDS:
        return from_json(body)
    # This parser is slower, but other threads can run each time that it calls Python for a number.
    return json.loads(body.decode(), parse_int=lambda n: int(n), parse_float=lambda n: float(n))


def _check_entries(body: bytes) -> None:
    """Bounds the memory of parsing: `{}` grows twenty times as a Python object."""
    limit = limits.MESSAGE_FIELDS
    if len(body) <= limit:
        return
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    parts = unescaped.split(b'"', 2 * limit + 1)
    openings = sum(outside.count(b"{") + outside.count(b"[") for outside in parts[::2])
    if len(parts) // 2 + openings > limit:
        raise BadRequest(f"the body has too many strings, objects and arrays; the limit is {limit}")


def _explain(fault: ErrorDetails, data: Any) -> BadRequest:
    place = ""
    # A location also has steps for the alternatives of unions, which the client never wrote.
    for step in fault["loc"]:
        if isinstance(step, int) and isinstance(data, list) and step < len(data):
            place, data = f"{place}[{step}]", data[step]
        elif isinstance(data, dict) and step in data:
            place, data = f"{place}.{step}", data[step]
    if fault["type"] == "missing":
        name = fault["loc"][-1]
        place = place if data is None else f"{place}.{name}"
        return BadRequest(f"{place[1:]} is required", place[1:])
    message = fault["msg"].removeprefix("Value error, ").partition(" or instance of")[0]
    value = fault["input"]
    shown = f", not {json_text(value)[:80]}" if isinstance(value, str | int | float) else ""
    return BadRequest(f"{place[1:]}: {message}{shown}", place[1:])
