"""A request passes every check that needs no model, or is refused with a reason.

The first byte picks an HTTP route. Past the last of them, the rest is a gRPC message.
"""

import asyncio
import json
import random
from contextlib import AsyncExitStack, suppress

import atheris

from layaway.router.api.http.bodies import Body
from layaway.router.api.http.protocol import Call
from layaway.router.api.http_app import ROUTES
from layaway.router.requests.generation import GenerationRequest
from layaway.shared.errors import LayawayError, Unavailable
from layaway.shared.limits import MESSAGE_FIELDS
from layaway.shared.runtime.auth import Caller
from layaway.shared.runtime.parsing import parse
from layaway.shared.settings.models import SamplingDefaults
from layaway.v1 import generation_pb2 as pb
from layaway.worker.api import wire

LOOP = asyncio.new_event_loop()
HANDLERS = {path: handler for method, path, handler in ROUTES if method == "POST"}
PADDING = pb.GenerateRequest(model="a" * MESSAGE_FIELDS).SerializeToString()
"""Only a long message has its fields counted. A later `model` replaces this one."""

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
FUNCTION = {"name": "f", "description": "Does it.", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
USER = {"role": "user", "content": "Hi"}
PARTS = {"role": "user", "content": [{"type": "text", "text": "Hi"}]}
RESULT = {"role": "tool", "tool_call_id": "c", "content": "1"}


def called(arguments):
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [call]}


BODIES = {
    "/v1/chat/completions": {
        "messages": [PARTS, called("{}"), RESULT],
        "tools": TOOLS,
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
        "chat_template_kwargs": {"enable_thinking": False},
    },
    "/v1/completions": {"prompt": [[1, 2], "a"], "n": 2, "stop": ["a"], "logit_bias": {"1": 2}},
    "/v1/embeddings": {"input": ["a", [1]]},
    "/v1/responses": {
        "input": [
            USER,
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "So."}]},
            {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": "1"},
        ],
        "tools": [{"type": "function", **FUNCTION}, {"type": "custom", "name": "g"}],
        "text": {"format": {"type": "json_schema", "name": "s", "schema": SCHEMA}},
        "reasoning": {"effort": "low"},
    },
    "/v1/messages": {
        "max_tokens": 2000,
        "system": PARTS["content"],
        "messages": [
            PARTS,
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {"a": 1}}],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c"}]},
        ],
        "tools": [{"name": "f", "input_schema": SCHEMA}],
        "thinking": {"type": "enabled", "budget_tokens": 1024},
    },
    "/v1/messages/count_tokens": {"messages": [USER]},
    "/api/chat": {"messages": [USER, called({"a": 1}), RESULT], "tools": TOOLS, "format": SCHEMA},
    "/api/generate": {"prompt": "a", "options": {"seed": 1, "num_predict": 2}, "keep_alive": "5m"},
    "/api/embed": {"input": ["a"]},
    "/completion": {"prompt": "a", "grammar": 'root ::= "a"', "samplers": ["top_k"]},
    "/infill": {"input_prefix": "a", "input_suffix": "b", "input_extra": [{"text": "c"}]},
    "/tokenize": {"content": "a"},
    "/detokenize": {"tokens": [1]},
    "/apply-template": {"messages": [USER], "tools": TOOLS},
    "/v1/systemone": {"state": "a", "questions": {"q": {"type": "noul", "instructions": "Is it?"}}},
}
MESSAGE = pb.GenerateRequest(
    model="m",
    messages=[USER, {"role": "assistant", "tool_calls": [{"name": "f", "arguments": "{}"}]}],
    tools=[{"name": "f", "parameters": json.dumps(SCHEMA)}],
    constraint={"json_schema": json.dumps(SCHEMA)},
    params={"temperature": 0.5, "seed": 1, "logit_bias": {7: 1}, "stop": ["a"]},
    template_kwargs='{"a": 1}',
    time="2026-03-01T09:30:00+01:00",
    resume_ids=[1, 2],
)
ODD_VALUES = (
    *(None, True, False, 0, 1, -1, 0.5, 2**31, 2**32, 2**64, 10**400, 1e39, -1e308, float("nan")),
    *("", "a", "\ud800", "\0", "{}", "[1]", [], [[]], [""], [1], {}, [{}], {"": None}),
)


def body_fields(model=Body):
    nested = (body_fields(each) for each in model.__subclasses__())
    return {field.alias or name for name, field in model.model_fields.items()}.union(*nested)


FIELDS = sorted(body_fields())


class Checks:
    """Stands where the gateway does, and stops a request once it has been checked."""

    async def generate(self, request, caller):
        await GenerationRequest.create(request, caller)
        wire.read_request(request, SamplingDefaults())
        raise Unavailable("checked")
        yield

    def __getattr__(self, name):
        raise Unavailable("checked")


def seeds():
    for path, body in BODIES.items():
        fields = {"model": "m", "stream": False} | body
        yield bytes([list(HANDLERS).index(path)]) + json.dumps(fields).encode()
    yield b"\xff" + MESSAGE.SerializeToString()


def check(data):
    with suppress(LayawayError):
        LOOP.run_until_complete(send(data[0] if data else 0, data[1:]))


async def send(route, body):
    if route >= len(HANDLERS):
        request = parse(PADDING + body, pb.GenerateRequest.FromString)
        await anext(Checks().generate(request, Caller()))
    async with AsyncExitStack() as resources:
        await list(HANDLERS.values())[route](Call(Checks(), Caller(), {}, {}, {}, body, resources))


def mutate(data, max_size, seed):
    """Changed bytes are seldom JSON, so two changes in three set a value in the body instead."""
    chance = random.Random(seed)
    with suppress(ValueError, RecursionError):
        if seed % 3 and (places := list(containers(body := json.loads(data[1:])))):
            place = chance.choice(places)
            value = chance.choice(chance.choice([ODD_VALUES, ODD_VALUES, FIELDS, places]))
            value = json.loads(json.dumps(value))
            if isinstance(place, list):
                at = chance.randint(0, len(place))
                place[at : at + 1] = [value]
            else:
                place[chance.choice(chance.choice([FIELDS, list(place) or FIELDS]))] = value
            return (data[:1] + json.dumps(body).encode())[:max_size]
    return atheris.Mutate(data, max_size)


def containers(value):
    if isinstance(value, list | dict):
        yield value
        for each in value.values() if isinstance(value, dict) else value:
            yield from containers(each)
