"""Copies files chunk by chunk from whoever has them, and serves them on to other machines."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

from cachetools import TTLCache

from layaway.router.fleet.link import Link
from layaway.router.joining import manifests
from layaway.router.joining.machine.sources import ChunkSource, FleetSource
from layaway.router.joining.machine.store import FileCopy, WeightStore
from layaway.router.joining.ports import expecting, identity_of
from layaway.shared.changes import Changes
from layaway.shared.errors import LayawayError, NotFound, PermissionDenied, Unavailable
from layaway.shared.settings.server import ServerSettings
from layaway.v1 import fleet_pb2 as pb

log = logging.getLogger(__name__)

_CHUNKS_IN_FLIGHT = 3
_SKIP_SECONDS = 10
_WAIT_SECONDS = 5
_NEWS_SECONDS = 2
"""A peer may hear from the router this much sooner than this machine does."""


class Copier:
    """It is also the servicer of WeightsService."""

    def __init__(self, store: WeightStore, tls: ServerSettings) -> None:
        self.router: FleetSource | None = None
        self._store = store
        self._tls = tls
        self._peers: dict[str, FleetSource] = {}
        self._changes = Changes()
        self._copied_bytes = 0

    async def set_peers(self, peers: Sequence[pb.Peer]) -> None:
        """Only these are asked, and only these are served."""
        before, self._peers = self._peers, {}
        for peer in peers:
            known = before.get(peer.identity)
            if known and known.link.address == peer.address:
                source = before.pop(peer.identity)
            else:
                source = FleetSource(Link(peer.address, None, expecting(self._tls, peer.identity)))
            source.wait, self._peers[peer.identity] = peer.earlier, source
        self._changes.notify()
        for gone in before.values():
            await gone.link.close()

    def expect(self, copies: Iterable[FileCopy], growing: bool) -> None:
        """Says whether peers should wait for these."""
        for copy in copies:
            copy.growing = growing
        self._changes.notify()

    async def copy(self, copy: FileCopy, last_resorts: Sequence[ChunkSource] = ()) -> None:
        """Goes on from what it has. Raises Unavailable if nobody has some chunk."""
        skipped: TTLCache[ChunkSource, str] = TTLCache(1024, _SKIP_SECONDS)
        ahead: deque[tuple[int, asyncio.Task[bytes]]] = deque()
        await asyncio.to_thread(copy.resume)
        self._changes.notify()
        missing = iter(range(copy.chunks, len(copy.file.chunks)))
        try:
            while True:
                for index in islice(missing, _CHUNKS_IN_FLIGHT - len(ahead)):
                    fetching = self._fetch(copy.file, index, last_resorts, skipped)
                    ahead.append((index, asyncio.create_task(fetching)))
                if not ahead:
                    break
                index, task = ahead.popleft()
                await asyncio.to_thread(copy.write, index, data := await task)
                self._copied_bytes += len(data)
                self._changes.notify()
        finally:
            for _, task in ahead:
                task.cancel()
            await asyncio.gather(*(task for _, task in ahead), return_exceptions=True)
        await asyncio.to_thread(copy.finish)

    async def ReadChunk(self, request: pb.ReadChunkRequest, call: Any) -> pb.ReadChunkResponse:
        identity = identity_of(call)
        await self._within(_NEWS_SECONDS, lambda: identity in self._peers)
        if request.wait and identity in self._peers:
            await self._within(_NEWS_SECONDS, lambda: self._store.find(request.sha256))
            if coming := self._store.find(request.sha256):
                await self._within(_WAIT_SECONDS, partial(_is_settled, coming, request.index))
        if identity not in self._peers:
            raise PermissionDenied("the router doesn't list this machine")
        copy = self._store.find(request.sha256)
        if copy and request.wait and not _is_settled(copy, request.index):
            return pb.ReadChunkResponse(copied_bytes=self._copied_bytes)
        if copy and request.index < copy.chunks:
            with suppress(OSError):
                if data := await asyncio.to_thread(copy.read, request.index):
                    return pb.ReadChunkResponse(data=data)
        raise NotFound("this machine has no such chunk")

    async def _fetch(
        self,
        file: pb.FleetFile,
        index: int,
        last_resorts: Sequence[ChunkSource],
        skipped: TTLCache[ChunkSource, str],
    ) -> bytes:
        """A source that fails is skipped for a while. One with a damaged chunk gets the next."""
        failures: dict[ChunkSource, str] = {}
        while True:
            # The peers may change while one of them is being asked.
            sources = [*self._peers.values(), *filter(None, [self.router]), *last_resorts]
            failures |= {it: reason for it in sources if (reason := skipped.get(it))}
            if (source := next((it for it in sources if it not in failures), None)) is None:
                reasons = "; ".join(f"{it.name}: {reason}" for it, reason in failures.items())
                raise Unavailable(f"nobody has chunk {index} ({reasons or 'nobody is connected'})")
            try:
                data = await source.read(file, index)
            except (LayawayError, OSError) as error:
                failures[source] = skipped[source] = str(error)
                continue
            if await asyncio.to_thread(manifests.is_chunk, file, index, data):
                return data
            log.warning("chunk %d from %s is damaged", index, source.name)
            failures[source] = "its chunk is damaged"

    async def _within(self, seconds: float, condition: Callable[[], object]) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._changes.until(condition), seconds)


def _is_settled(copy: FileCopy, index: int) -> bool:
    """The chunk is here, or isn't coming."""
    return index < copy.chunks or not copy.growing
