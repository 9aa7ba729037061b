"""The form in which a template takes a conversation.

It is that of Hugging Face's transformers, unless samples show that the template needs another.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

from layaway.shared.errors import InvalidArgument
from layaway.worker.chat.json_text import dump_json, parse_json
from layaway.worker.chat.messages import Message, Role, Tool, ToolCall

SAMPLE_TIME = datetime(2025, 1, 1, tzinfo=UTC)
"""Samples are compared with each other, so the clock must not move between them."""
SAMPLE_QUESTION = Message(Role.USER, "A question.")
SAMPLE_TOOL = Tool(
    "sample",
    "A tool.",
    {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}},
)

_IN_CONTENT = "content"
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning", "tool_plan", _IN_CONTENT)


@dataclass(frozen=True)
class TemplateConventions:
    reasoning_key: str = "reasoning_content"
    """Where a turn's reasoning goes. Under "content" it is a block, as Mistral has it."""
    always_lists_tools: bool = False
    """With no tools, `tools` is an empty list and not None."""
    reads_functions: bool = False
    """It wants the tools as JSON text in `functions`, and the time in `datetime`."""
    arguments_as_text: bool = False
    content_as_parts: bool = False
    """It shows a turn's text only from a list of parts, as some vision models' templates do."""
    nests_results: bool = False
    """It wants results in `tool_responses` of the turn that called, as early Gemma 4 files do."""

    def variables(
        self, messages: Sequence[Message], tools: Sequence[Tool], time: datetime = SAMPLE_TIME
    ) -> dict[str, Any]:
        listed = [_tool(tool) for tool in tools]
        turns = [self._message(message) for message in messages]
        variables: dict[str, Any] = {
            "messages": _nest_results(turns) if self.nests_results else turns,
            "tools": listed if listed or self.always_lists_tools else None,
            "strftime_now": lambda pattern: time.strftime(pattern),
        }
        if self.reads_functions:
            variables |= {"functions": dump_json(listed), "datetime": time.strftime("%b %d %Y")}
        return variables

    def _message(self, message: Message) -> dict[str, Any]:
        # Templates test for the presence of these keys, so an empty one is left out.
        optional: dict[str, Any] = {
            "name": message.name,
            "tool_call_id": message.tool_call_id,
            "reasoning_content": message.reasoning,
            "tool_calls": [self._call(call) for call in message.tool_calls],
        }
        if self.reasoning_key != _IN_CONTENT:
            optional[self.reasoning_key] = message.reasoning
        elif message.reasoning and message.role is Role.ASSISTANT:
            optional["content"] = [
                {"type": "thinking", "thinking": message.reasoning},
                {"type": "text", "text": message.content},
            ]
        present = {key: value for key, value in optional.items() if value}
        parts = [{"type": "text", "text": message.content}]
        content = parts if self.content_as_parts else message.content
        return {"role": message.role.value, "content": content, **present}

    def _call(self, call: ToolCall) -> dict[str, Any]:
        arguments = (call.arguments or "{}") if self.arguments_as_text else parse_arguments(call)
        function = {"name": call.name, "arguments": arguments}
        return {"id": call.id, "type": "function", "function": function}


def find_conventions(try_render: Callable[[Mapping[str, Any]], str]) -> TemplateConventions:
    """`try_render` runs the template on some variables, and gives "" if it fails."""
    answer = Message(Role.ASSISTANT, "An answer.", reasoning="A sample\nthought.")
    calling = replace(answer, content="", tool_calls=(ToolCall("call00001", SAMPLE_TOOL.name),))

    def prompt(conventions: TemplateConventions, *turns: Message) -> str:
        tools = [SAMPLE_TOOL] if turns else []
        variables = conventions.variables([SAMPLE_QUESTION, *turns], tools)
        return try_render(variables | {"enable_thinking": True})

    found = TemplateConventions()
    remedies: dict[str, list[Message]] = {
        "always_lists_tools": [],
        "reads_functions": [],
        "arguments_as_text": [calling],
    }
    for name, turns in remedies.items():
        change: dict[str, Any] = {name: True}
        if not prompt(found, *turns) and prompt(replace(found, **change), *turns):
            found = replace(found, **change)
    in_parts = replace(found, content_as_parts=True)
    if SAMPLE_QUESTION.content not in prompt(found) and SAMPLE_QUESTION.content in prompt(in_parts):
        found = in_parts
    for key in _REASONING_KEYS:
        keyed = replace(found, reasoning_key=key)
        # A template that merely prints a list of blocks escapes the thought's line break.
        if any(answer.reasoning in prompt(keyed, turn) for turn in (answer, calling)):
            found = keyed
            break
    # Text before a call has no place in such a turn but the reasoning, so that must show too.
    result = Message(Role.TOOL, "A result.", tool_call_id=calling.tool_calls[0].id)
    nesting = replace(found, nests_results=True)
    text = prompt(nesting, calling, result)
    shown = result.content in text and calling.reasoning in text
    return nesting if shown and text != prompt(found, calling, result) else found


def parse_arguments(call: ToolCall) -> Any:
    try:
        return parse_json("arguments", call.arguments or "{}")
    except InvalidArgument:
        return call.arguments  # A call that was cut short may be sent back as it is.


def _nest_results(turns: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A turn's calls, their results and the answer to those all become one turn."""
    nested: list[dict[str, Any]] = []
    for turn in turns:
        caller = nested[-1] if nested and "tool_calls" in nested[-1] else None
        answers = turn["role"] == Role.ASSISTANT.value and "tool_calls" not in turn
        if caller and turn["role"] == Role.TOOL.value:
            names = {call["id"]: call["function"]["name"] for call in caller["tool_calls"]}
            name = names.get(turn.get("tool_call_id"), turn.get("name", "unknown"))
            caller.setdefault("tool_responses", []).append(
                {"name": name, "response": turn["content"]}
            )
        elif caller and answers and not caller["content"]:
            caller["content"] = turn["content"]
        else:
            nested.append(turn)
    return nested


def _tool(tool: Tool) -> dict[str, Any]:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function}
