"""A request's input items, and their translation to gRPC's messages."""

from collections.abc import Iterable
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from layaway.router.api.http.bodies import Body, json_text
from layaway.router.api.responses.tools import ResponseTools, ToolName
from layaway.router.api.shapes.messages import ChatMessage, ContentPart
from layaway.shared.images import left_out_note
from layaway.shared.templates import TEXT_ARGUMENT
from layaway.shared.text import join_parts
from layaway.v1 import generation_pb2 as pb


class MessageInput(ChatMessage):
    type: Literal["message"] = "message"


class ReasoningPart(Body):
    text: str


class ReasoningInput(Body):
    """Another server's `encrypted_content` can't be read, so its summary stands in."""

    type: Literal["reasoning"]
    content: list[ReasoningPart] = Field([], fail_fast=True)
    summary: list[ReasoningPart] = Field([], fail_fast=True)

    def to_message(self) -> pb.Message:
        parts = self.content or self.summary
        return pb.Message(role="assistant", reasoning=join_parts(part.text for part in parts))


class CallInput(ToolName):
    call_id: str

    def _message(self, arguments: str) -> pb.Message:
        call = pb.ToolCall(id=self.call_id, name=self.flat_name, arguments=arguments)
        return pb.Message(role="assistant", tool_calls=[call])


class FunctionCallInput(CallInput):
    type: Literal["function_call"]
    arguments: str

    def to_message(self) -> pb.Message:
        return self._message(self.arguments)


class CustomCallInput(CallInput):
    type: Literal["custom_tool_call"]
    input: str

    def to_message(self) -> pb.Message:
        return self._message(json_text({TEXT_ARGUMENT: self.input}))


def _note_if_unreadable(part: Any) -> Any:
    kind = part.get("type") if isinstance(part, dict) else None
    is_inline = kind == "input_image" and str(part.get("image_url")).startswith("data:")
    if kind in ("input_image", "input_file", "input_audio") and not is_inline:
        return {"text": left_out_note(kind.removeprefix("input_"))}
    return part


OutputPart = Annotated[ContentPart, BeforeValidator(_note_if_unreadable)]


class CallOutputInput(Body):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str = ""
    output: str | Annotated[list[OutputPart], Field(fail_fast=True)]

    def to_message(self) -> pb.Message:
        return ChatMessage(role="tool", content=self.output, tool_call_id=self.call_id).to_message()


class ToolsInput(Body):
    type: Literal["additional_tools"]
    tools: ResponseTools


class HostedCallInput(Body):
    """A call that another server ran. It is left out of the prompt, as its tool is."""

    type: Literal[
        "web_search_call",
        "file_search_call",
        "code_interpreter_call",
        "image_generation_call",
        "mcp_call",
        "mcp_list_tools",
    ]


def _default_type(item: Any) -> Any:
    if not isinstance(item, dict):
        return item
    kind = item.get("type") or ("item_reference" if item.keys() == {"id"} else "message")
    if kind == "item_reference":
        raise ValueError("this server stores nothing to refer to; send the item itself")
    return item | {"type": kind}


Turn = MessageInput | ReasoningInput | FunctionCallInput | CustomCallInput | CallOutputInput
InputItem = Annotated[
    Turn | ToolsInput | HostedCallInput, Field(discriminator="type"), BeforeValidator(_default_type)
]


def to_messages(items: Iterable[InputItem]) -> list[pb.Message]:
    """A reply's reasoning, text and calls are separate items, and become one turn again."""
    messages: list[pb.Message] = []
    given = (item.to_message() for item in items if isinstance(item, Turn))
    for role, run in groupby(given, lambda message: message.role):
        parts = list(run)
        messages += [_one_turn(parts)] if role == "assistant" else parts
    return messages


def _one_turn(parts: list[pb.Message]) -> pb.Message:
    turn = pb.Message(
        role="assistant",
        reasoning=join_parts(part.reasoning for part in parts),
        content=join_parts(part.content for part in parts),
        tool_calls=[call for part in parts for call in part.tool_calls],
        images=[image for part in parts for image in part.images],
    )
    for index, call in enumerate(turn.tool_calls):
        call.index = index
    return turn
