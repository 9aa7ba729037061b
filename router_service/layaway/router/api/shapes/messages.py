"""Messages and tools in the shape of Chat Completions, and their translation to gRPC's."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AliasChoices,
    BeforeValidator,
    Discriminator,
    Field,
    ModelWrapValidatorHandler,
    Tag,
    field_validator,
    model_validator,
)
from pydantic_core import from_json

from layaway.router.api.http.bodies import Body, json_text
from layaway.router.api.http.errors import BadRequest
from layaway.shared import limits
from layaway.shared.images import decode_image, with_content
from layaway.shared.templates import EFFORTS
from layaway.shared.text import join_parts
from layaway.v1 import generation_pb2 as pb

MAX_PARTS = 4 * limits.MESSAGES
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_THINKING_PARTS = ("thinking", "reasoning")
TOOL_MODES = {
    "auto": pb.TOOL_MODE_AUTO,
    "none": pb.TOOL_MODE_NONE,
    "required": pb.TOOL_MODE_REQUIRED,
}


ImageData = Annotated[bytes, BeforeValidator(lambda given: decode_image(_url_of(given)))]


def _url_of(given: Any) -> str:
    url = given.get("url") if isinstance(given, dict) else given
    if not isinstance(url, str):
        raise ValueError("an image must be a data URL")
    return url


class ImagePart(Body):
    image_url: ImageData


class TextPart(Body):
    type: str = "text"
    text: str = Field(validation_alias=AliasChoices("text", "refusal", "thinking", "data"))

    @field_validator("type")
    @classmethod
    def _only_text(cls, kind: str) -> str:
        if kind not in (*_TEXT_PARTS, *_THINKING_PARTS, "redacted_thinking"):
            raise ValueError("the models here read only text and images")
        return kind

    @field_validator("text", mode="before")
    @classmethod
    def _join_nested(cls, text: Any) -> Any:
        """Mistral's thinking part holds a list of text parts."""
        if isinstance(text, list) and all(isinstance(part, dict) for part in text):
            return "".join(str(part.get("text", "")) for part in text)
        return text


def _is_image(part: Any) -> bool:
    return isinstance(part, ImagePart) or (
        isinstance(part, dict) and part.get("type") in ("image_url", "input_image")
    )


ContentPart = Annotated[
    Annotated[TextPart, Tag("Text")] | Annotated[ImagePart, Tag("Image")],
    Discriminator(lambda part: "Image" if _is_image(part) else "Text"),
]


class ChatFunction(Body):
    """Serves for a tool's definition, for `tool_choice` and for a call."""

    name: str
    description: str = ""
    parameters: dict[str, Any] | None = None
    strict: bool = False
    arguments: str | dict[str, Any] = ""


class ChatTool(Body):
    type: Literal["function"] = "function"
    id: str = ""
    function: ChatFunction

    def to_tool(self) -> pb.Tool:
        schema = self.function.parameters
        return pb.Tool(
            name=self.function.name,
            description=self.function.description,
            parameters=json_text(schema) if schema else "",
            strict=self.function.strict,
        )

    def to_call(self, index: int) -> pb.ToolCall:
        arguments = self.function.arguments
        text = arguments if isinstance(arguments, str) else json_text(arguments)
        return pb.ToolCall(id=self.id, name=self.function.name, arguments=text, index=index)


Tools = Annotated[list[ChatTool], Field(max_length=limits.TOOLS, fail_fast=True)]


