"""Encodes the images that running jobs have come to, a little in each step."""

from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from cachetools import LRUCache

from layaway.shared.cores import unbind_thread
from layaway.worker.backends.base import Rows
from layaway.worker.backends.vision import VisionContext
from layaway.worker.chat.images import PromptTile
from layaway.worker.engine.job import EngineJob
from layaway.worker.engine.step_sizes import STEP_SECONDS
from layaway.worker.kv_cache.conversation import CacheKey

_KEPT_BYTES = 128 << 20

_Encoding = Generator[bool | None, None, None]
"""Yields at each pause, and True while it waits for another thread to prepare the pixels."""


class _TileKey(NamedTuple):
    scope: bytes
    digest: bytes
    number: int


class _KeptTile(NamedTuple):
    owner: CacheKey
    rows: Rows


class ImageSteps:
    """Encodes one image at a time. Only the device's thread may call it.

    It keeps the latest tiles, because an image's KV is computed again whenever the text before it
    changes, as when a template drops earlier reasoning.
    """

    def __init__(
        self, context: VisionContext, clock: Callable[[], float], wake: Callable[[], None]
    ) -> None:
        self.encoder = context.images
        self.job: EngineJob | None = None
        """Whose image is being encoded."""
        self._context = context
        self._clock = clock
        self._wake = wake
        self._encoding: _Encoding | None = None
        self._kept = LRUCache[_TileKey, _KeptTile](_KEPT_BYTES, lambda kept: kept.rows.nbytes)
        self._pixels = ThreadPoolExecutor(1, "pixels", unbind_thread)
        self._pixels.submit(int)  # Started by the device's thread, it would share that one's core.

    def encode(self, running: Sequence[EngineJob]) -> bool:
        """False if there was nothing to do. A `LayawayError` concerns only `job`."""
        if self.job and self.job.ended:
            self._stop()
        for job in running:
            if (tile := job.tile) and job.awaits_tile:
                if kept := self._kept.get(_key(job, tile)):
                    job.tile_rows[tile.start] = kept.rows
                elif not self.job:
                    self.job, self._encoding = job, self._encode_image(job, tile)
        if not self._encoding:
            return False
        deadline = self._clock() + STEP_SECONDS
        for waiting in self._encoding:
            if waiting or self._clock() >= deadline:
                return not waiting
        self._stop()
        return True

    def decode(self, job: EngineJob, count: int) -> None:
        """Computes the KV of the job's next tokens, which are in an encoded tile."""
        tile = job.tile
        assert tile and job.sequence is not None
        done = job.computed - tile.start
        rows = job.tile_rows[tile.start][done : done + count]
        self._context.decode_tile(job.sequence, tile.start, tile.layout, rows, done)
        if job.computed + count == tile.end:
            del job.tile_rows[tile.start]

    def clear(self, covers: Callable[[CacheKey], bool]) -> None:
        for key in [key for key, kept in list(self._kept.items()) if covers(kept.owner)]:
            del self._kept[key]

    def close(self) -> None:
        self._stop()
        self._pixels.shutdown(wait=False, cancel_futures=True)

    def _stop(self) -> None:
        if self._encoding:
            self._encoding.close()
        self.job = self._encoding = None

    def _encode_image(self, job: EngineJob, first: PromptTile) -> _Encoding:
        """From the tile `first` on."""
        prepared = self._pixels.submit(lambda: self.encoder.prepare(first.image.pixels()))
        prepared.add_done_callback(lambda _: self._wake())
        while not prepared.done():
            yield True
        job.encoded_images += 1
        tiles = [tile for tile in job.tiles if tile.image_number == first.image_number]
        for tile in tiles[first.number :]:
            rows = yield from self.encoder.encode(prepared.result()[tile.number])
            job.tile_rows[tile.start] = rows
            if job.cache_key and not job.cleared and rows.nbytes <= _KEPT_BYTES:
                self._kept[_key(job, tile)] = _KeptTile(job.cache_key, rows)


def _key(job: EngineJob, tile: PromptTile) -> _TileKey:
    assert job.cache_key
    return _TileKey(job.cache_key.scope, tile.image.digest, tile.number)
