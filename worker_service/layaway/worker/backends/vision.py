"""The optional part of the backend interface with which a model reads images."""

from collections.abc import Generator, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from layaway.worker.backends.base import Context, Rows


class Tile(Protocol):
    """A part of an image that is encoded at once. Many models make one tile of an image."""

    @property
    def tokens(self) -> int:
        """The cells that it takes in the KV cache."""

    @property
    def causal(self) -> bool:
        """False if its tokens attend to each other, so that they must all be in one step."""


class ImageEncoder(Protocol):
    """Any thread may call all but `encode`. Its `LayawayError` fails only the one request."""

    @property
    def fingerprint(self) -> str:
        """Of its weights."""

    def lay_out(self, width: int, height: int) -> Sequence[int | Tile]:
        """What stands for an image of this size in a prompt: tiles, and tokens around them."""

    def prepare(self, pixels: NDArray[np.uint8]) -> Sequence[object]:
        """Scales and cuts rows of RGB values. Returns the input to `encode` for each tile."""

    def encode(self, prepared: object) -> Generator[None, None, Rows]:
        """Computes a tile's rows on the device's thread, and yields wherever it can pause.

        Other steps may run during a pause, but no other `encode` does.
        """


class VisionContext(Context, Protocol):
    """Its lengths count a tile's tokens like any others, whatever positions the model gives them.

    The engine never trims or copies a sequence to a length that is inside a tile.
    """

    @property
    def images(self) -> ImageEncoder: ...

    def decode_tile(self, sequence: int, start: int, tile: Tile, rows: Rows, done: int) -> None:
        """Appends the rows that follow the first `done` of a tile, which begins at `start`."""
