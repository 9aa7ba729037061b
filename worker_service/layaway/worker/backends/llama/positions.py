"""Converts between a sequence's lengths and its positions, where images make them differ."""

from bisect import bisect_right
from dataclasses import dataclass
from typing import Self

import numpy as np


@dataclass(frozen=True)
class Positions:
    """With M-RoPE, as in Qwen's models, an image of 32 by 32 tokens takes only 32 positions."""

    marks: tuple[tuple[int, int], ...] = ()
    """For each such tile, the sequence's length at its end, and the position that comes next."""

    @classmethod
    def unpack(cls, data: bytes | memoryview) -> Self:
        pairs = np.frombuffer(data, "<i4", len(data) // 8 * 2).reshape(-1, 2)
        return cls(tuple((length, position) for length, position in pairs.tolist()))

    def pack(self) -> bytes:
        return np.array(self.marks, "<i4").tobytes()

    @property
    def last_length(self) -> int:
        return self.marks[-1][0] if self.marks else 0

    def position_after(self, length: int) -> int:
        marked, position = ((0, 0), *self.up_to(length).marks)[-1]
        return position + length - marked

    def length_before(self, position: int) -> int:
        count = bisect_right(self.marks, position, key=lambda mark: mark[1])
        length, marked = ((0, 0), *self.marks)[count]
        return length + position - marked

    def up_to(self, length: int) -> "Positions":
        return Positions(self.marks[: bisect_right(self.marks, length, key=lambda mark: mark[0])])

    def with_mark(self, length: int, position: int) -> "Positions":
        return Positions((*self.marks, (length, position)))
