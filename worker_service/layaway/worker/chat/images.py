"""Carries a conversation's images through its chat template, which takes only text."""

import re
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from layaway.shared.errors import InvalidArgument
from layaway.worker.backends.vision import ImageEncoder, Tile
from layaway.worker.chat.messages import Message, MessageImage
from layaway.worker.chat.special_tokens import random_marker
from layaway.worker.tokens import first_image, image_tokens

_PLACEHOLDER = "<__media__>"
"""What the text of a prompt shows for an image, as in llama.cpp."""


@dataclass(frozen=True)
class PromptTile:
    layout: Tile
    image: MessageImage
    image_number: int
    """Counts the images of the prompt."""
    number: int
    """Counts the tiles of its image."""
    start: int = 0

    @property
    def end(self) -> int:
        return self.start + self.layout.tokens


class ImageMarkers:
    """Serves one prompt. Each image becomes a random marker in the text, and then its tokens.

    Without an encoder, an image has no tokens.
    """

    def __init__(self, encoder: ImageEncoder | None = None) -> None:
        self._encoder = encoder
        self._images: dict[str, MessageImage] = {}
        self._tiles: list[PromptTile] = []

    def insert(self, messages: Sequence[Message]) -> list[Message]:
        return [self._marked(message) if message.images else message for message in messages]

    def tokenize(self, text: str, tokenize: Callable[[str], list[int]]) -> list[int]:
        tokens: list[int] = []
        for at, part in enumerate(self._split(text)):
            tokens += self._image_tokens(self._images[part], at // 2) if at % 2 else tokenize(part)
        return tokens

    def remove(self, text: str) -> str:
        return _PLACEHOLDER.join(self._split(text)[::2])

    def tiles_in(self, tokens: list[int]) -> tuple[PromptTile, ...]:
        """Where the tiles are in the finished prompt."""
        if not self._tiles:
            return ()
        if tokens[-1] < 0:
            raise InvalidArgument("the chat template ends the prompt with an image")
        placed: list[PromptTile] = []
        ids = array("i", tokens)
        for tile in self._tiles:
            start = first_image(ids, placed[-1].end if placed else 0)
            assert start is not None
            placed.append(replace(tile, start=start))
        return tuple(placed)

    def _marked(self, message: Message) -> Message:
        content = message.content
        for offset, image in reversed(message.images):
            marker = random_marker()
            self._images[marker] = image
            content = content[:offset] + marker + content[offset:]
        return replace(message, content=content, images=())

    def _split(self, text: str) -> list[str]:
        """Texts and markers by turns."""
        return re.split(f"({'|'.join(self._images)})", text) if self._images else [text]

    def _image_tokens(self, image: MessageImage, image_number: int) -> Iterator[int]:
        if self._encoder is None:
            return
        number = 0
        for part in self._encoder.lay_out(image.width, image.height):
            if isinstance(part, int):
                yield part
                continue
            identity = f"{self._encoder.fingerprint} {number} {part.tokens} ".encode()
            yield from image_tokens(identity + image.digest, part.tokens)
            self._tiles.append(PromptTile(part, image, image_number, number))
            number += 1
