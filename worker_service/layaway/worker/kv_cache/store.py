"""State that has left the device: host memory, then disk, each evicting the least recently used."""

import logging
import threading
import uuid
from collections.abc import Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import xxhash
from sortedcontainers import SortedKeyList

from layaway.shared.cores import unbind_thread
from layaway.worker.backends.base import Facts
from layaway.worker.kv_cache import disk, serialization
from layaway.worker.kv_cache.checkpoints import SPACING
from layaway.worker.kv_cache.conversation import KvConversation, KvFormat, Selector, Snapshot
from layaway.worker.tokens import Tokens

log = logging.getLogger(__name__)

_MIN_BACKLOG_BYTES = 256 << 20
_BYTES_WORTH_A_TOKEN = 1 << 20
"""Reading this much takes about a millisecond, as does computing a token of a prompt."""


@dataclass(eq=False)
class StoredState:
    kv_format: KvFormat
    conversation: KvConversation
    checkpoint_lengths: tuple[int, ...]
    size: int
    snapshot: Snapshot | None = None
    """Set in host memory, and until its file is complete."""
    path: Path | None = None

    def is_worth_restoring(self, gain: int) -> bool:
        """Restoring a token costs far less than a sixteenth of computing it, whatever the model."""
        cheap = gain >= SPACING and self.size <= gain * _BYTES_WORTH_A_TOKEN
        return cheap or gain >= max(4, len(self.conversation.tokens) // 16)

    def sort_key(self) -> bytes:
        return _sort_key(self.kv_format, self.conversation.key.scope, self.conversation.tokens)


class _Tier:
    """Entries with their sizes, least recently used first."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.sizes: dict[StoredState, int] = {}
        self.bytes = 0

    def add(self, entry: StoredState, size: int) -> None:
        self.sizes[entry] = size
        self.bytes += size

    def discard(self, entry: StoredState) -> None:
        self.bytes -= self.sizes.pop(entry, 0)

    def touch(self, entry: StoredState) -> None:
        if entry in self.sizes:
            self.sizes[entry] = self.sizes.pop(entry)

    def excess(self, incoming: int = 0) -> Iterator[StoredState]:
        """Yields the oldest entry while over budget. The caller must remove each one."""
        while self.sizes and self.bytes + incoming > self.budget:
            yield next(iter(self.sizes))


class StateStore:
    """Shared by a worker's models. It is thread-safe, and no call blocks on the disk.

    An entry is in exactly one of host memory, the backlog of writes, and the disk.
    """

    def __init__(
        self, folder: Path, host_bytes: int, disk_bytes: int, io: Executor | None = None
    ) -> None:
        self._folder = folder
        self._io = io or ThreadPoolExecutor(1, "state-io", unbind_thread)
        self._lock = threading.RLock()
        self.host = _Tier(host_bytes)
        self.disk = _Tier(disk_bytes)
        self._reserved: dict[object, int] = {}
        """The host memory of each device cache's checkpoints. It counts in `host.bytes`."""
        self._backlog = _Tier(max(host_bytes, _MIN_BACKLOG_BYTES))
        self._entries: dict[StoredState, None] = {}
        self._sessions: dict[tuple[str, int | None], StoredState] = {}
        self._index = SortedKeyList(key=StoredState.sort_key)
        """In sorted order, the entry that shares the longest prefix with a key is next to it."""
        self._leftovers: dict[Path, StoredState] = {}
        """Files that belong to no entry, yet a later run would find. Only `_io` touches this."""

    @property
    def enabled(self) -> bool:
        return bool(self.host.budget or self.disk.budget)

    def open(self) -> Future[None]:
        """Indexes the files that earlier runs left."""
        return self._io.submit(self._scan)

    def put(self, snapshot: Snapshot) -> None:
        with self._lock:
            host_room = self.host.budget - sum(self._reserved.values())
            disk_room = self.disk.budget - serialization.most_overhead(snapshot.conversation)
            snapshot = snapshot.thinned_to(max(host_room, disk_room))
            lengths, size = tuple(each.length for each in snapshot.checkpoints), snapshot.size
            entry = StoredState(snapshot.kv_format, snapshot.conversation, lengths, size, snapshot)
            self._add(entry)
            if size > host_room:
                self._spill(entry, size)
                return
            for oldest in self.host.excess(size):
                self._spill(oldest, self.host.sizes[oldest])
            self.host.add(entry, size)

    def reserve(self, owner: object, size: int) -> None:
        """Counts a device cache's checkpoints in host memory. Entries make way for them."""
        with self._lock:
            self.host.bytes += size - self._reserved.get(owner, 0)
            self._reserved[owner] = size
            for oldest in self.host.excess():
                self._spill(oldest, self.host.sizes[oldest])

    def reserved(self, owner: object) -> int:
        return self._reserved.get(owner, 0)

    def release(self, owner: object) -> None:
        with self._lock:
            self.host.bytes -= self._reserved.pop(owner, 0)

    def checkpoint_room(self, owner: object, pinned: bool) -> int:
        """Owners get equal shares. Unpinned checkpoints push entries out of half a share only."""
        with self._lock:
            share = self.host.budget // max(len(self._reserved), 1)
            free = self.host.budget - self.host.bytes + self._reserved.get(owner, 0)
            return share if pinned else min(share, max(free, share // 2))

    def supersede(self, kv_format: KvFormat, conversation: KvConversation) -> None:
        """Drops the entries that this conversation replaces."""
        with self._lock:
            key = conversation.key
            if older := self._sessions.get((kv_format.source_fingerprint, key.session)):
                self._remove(older)
            for entry in self.nearest(kv_format, key.scope, conversation.tokens):
                if conversation.supersedes(entry.conversation):
                    self._remove(entry)

    def nearest(self, kv_format: KvFormat, scope: bytes, tokens: Tokens) -> list[StoredState]:
        """At most two readable entries. No other shares a longer prefix with `tokens`."""
        with self._lock:
            at = self._index.bisect_key_right(_sort_key(kv_format, scope, tokens))
            return [
                entry
                for entry in self._index[max(at - 1, 0) : at + 1]
                if kv_format.can_read(entry.kv_format) and entry.conversation.key.scope == scope
            ]

    def select(
        self, facts: Facts | None, wanted: Selector = lambda _: True, limit: int | None = None
    ) -> list[StoredState]:
        """This model's entries, or every model's, latest first."""
        with self._lock:
            entries = (each for each in reversed(self._entries) if wanted(each.conversation))
            ours = (each for each in entries if not facts or each.kv_format.matches_model(facts))
            return list(islice(ours, limit))

    def fetch(self, entry: StoredState) -> Future[Snapshot | None]:
        """Reads an entry from memory or disk. None if it was evicted, or its file is damaged."""
        with self._lock:
            self.host.touch(entry)
            self.disk.touch(entry)
            if entry.snapshot is None:
                return self._io.submit(self._read, entry)
            ready: Future[Snapshot | None] = Future()
            ready.set_result(entry.snapshot)
            return ready

    def remove(self, entries: list[StoredState]) -> Future[None]:
        """The future completes when their files are deleted."""
        with self._lock:
            for entry in entries:
                self._remove(entry)
        return self.after_io()

    def delete_leftovers(self, facts: Facts | None, unwanted: Selector) -> Future[dict[Path, str]]:
        """Tries again to delete such files. Gives those that are still left, each with why."""

        def delete() -> dict[Path, str]:
            for_model = {
                path: entry
                for path, entry in self._leftovers.items()
                if not facts or entry.kv_format.matches_model(facts)
            }
            return {
                path: reason
                for path, entry in for_model.items()
                if unwanted(entry.conversation) and (reason := self._delete(path, entry))
            }

        return self._io.submit(delete)

    def flush(self, facts: Facts | None = None) -> Future[None]:
        """Moves this model's entries, or every model's, from host memory to disk, if enabled."""
        with self._lock:
            for entry, size in list(self.host.sizes.items()):
                if self.disk.budget and (not facts or entry.kv_format.matches_model(facts)):
                    self._spill(entry, size, urgent=True)
        return self.after_io()

    def after_io(self) -> Future[None]:
        """A future that completes after all the disk work that is queued now."""
        return self._io.submit(lambda: None)

    # From here to `_scan`, the caller holds the lock.

    def _add(self, entry: StoredState) -> None:
        self.supersede(entry.kv_format, entry.conversation)
        self._entries[entry] = None
        self._index.add(entry)
        if (session := entry.conversation.key.session) is not None:
            self._sessions[entry.kv_format.source_fingerprint, session] = entry

    def _remove(self, entry: StoredState) -> None:
        if entry not in self._entries:
            return
        del self._entries[entry]
        self._index.remove(entry)
        if (session := entry.conversation.key.session) is not None:
            del self._sessions[entry.kv_format.source_fingerprint, session]
        for tier in (self.host, self._backlog, self.disk):
            tier.discard(entry)
        if entry.path:
            self._io.submit(self._delete, entry.path, entry)
        entry.snapshot = entry.path = None

    def _spill(self, entry: StoredState, size: int, urgent: bool = False) -> None:
        self.host.discard(entry)
        # If the disk can't keep up, drop the entry, so that the backlog stays bounded.
        swamped = self._backlog.bytes > self._backlog.budget and not urgent
        if swamped or size > self.disk.budget:
            self._remove(entry)
        else:
            self._backlog.add(entry, size)
            self._io.submit(self._write, entry)

    # These run on the store's own thread.

    def _scan(self) -> None:
        for file in disk.scan(self._folder):
            entry = StoredState(
                file.kv_format,
                file.conversation,
                file.checkpoint_lengths,
                file.size,
                path=file.path,
            )
            if not self.disk.budget:
                self._leftovers[file.path] = entry
                continue
            with self._lock:
                self._add(entry)
                self.disk.add(entry, file.size)
                for oldest in self.disk.excess():
                    self._remove(oldest)

    def _write(self, entry: StoredState) -> None:
        if (snapshot := entry.snapshot) is None:
            return
        parts = serialization.pack(snapshot)
        size = sum(map(len, parts))
        path = self._folder / f"{uuid.uuid4().hex}.state"
        written = size <= self.disk.budget and self._write_file(path, parts, size)
        with self._lock:
            if written and entry in self._entries:
                self._backlog.discard(entry)
                self.disk.add(entry, size)
                entry.snapshot, entry.path = None, path
                return
            self._remove(entry)
        if written:
            self._delete(path, entry)

    def _delete(self, path: Path, entry: StoredState) -> str:
        """Returns why the file is left, if it is."""
        self._leftovers.pop(path, None)
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            log.warning("can't delete %s: %s", path, error.strerror)
            self._leftovers[path] = entry
            return str(error.strerror)
        return ""

    def _write_file(self, path: Path, parts: list[bytes | memoryview], size: int) -> bool:
        evicted = []
        with self._lock:
            for oldest in self.disk.excess(size):
                evicted.append(oldest.path)
                self._remove(oldest)
        for old in filter(None, evicted):
            disk.remove(old)  # Now, so that the folder is never over its budget.
        try:
            disk.write_cached(path, parts)
        except OSError as error:
            log.warning("can't write cached state to %s: %s", self._folder, error.strerror)
            return False
        return True

    def _read(self, entry: StoredState) -> Snapshot | None:
        path = entry.path
        snapshot = disk.read(path) if path else None
        if snapshot and snapshot.conversation.id == entry.conversation.id:
            return snapshot
        with self._lock:
            self._remove(entry)
        return None


def _sort_key(kv_format: KvFormat, scope: bytes, tokens: Tokens) -> bytes:
    reader = xxhash.xxh3_128_digest(f"{kv_format.fingerprint} {kv_format.state_format}".encode())
    return reader + scope + tokens.tobytes()
