"""The context of a model that has a projector."""

import ctypes
import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from layaway.shared.settings.models import ModelSettings
from layaway.worker.backends.base import Buffer, Chunk, Rows
from layaway.worker.backends.llama.context import LlamaContext
from layaway.worker.backends.llama.positions import Positions
from layaway.worker.backends.llama.projector import MtmdTile, Projector, libmtmd
from layaway.worker.backends.vision import Tile
from layaway.worker.libllama import lib
from layaway.worker.models import ModelFile, fetch_projector

log = logging.getLogger(__name__)


def find_projector(settings: ModelSettings, model: ModelFile) -> ModelFile | None:
    projector = fetch_projector(settings.projector, model, settings.given_quant)
    if projector and not libmtmd():
        log.warning("%s will read only text: run `layaway build` to get libmtmd", model.path.name)
        return None
    return projector


def projector_bytes(projector: ModelFile | None) -> int:
    """Its weights, and half as much again as an allowance for its compute buffers."""
    return projector.size_bytes * 3 // 2 if projector else 0


class LlamaVisionContext(LlamaContext):
    """The engine counts tokens and llama.cpp counts positions, so this translates between them."""

    def __init__(self, projector: ModelFile, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        threads, batch = self._params.n_threads, self.geometry.batch
        self.images = Projector(projector, self._weights, self._device, threads, batch)
        self._positions: dict[int, Positions] = defaultdict(Positions)

    def decode_tile(self, sequence: int, start: int, tile: Tile, rows: Rows, done: int) -> None:
        assert isinstance(tile, MtmdTile)
        before, count = self._positions[sequence].up_to(start), len(rows)
        first = before.position_after(start)
        positions = np.ascontiguousarray(tile.positions(first)[:, done : done + count])
        batch = self._batch.fill([Chunk(sequence, 0, [0] * count, 0)], rows)
        batch.pos = positions.ctypes.data_as(ctypes.POINTER(ctypes.c_int32))
        lib.llama_set_causal_attn(self._handle, tile.causal)
        self._decode(batch, embedding=False)
        lib.llama_set_causal_attn(self._handle, True)
        lib.llama_synchronize(self._handle)
        if tile.span != tile.tokens:
            self._positions[sequence] = before.with_mark(start + done + count, first + tile.span)

    def save_into(self, sequence: int, buffer: Buffer) -> memoryview:
        """The positions follow llama.cpp's own state, so that of a text is unchanged."""
        state, positions = super().save_into(sequence, buffer), self._positions[sequence].pack()
        return np.concatenate([state, memoryview(positions)]).data if positions else state

    def restore(self, sequence: int, payload: bytes | memoryview, length: int) -> bool:
        if read := self._set_state(sequence, payload):
            self._positions[sequence] = Positions.unpack(payload[read:])
        return self._or_empty(sequence, read > 0 and self._length(sequence) == length)

    def shortest_prefix(self, sequence: int) -> int:
        shortest = super().shortest_prefix(sequence)
        return shortest if self._recurrent else self._positions[sequence].length_before(shortest)

    def close(self) -> None:
        self.images.close()
        super().close()

    def _length(self, sequence: int) -> int:
        positions = self._positions[sequence]
        return max(positions.length_before(super()._length(sequence)), positions.last_length)

    def _position(self, sequence: int, length: int) -> int:
        return self._positions[sequence].position_after(length)

    def _cut(self, sequence: int, length: int) -> bool:
        self._positions[sequence] = self._positions[sequence].up_to(length)
        return super()._cut(sequence, length)

    def _copy_whole(self, source: int, target: int) -> None:
        super()._copy_whole(source, target)
        self._positions[target] = self._positions[source]

    def _run(self, chunks: Sequence[Chunk], embedding: bool) -> None:
        placed = [replace(each, start=self._position(each.sequence, each.start)) for each in chunks]
        super()._run(placed, embedding)
