"""A conversation's content blocks, and their translation to gRPC's messages."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AliasChoices,
    BeforeValidator,
    Discriminator,
    Field,
    Tag,
    field_validator,
    model_validator,
)

from layaway.router.api.http.bodies import Body, json_text
from layaway.router.api.shapes.messages import MAX_PARTS, ImageData
from layaway.shared.images import left_out_note, with_content
from layaway.shared.text import join_parts
from layaway.v1 import generation_pb2 as pb

_STAMP = re.compile(r"\Ax-anthropic-billing-header:(?: *[\w-]+=[^;\s]*;?)*\s*")
"""Claude Code opens its system text with this. It changes with each request, which would make
every prompt new from its first line."""


def _as_blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


_BLOCKS = Field(max_length=MAX_PARTS, fail_fast=True)


class TextBlock(Body):
    type: Literal["text"]
    text: str


TextBlocks = Annotated[list[TextBlock], _BLOCKS, BeforeValidator(_as_blocks)]


class DocumentSource(Body):
    type: Literal["text", "content"]
    data: str = ""
    content: TextBlocks = []


class DocumentBlock(Body):
    title: str = ""
    context: str = ""
    source: DocumentSource

    @property
    def text(self) -> str:
        parts = (block.text for block in self.source.content)
        return join_parts([self.title, self.context, self.source.data, *parts])


class SearchResultBlock(Body):
    title: str
    source: str
    content: TextBlocks

    @property
    def text(self) -> str:
        return join_parts([self.title, self.source, *(block.text for block in self.content)])


class ImageSource(Body):
    data: ImageData = Field(validation_alias=AliasChoices("data", "url"))


class ImageBlock(Body):
    source: ImageSource


class UnreadableResult(Body):
    type: str
    tool_name: str = ""

    @property
    def text(self) -> str:
        return self.tool_name or left_out_note(self.type)


class ForeignBlock(Body):
    """Only Anthropic's servers can read these, so they are left out of the prompt."""

    type: str

    @model_validator(mode="after")
    def _check_type(self) -> Self:
        if not self.type.endswith(("redacted_thinking", "_tool_use", "_tool_result")):
            raise ValueError(f"the models here read text and images, not {self.type[:40]!r} blocks")
        return self


def _is_attachment(block: dict[str, Any]) -> bool:
    """A PDF, or a file that is kept elsewhere."""
    source = block.get("source")
    readable = ("base64",) if block.get("type") == "image" else ("text", "content")
    return isinstance(source, dict) and source.get("type") not in readable


def _by_type(*known: str, any_image: bool = False) -> Discriminator:
    def tag(block: Any) -> str:
        if any_image and isinstance(block, dict) and block.get("type") == "image":
            return "Image"  # Its own validation says what is wrong with an address.
        if not isinstance(block, dict) or block.get("type") not in known or _is_attachment(block):
            return "Other"
        return str(block["type"]).title()

    return Discriminator(tag)


_READABLE = ("text", "document", "search_result")
Readable = TextBlock | DocumentBlock | SearchResultBlock

ResultBlock = Annotated[
    Annotated[TextBlock, Tag("Text")]
    | Annotated[DocumentBlock, Tag("Document")]
    | Annotated[SearchResultBlock, Tag("Search_Result")]
    | Annotated[ImageBlock, Tag("Image")]
    | Annotated[UnreadableResult, Tag("Other")],
    _by_type(*_READABLE, "image"),
]


class ThinkingBlock(Body):
    thinking: str


class ToolUseBlock(Body):
    id: str
    name: str
    input: dict[str, Any] = {}


class ToolResultBlock(Body):
    tool_use_id: str
    content: Annotated[list[ResultBlock], _BLOCKS, BeforeValidator(_as_blocks)] = []
    is_error: bool = False
    status: str = ""

    def to_message(self) -> pb.Message:
        parts = [_part(block, skippable=True) for block in self.content]
        if self.is_error or self.status == "failed":
            first = parts.pop(0) if parts and isinstance(parts[0], str) else ""
            parts.insert(0, f"Error: {first}")
        return with_content(pb.Message(role="tool", tool_call_id=self.tool_use_id), parts)


