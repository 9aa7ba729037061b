"""The parts of a conversation. The fields are those of their namesakes in `layaway.v1`."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray


class Role(StrEnum):
    SYSTEM = "system"
    USER = "user"
    ASSISTANT = "assistant"
    TOOL = "tool"


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A call or, in a stream, a part of one."""

    id: str = ""
    name: str = ""
    arguments: str = ""
    index: int = 0


class MessageImage(Protocol):
    @property
    def digest(self) -> bytes: ...

    @property
    def width(self) -> int: ...

    @property
    def height(self) -> int: ...

    def pixels(self) -> NDArray[np.uint8]:
        """Decodes it, which is needed only if no cache has it."""


@dataclass(frozen=True)
class Message:
    role: Role
    content: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""
    name: str = ""
    reasoning: str = ""
    images: tuple[tuple[int, MessageImage], ...] = ()
    """Each with the number of characters of `content` that come before it."""


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: dict[str, Any]
    strict: bool = False
    text_grammar: str = ""
    """For a tool that takes one text: the Lark grammar of its only argument."""


def can_continue(messages: Sequence[Message]) -> bool:
    """Whether the conversation ends with the assistant's text."""
    return bool(messages) and messages[-1].role is Role.ASSISTANT and not messages[-1].tool_calls
