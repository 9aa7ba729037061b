"""Writes tools, calls and results as ordinary messages, where a template has no place for them."""

from collections.abc import Sequence
from dataclasses import replace

from layaway.worker.chat.conventions import parse_arguments
from layaway.worker.chat.formats.description import CallFormat, ChatFormat
from layaway.worker.chat.formats.known import FALLBACK_CALLS
from layaway.worker.chat.formats.writing import Arguments, write_calls
from layaway.worker.chat.json_text import dump_json
from layaway.worker.chat.messages import Message, Role, Tool, ToolCall

_FALLBACK_INSTRUCTIONS = """\
You have these tools:
{tools}

To use a tool, reply with only this:
TOOL_CALL {{"name": "<its name>", "arguments": {{<its arguments>}}}}
When you have its result, or need no tool, answer in plain words.

Examples, if there were a tool "clock":
user
Who painted the Mona Lisa?
assistant
Leonardo da Vinci.
user
What time is it in Lima?
assistant
TOOL_CALL {{"name": "clock", "arguments": {{"place": "Lima"}}}}
user
Result of clock: 14:05
assistant
It is 14:05 in Lima."""
"""Without an example of each kind, small models never call a tool, or always do."""

_INSTRUCTIONS = """\
You have these tools:
{tools}

To use a tool, write a call exactly like this one, with its name and its arguments:
{example}"""
"""For a model that was trained on a format of its own, but whose template lists no tools."""


def inline_tools(
    form: ChatFormat, messages: Sequence[Message], tools: Sequence[Tool]
) -> tuple[Sequence[Message], Sequence[Tool]]:
    """What to give the template, so that the model sees all of the conversation."""
    if not form.template_writes_results:
        messages = _with_results_as_text(messages)
    if not form.template_writes_calls:
        messages = [_with_calls_as_text(form, message) for message in messages]
    if form.template_lists_tools or not tools:
        return messages, tools
    return _with_instructions(messages, _instructions(form.calls, tools)), ()


def _with_results_as_text(messages: Sequence[Message]) -> list[Message]:
    names = {call.id: call.name for message in messages for call in message.tool_calls}
    turns: list[Message] = []
    results: list[str] = []
    for message, following in zip(messages, [*messages[1:], None], strict=False):
        if message.role is not Role.TOOL:
            turns.append(message)
            continue
        name = message.name or names.get(message.tool_call_id, "the tool")
        results.append(f"Result of {name}: {message.content}")
        # Results in a row share a turn, because many templates insist that roles alternate.
        if following is None or following.role is not Role.TOOL:
            turns.append(Message(Role.USER, "\n".join(results)))
            results = []
    return turns


def _with_calls_as_text(form: ChatFormat, message: Message) -> Message:
    if not message.tool_calls:
        return message
    calls = write_calls(form.calls, [(call.name, _arguments(call)) for call in message.tool_calls])
    # Templates take all that comes before this marker for reasoning, and drop it.
    closing = form.thought.closing
    calls = calls.replace(closing, f"\\u{ord(closing[0]):04x}{closing[1:]}")
    return replace(
        message, content="\n".join(filter(None, [message.content, calls])), tool_calls=()
    )


def _arguments(call: ToolCall) -> Arguments:
    arguments = parse_arguments(call)
    return arguments if isinstance(arguments, dict) else call.arguments


def _instructions(form: CallFormat, tools: Sequence[Tool]) -> str:
    listing = "\n".join(
        f"- {tool.name}: {tool.description} Arguments: {dump_json(tool.parameters)}"
        for tool in tools
    )
    if form is FALLBACK_CALLS:
        return _FALLBACK_INSTRUCTIONS.format(tools=listing)
    example = write_calls(form, [("tool_name", {"argument": "value"})])
    return _INSTRUCTIONS.format(tools=listing, example=example)


def _with_instructions(turns: Sequence[Message], instructions: str) -> list[Message]:
    if turns and turns[0].role is Role.SYSTEM:
        return [replace(turns[0], content=f"{turns[0].content}\n\n{instructions}"), *turns[1:]]
    return [Message(Role.SYSTEM, instructions), *turns]
