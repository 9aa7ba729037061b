"""Sequences of token ids.

An image stands in a sequence as negative ids, one for each cell of the KV cache that it takes.
They are drawn from its hash, so code that compares, stores or moves tokens needn't know of images.
"""

from array import array
from collections.abc import Collection, Sequence
from hashlib import shake_256
from typing import TypeAlias

import numpy as np

from layaway.shared.errors import InvalidArgument

Tokens: TypeAlias = "array[int]"
"""32-bit ids. An array grows like a list, and numpy reads it without a copy."""

_SIGN = np.int32(-(1 << 31))


def check_token(token: int, size: int) -> None:
    if not 0 <= token < size:
        raise InvalidArgument(f"token id {token} is outside the vocabulary of {size}")


def check_tokens(field: str, tokens: Collection[int], size: int) -> None:
    if tokens and (min(tokens) < 0 or max(tokens) >= size):
        wrong = next(token for token in tokens if not 0 <= token < size)
        raise InvalidArgument(f"{field} has the token {wrong}; the vocabulary ends at {size - 1}")


def common_prefix(first: Tokens, second: Tokens, limit: int) -> int:
    """It never ends inside an image, so the whole of an image's hash is always compared."""
    length = min(len(first), len(second), limit)
    if length == 0:
        return 0
    differs = np.frombuffer(first, np.int32, length) != np.frombuffer(second, np.int32, length)
    at = int(differs.argmax())
    length = at if differs[at] else length
    return min(outside_images(first, length), outside_images(second, length))


def outside_images(tokens: Sequence[int], length: int) -> int:
    """`length`, or the start of the image that it would cut."""
    if length < len(tokens) and tokens[length] < 0:
        while length and tokens[length - 1] < 0:
            length -= 1
    return length


def image_tokens(identity: bytes, count: int) -> list[int]:
    ids: list[int] = (np.frombuffer(shake_256(identity).digest(4 * count), "<i4") | _SIGN).tolist()
    return ids


def first_image(tokens: Tokens, start: int = 0) -> int | None:
    """Where the first image token from `start` on is."""
    found = np.flatnonzero(np.frombuffer(tokens, np.int32)[start:] < 0)
    return start + int(found[0]) if len(found) else None


def without_images(tokens: Tokens) -> Tokens:
    ids = np.frombuffer(tokens, np.int32)
    return array("i", ids[ids >= 0].tobytes())