class ChatMessage(Body):
    unsupported = {"audio": (), "function_call": (), "images": ([],)}

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | Annotated[list[ContentPart], Field(fail_fast=True)] = ""
    name: str = ""
    tool_calls: Annotated[list[ChatTool], Field(fail_fast=True)] = []
    tool_call_id: str = ""
    reasoning: str = Field("", validation_alias=AliasChoices("reasoning_content", "reasoning"))

    @model_validator(mode="wrap")
    @classmethod
    def _check_content(cls, data: Any, read: ModelWrapValidatorHandler[Self]) -> Self:
        """Without this, a misspelt `content` key would be taken for an empty message."""
        message = read(data)
        if message.role in ("system", "developer", "user") and "content" not in data:
            raise ValueError(f"a {message.role} message needs content")
        return message

    def to_message(self) -> pb.Message:
        message = pb.Message(
            role="tool" if self.role == "function" else self.role,
            name=self.name,
            tool_calls=[call.to_call(index) for index, call in enumerate(self.tool_calls)],
            tool_call_id=self.tool_call_id,
            reasoning=self.reasoning or self._thinking(),
        )
        return with_content(message, self._content(is_result=message.role == "tool"))

    def _content(self, is_result: bool) -> Iterator[str | pb.Image]:
        if isinstance(self.content, str):
            yield self.content
            return
        for part in self.content:
            if isinstance(part, ImagePart):
                yield pb.Image(data=part.image_url, skippable=is_result)
            elif part.type in _TEXT_PARTS:
                yield part.text

    def _thinking(self) -> str:
        parts = [] if isinstance(self.content, str) else self.content
        texts = (part for part in parts if isinstance(part, TextPart))
        return join_parts(part.text for part in texts if part.type in _THINKING_PARTS)


class AllowedTools(Body):
    mode: Literal["auto", "required"] = "auto"
    tools: Tools


class ChatToolChoice(Body):
    function: ChatFunction | None = None
    allowed_tools: AllowedTools | None = None


def check_parts(entries: Any) -> Any:
    """Validating too many parts would hold up every other request, so count them first."""
    listed = entries[: MAX_PARTS + 1] if isinstance(entries, list) else []
    values = (value for entry in listed if isinstance(entry, dict) for value in entry.values())
    parts = sum(len(value) for value in values if isinstance(value, list))
    if parts > MAX_PARTS:
        raise ValueError(f"they have {parts} parts and tool calls; the limit is {MAX_PARTS}")
    return entries


def ends_with_prefill(messages: Sequence[pb.Message]) -> bool:
    """Whether the last turn is the beginning of an answer, which some protocols always continue."""
    return bool(messages) and messages[-1].role == "assistant" and not messages[-1].tool_calls


def arguments_object(text: str, partial: bool = False) -> dict[str, Any] | None:
    """None if the call was cut short. With `partial`, the arguments that it completed."""
    try:
        arguments = from_json(text, allow_partial=partial)
    except ValueError:
        return None
    return arguments if isinstance(arguments, dict) else None


class TemplateFields(Body):
    reasoning_effort: Any = ""
    """A hint, so a value that we don't know, such as "auto", is ignored."""
    chat_template_kwargs: dict[str, Any] = {}
    continue_final_message: bool | None = None

    def to_template_options(self) -> dict[str, Any]:
        """The fields that `GenerateRequest` and `ApplyTemplateRequest` share."""
        kwargs = self.chat_template_kwargs
        return {
            "reasoning_effort": self.reasoning_effort if self.reasoning_effort in EFFORTS else "",
            "template_kwargs": json_text(kwargs) if kwargs else "",
            "continue_final_message": self.continue_final_message,
        }


class ChatInput(TemplateFields):
    messages: list[ChatMessage] = Field(min_length=1, max_length=limits.MESSAGES, fail_fast=True)
    tools: Tools = []
    tool_choice: Literal["auto", "none", "required"] | ChatToolChoice = "auto"
    add_generation_prompt: bool = True

    _check_parts = field_validator("messages", mode="before")(check_parts)

    def to_messages(self) -> list[pb.Message]:
        return [message.to_message() for message in self.messages]

    def to_tools(self) -> list[pb.Tool]:
        tools = [tool.to_tool() for tool in self.tools]
        if isinstance(self.tool_choice, ChatToolChoice) and self.tool_choice.allowed_tools:
            allowed = {tool.function.name for tool in self.tool_choice.allowed_tools.tools}
            return [tool for tool in tools if tool.name in allowed]
        return tools

    def to_tool_choice(self) -> pb.ToolChoice | None:
        choice = self.tool_choice
        if isinstance(choice, str):
            needed = self.tools or choice == "required"
            return pb.ToolChoice(mode=TOOL_MODES[choice]) if needed else None
        if choice.allowed_tools:
            return pb.ToolChoice(mode=TOOL_MODES[choice.allowed_tools.mode])
        if choice.function:
            return pb.ToolChoice(mode=pb.TOOL_MODE_REQUIRED, name=choice.function.name)
        raise BadRequest("tool_choice needs a function, or allowed_tools", "tool_choice")