Block = Annotated[
    Annotated[TextBlock, Tag("Text")]
    | Annotated[DocumentBlock, Tag("Document")]
    | Annotated[SearchResultBlock, Tag("Search_Result")]
    | Annotated[ImageBlock, Tag("Image")]
    | Annotated[ThinkingBlock, Tag("Thinking")]
    | Annotated[ToolUseBlock, Tag("Tool_Use")]
    | Annotated[ToolResultBlock, Tag("Tool_Result")]
    | Annotated[ForeignBlock, Tag("Other")],
    _by_type(*_READABLE, "thinking", "tool_use", "tool_result", any_image=True),
]


class AnthropicMessage(Body):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[Block], _BLOCKS, BeforeValidator(_as_blocks)]

    @field_validator("content", mode="before")
    @classmethod
    def _note_attachments_of_results(cls, content: Any) -> Any:
        """Claude Code puts a PDF that a tool has read beside the tool's result, not inside it."""
        if not isinstance(content, list) or not all(isinstance(each, dict) for each in content):
            return content
        if all(block.get("type") != "tool_result" for block in content):
            return content
        return [
            {"type": "text", "text": left_out_note(block["type"])}
            if block.get("type") in ("image", "document") and _is_attachment(block)
            else block
            for block in content
        ]

    @model_validator(mode="after")
    def _check_speaker(self) -> Self:
        for block in self.content:
            if isinstance(block, ToolUseBlock) and self.role != "assistant":
                raise ValueError("only an assistant's message can have a tool_use block")
            if isinstance(block, ToolResultBlock) and self.role != "user":
                raise ValueError("only a user's message can have a tool_result block")
            if isinstance(block, ImageBlock) and self.role != "user":
                raise ValueError("only a user's message can have an image block")
        return self

    def to_messages(self) -> Iterator[pb.Message]:
        if self.role == "system":
            yield from system_messages(self.content)
        elif self.role == "assistant":
            yield _assistant_message(self.content)
        else:
            yield from _user_messages(self.content)


def system_messages(blocks: Sequence[Block]) -> list[pb.Message]:
    """One message, or none if the blocks have no text."""
    text = join_parts(_STAMP.sub("", block.text) for block in blocks if isinstance(block, Readable))
    return [pb.Message(role="system", content=text)] if text else []


def _assistant_message(blocks: Sequence[Block]) -> pb.Message:
    uses = (block for block in blocks if isinstance(block, ToolUseBlock))
    return pb.Message(
        role="assistant",
        content=_text(blocks),
        reasoning=join_parts(each.thinking for each in blocks if isinstance(each, ThinkingBlock)),
        tool_calls=[
            pb.ToolCall(id=use.id, name=use.name, arguments=json_text(use.input), index=index)
            for index, use in enumerate(uses)
        ],
    )


def _user_messages(blocks: Sequence[Block]) -> Iterator[pb.Message]:
    """Each tool result is a turn of its own. The text around them keeps its place."""
    if not blocks:  # With no turn here, the answer before it would be taken for a prefill.
        yield pb.Message(role="user")
    beside_result = any(isinstance(block, ToolResultBlock) for block in blocks)
    for is_result, run in groupby(blocks, lambda block: isinstance(block, ToolResultBlock)):
        if is_result:
            yield from (each.to_message() for each in run if isinstance(each, ToolResultBlock))
        else:
            shown = (each for each in run if isinstance(each, Readable | ImageBlock))
            parts = (_part(block, skippable=beside_result) for block in shown)
            yield with_content(pb.Message(role="user"), parts)


def _part(block: Readable | ImageBlock | UnreadableResult, skippable: bool) -> str | pb.Image:
    if isinstance(block, ImageBlock):
        return pb.Image(data=block.source.data, skippable=skippable)
    return block.text


def _text(blocks: Sequence[Block]) -> str:
    return join_parts(block.text for block in blocks if isinstance(block, Readable))
