"""Opens the images of a request's messages, off the event loop."""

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
    """Adds the images of the `given` messages to those that were read from them."""
    completed = list(messages)
    for at, message in enumerate(given):
        if message.images:
            content, images = join_content(await _parts(f"messages[{at}]", message, sees))
            completed[at] = replace(messages[at], content=content, images=tuple(images))
    return tuple(completed)


async def _parts(field: str, message: pb.Message, sees: bool) -> list[str | ImageFile]:
    """One image at a time, so that a request that is cancelled stops costing."""
    opened = [
        await offload(partial(_open, f"{field}.images[{number}]", image))
        if sees
        else left_out_note("image", "this model reads only text")
        for number, image in enumerate(message.images)
    ]
    return [part if isinstance(part, str) else opened.pop(0) for part in split_content(message)]


def _open(field: str, image: pb.Image) -> str | ImageFile:
    try:
        return ImageFile.open(image.data, current_caller.get().tenant)
    except InvalidArgument as error:
        if image.skippable:
            return left_out_note("image", str(error))
        raise InvalidArgument(f"{field} can't be read: {error}") from None
