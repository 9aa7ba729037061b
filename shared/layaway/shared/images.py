"""Images in messages: where they stand in the text, and how callers write them down."""

import base64
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import TypeVar

from layaway.shared.text import join_parts
from layaway.v1 import generation_pb2 as pb

T = TypeVar("T")

IMAGE_TOKENS = 1024
"""A guess at an image's length, for where the model isn't at hand."""


def join_content(parts: Iterable[str | T]) -> tuple[str, list[tuple[int, T]]]:
    """A message's text, and each of its images with the number of characters before it."""
    texts: list[str] = []
    images: list[tuple[int, T]] = []
    length = 0
    for _, group in groupby(parts, lambda part: isinstance(part, str)):
        run = list(group)
        texts.append(join_parts(part for part in run if isinstance(part, str)))
        length += len(texts[-1])
        images += [(length, part) for part in run if not isinstance(part, str)]
    return "".join(texts), images


def with_content(message: pb.Message, parts: Iterable[str | pb.Image]) -> pb.Message:
    """Sets the message's text and images, and returns it."""
    message.content, images = join_content(parts)
    for offset, image in images:
        message.images.add(data=image.data, offset=offset, skippable=image.skippable)
    return message


def split_content(message: pb.Message) -> Iterator[str | pb.Image]:
    """The message's texts and images, in order."""
    content, start = message.content, 0
    for image in message.images:
        if text := content[start : image.offset]:
            yield text
        yield image
        start = image.offset
    if content[start:] or not message.images:
        yield content[start:]


def text_bytes(request: pb.GenerateRequest | pb.ApplyTemplateRequest) -> int:
    """The request's size without its images."""
    images = (image for message in request.messages for image in message.images)
    return request.ByteSize() - sum(image.ByteSize() for image in images)


def decode_image(text: str) -> bytes:
    """The file in a data URL, or in bare base64. Raises ValueError, with the cause."""
    if text[:5].lower() == "data:":
        kind, _, text = text.partition(",")
        if not kind.lower().endswith(";base64"):
            raise ValueError("an image's data URL must be in base64")
    elif ":" in text[:32]:
        raise ValueError("this server fetches no address; send the image itself, as a data URL")
    try:
        return base64.b64decode(text.replace("\r", "").replace("\n", ""), validate=True)
    except ValueError:
        raise ValueError("an image must be a data URL, or a file's bytes in base64") from None


def left_out_note(kind: str, why: str = "this model can't read it") -> str:
    """Stands for what a tool returned. It stays in the history, so a refusal ends the session."""
    return f"[The {kind} was left out: {why}.]"
