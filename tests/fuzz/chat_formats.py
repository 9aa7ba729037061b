"""Whatever a model wants to write, its calls are JSON and its stream adds up to its result.

The first byte picks the family, and the second the request. Past the last family, the rest is a
template, whose format must be found or fall back.
"""

import json
from contextlib import suppress

from layaway.shared.errors import LayawayError
from layaway.v1 import generation_pb2 as pb
from layaway.worker.reply import ReplyFactory
from tests.support.chat_formats import SILENT_TEMPLATES, TEMPLATES, Speaker, speaker, tool
from tests.support.vocabulary import ToyVocabulary

FAMILIES = [*TEMPLATES, *SILENT_TEMPLATES]
PROPERTIES = {"s": {"type": "string"}, "n": {"type": ["number", "string"]}, "v": {}}
TOOLS = [tool("f", PROPERTIES), tool("f.g", additionalProperties=True)]
CALLS = [("f", {"s": 'é\n"', "n": 1.5, "v": [{"k": None}, True, "\\"]}), ("f.g", {"x": "1"})]
REQUESTS = (
    {"tools": TOOLS},
    {"tools": TOOLS, "tool_choice": {"mode": "TOOL_MODE_REQUIRED"}},
    {"tools": TOOLS, "constraint": {"json_object": True}, "reasoning_budget": 4},
    {"stop": ["ST", "STOP", "é"]},
)
VOCABULARY = ToyVocabulary()


def seeds():
    for index, family in enumerate(FAMILIES):
        model = speaker(family)
        reasoning = "So." if model.replies.format.thinks else ""
        turn = model.turn("Hm.", reasoning, CALLS).encode()
        yield from (bytes([index, request]) + turn for request in range(len(REQUESTS)))
        yield bytes([255, 0]) + model.source.encode()


def check(data):
    family, request = data[:2].ljust(2, b"\0")
    text, fields = data[2:].decode(errors="ignore"), REQUESTS[request % len(REQUESTS)]
    if family < 255:
        check_reply(speaker(FAMILIES[family % len(FAMILIES)]), text, fields, len(data))
        return
    with suppress(LayawayError):
        model = Speaker(text, VOCABULARY, ReplyFactory(VOCABULARY, text))
        check_reply(model, "Hm.", fields, 8)


def check_reply(model, text, fields, max_tokens):
    written = model.say(text, temperature=0, max_tokens=max(1, min(max_tokens, 400)), **fields)
    result, events = written.result, written.events
    assert "".join(event.text for event in events) == result.text
    assert "".join(event.reasoning for event in events) == result.reasoning
    if result.finish_reason == pb.FINISH_REASON_TOOL_CALLS:
        for call in result.tool_calls:
            assert isinstance(json.loads(call.arguments), dict)
