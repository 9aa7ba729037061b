"""Turns a caller's image file into pixels. Only pixels ever reach a backend."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from hashlib import sha256
from threading import Lock
from typing import TYPE_CHECKING, Self

import numpy as np
from cachetools import LRUCache, cached
from numpy.typing import NDArray

from layaway.shared import limits
from layaway.shared.errors import InvalidArgument

if TYPE_CHECKING:
    from PIL.Image import Image

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_CHECKED_IMAGES = 4096


@dataclass(frozen=True)
class ImageFile:
    """A file that is known to decode. Its size is that of the upright image."""

    data: bytes = field(repr=False)
    digest: bytes
    width: int
    height: int

    @classmethod
    def open(cls, data: bytes, tenant: str) -> Self:
        """Raises InvalidArgument, with a message that begins with "it"."""
        limits.check_size("it", len(data), limits.MAX_IMAGE_BYTES, "bytes")
        digest = sha256(data).digest()
        return cls(data, digest, *_checked_size(data, (tenant, digest)))

    def pixels(self) -> NDArray[np.uint8]:
        """Rows of RGB values, on white where the image is transparent."""
        return np.asarray(_decode(self.data))


# Every turn of a conversation brings all of its images again.
@cached(LRUCache(_CHECKED_IMAGES), key=lambda data, key: key, lock=Lock())
def _checked_size(data: bytes, key: object) -> tuple[int, int]:
    return _decode(data).size


def _decode(data: bytes) -> "Image":
    """The first frame in RGB, turned as its EXIF tag says."""
    from PIL import Image, ImageOps  # A worker that is sent no image never loads the library.

    with _explained():
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
        _check_size(*image.size)
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        return _to_rgb(image)  # Only converting shows that a palette or transparency is damaged.


def _to_rgb(image: "Image") -> "Image":
    from PIL import Image

    if image.mode == "I;16":  # Converting would clip its values, and not scale them.
        image = image.point(lambda value: value / 257)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _check_size(width: int, height: int) -> None:
    limits.check_size("it", width * height, limits.MAX_IMAGE_PIXELS, "pixels")
    if max(width, height) > limits.MAX_IMAGE_ASPECT * min(width, height):
        raise InvalidArgument(
            f"it is {width} by {height} pixels; one side may be at most "
            f"{limits.MAX_IMAGE_ASPECT} times the other"
        )


@contextmanager
def _explained() -> Iterator[None]:
    from PIL import Image, UnidentifiedImageError

    try:
        yield
    except InvalidArgument:
        raise
    except UnidentifiedImageError:
        raise InvalidArgument("it isn't a PNG, JPEG, WebP or GIF file") from None
    except Image.DecompressionBombError:
        raise InvalidArgument(
            f"it has too many pixels; the limit is {limits.MAX_IMAGE_PIXELS}"
        ) from None
    except Exception as error:  # Each of Pillow's decoders has errors of its own.
        raise InvalidArgument(f"it is truncated or damaged: {error}".rstrip(": ")) from None
