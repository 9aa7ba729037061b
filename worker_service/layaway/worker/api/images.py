"""Adds a request's images to the messages that were read from it, which have only their text."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from layaway.shared.errors import InvalidArgument
from layaway.shared.images import join_content, left_out_note, split_content
from layaway.shared.runtime.auth import current_caller
from layaway.shared.runtime.offload import offload
from layaway.v1 import generation_pb2 as pb
from layaway.worker.chat.messages import Message
from layaway.worker.images import ImageFile


async def with_images(
    messages: Sequence[Message], given: Sequence[pb.Message], sees: bool
) -> tuple[Message, ...]:
    """Opens one image at a time, off the event loop, so that a cancelled request stops costing."""
    if not sees:
        return with_notes(messages, given)
    completed = []
    for at, (message, source) in enumerate(zip(messages, given, strict=True)):
        opened = [
            await offload(partial(_open, f"messages[{at}].images[{number}]", image))
            for number, image in enumerate(source.images)
        ]
        completed.append(_complete(message, source, opened))
    return tuple(completed)


def with_notes(messages: Sequence[Message], given: Sequence[pb.Message]) -> tuple[Message, ...]:
    """For a model that can't see, and so is sent only images that are skippable."""
    note = left_out_note("image", "this model reads only text")
    pairs = zip(messages, given, strict=True)
    return tuple(_complete(each, source, [note] * len(source.images)) for each, source in pairs)


def _complete(message: Message, source: pb.Message, opened: Sequence[str | ImageFile]) -> Message:
    if not opened:
        return message
    rest = iter(opened)
    parts = (part if isinstance(part, str) else next(rest) for part in split_content(source))
    content, images = join_content(parts)
    return replace(message, content=content, images=tuple(images))


def _open(field: str, image: pb.Image) -> str | ImageFile:
    try:
        return ImageFile.open(image.data, current_caller.get().tenant)
    except InvalidArgument as error:
        if image.skippable:
            return left_out_note("image", str(error))
        raise InvalidArgument(f"{field} can't be read: {error}") from None
