"""State on its way out, to a caller or to another worker, and the memory that it may hold."""

import asyncio
from collections import Counter, defaultdict, deque
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager

from layaway.shared.changes import Changes
from layaway.shared.errors import NotFound, Overloaded
from layaway.worker.kv_cache import serialization
from layaway.worker.kv_cache.conversation import CacheKey, Snapshot


class StateExport:
    """A saved state that is read once. Its memory is freed when it is closed."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.key: CacheKey = snapshot.conversation.key
        self._parts = deque(memoryview(part) for part in serialization.pack(snapshot) if len(part))
        self.size = sum(map(len, self._parts))
        self.closed = asyncio.Event()

    def chunks(self, most_bytes: int) -> Iterator[bytes]:
        """No part is referred to between chunks, so a reader that stalls can't outlast `close`."""
        unread = self.size
        while unread:
            if self.closed.is_set():
                raise NotFound("the state was withdrawn before it had been read")
            chunk = bytes(self._parts[0][:most_bytes])
            self._parts[0] = self._parts[0][most_bytes:]
            if not self._parts[0]:
                self._parts.popleft()
            unread -= len(chunk)
            yield chunk

    def close(self) -> None:
        self._parts.clear()
        self.closed.set()


class Transfers:
    """The exports to other workers. A cleared conversation must not live on in one."""

    def __init__(self) -> None:
        self._copying: dict[object, list[Callable[[CacheKey], bool]]] = {}
        """The clearings that have come during each copy, whose key isn't known until it ends."""
        self._open: set[StateExport] = set()

    @asynccontextmanager
    async def track(
        self, exporting: AbstractAsyncContextManager[StateExport]
    ) -> AsyncIterator[StateExport]:
        self._copying[exporting] = []
        try:
            async with exporting as export:
                if any(covers(export.key) for covers in self._copying.pop(exporting)):
                    raise NotFound("the state was cleared while it was being copied")
                self._open.add(export)
                try:
                    yield export
                finally:
                    self._open.remove(export)
        finally:
            self._copying.pop(exporting, None)

    def withdraw(self, covers: Callable[[CacheKey], bool]) -> None:
        for clearings in self._copying.values():
            clearings.append(covers)
        for export in self._open:
            if covers(export.key):
                export.close()


class ExportBudget:
    """A state is copied only while the budget has room, or its owner has no other copy.

    So exports hold at most the budget and one state for each owner, and no owner waits for another.
    """

    def __init__(self, size: int, wait_seconds: float) -> None:
        self._size = size
        self._wait_seconds = wait_seconds
        self._held: Counter[Hashable] = Counter()
        self._turns: defaultdict[Hashable, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._freed = Changes()

    @property
    def held_bytes(self) -> int:
        return self._held.total()

    @asynccontextmanager
    async def export(
        self, owner: Hashable, copy: Callable[[], Awaitable[Snapshot]]
    ) -> AsyncIterator[StateExport]:
        deadline = asyncio.get_running_loop().time() + self._wait_seconds
        # A state's size is known only once it is copied, so an owner's copies take turns.
        async with self._turns[owner]:
            await self._wait_for_room(owner, deadline)
            export = await asyncio.to_thread(StateExport, await copy())
            self._held[owner] += export.size
        try:
            yield export
        finally:
            export.close()
            self._held[owner] -= export.size
            self._freed.notify()

    async def _wait_for_room(self, owner: Hashable, deadline: float) -> None:
        try:
            async with asyncio.timeout_at(deadline):
                while self._held[owner] and self.held_bytes >= self._size:
                    await self._freed.next.wait()
        except TimeoutError:
            raise Overloaded(
                f"saved states that are still being read hold {self.held_bytes >> 20} MiB, the "
                "limit (state_memory); read or cancel this key's other SaveState calls"
            ) from None
