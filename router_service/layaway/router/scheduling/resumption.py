"""How a reply that one replica began can go on at another."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from layaway.router.scheduling.view import Replica


class Way(Enum):
    REPLAY = auto()
    """Between our own workers: the ids restore the parser, the grammar and the sampler."""
    IDS = auto()
    """The same tokens go on as plain text."""
    TEXT = auto()
    """The text is continued, as the end of the prompt."""


@dataclass(slots=True)
class Resumability:
    """What the part of a reply that has been relayed allows."""

    writer: "Replica | None" = None
    """Where its last token was written."""
    has_ids: bool = True
    """No id of it is missing."""
    only_text: bool = True
    """It has no reasoning, and no grammar holds what follows."""
    not_continuable: str = ""
    """Why its text can't be continued."""
    is_chat: bool = True
    continued: bool = False
    """Its request has been rewritten to continue a message."""

    def way_on(self, replica: "Replica") -> Way | None:
        writer = self.writer
        continues = replica.continues_text or not self.is_chat
        if self.continued and not continues:
            return None
        if writer is None or not (writer.upstream or replica.upstream):
            return Way.REPLAY
        same_format = writer.prompt_format and writer.prompt_format == replica.prompt_format
        if same_format and self.has_ids and self.only_text and not self.not_continuable:
            return Way.IDS
        return Way.TEXT if continues and not self.not_continuable else None

    def obstacle(self, replica: "Replica") -> str:
        if self.way_on(replica):
            return ""
        return self.not_continuable or "that server can't continue a message"
