"""The sequences on the device: live ones, and finished ones that are kept for their prefixes."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

from layaway.worker.backends.base import (
    Buffer,
    BufferSavingContext,
    Capability,
    CheckpointingContext,
    Context,
)
from layaway.worker.kv_cache.accounting import KvAccounting
from layaway.worker.kv_cache.checkpoints import BranchPoints, Checkpoint, CheckpointTable
from layaway.worker.kv_cache.conversation import KvConversation, KvFormat, Selector, Snapshot
from layaway.worker.kv_cache.pool import KvPool
from layaway.worker.kv_cache.store import StateStore, StoredState
from layaway.worker.tokens import Tokens, common_prefix

# What a backend may add to the KV in a saved state: once, and for each token.
_HEADER_BYTES = 64 << 10
_TOKEN_HEADER_BYTES = 64


@dataclass(frozen=True)
class Match:
    length: int = 0
    source: int | None = None
    checkpoint: Checkpoint | None = None
    """Set if the source can't be cut to `length` without it."""
    common: int = 0
    """The tokens in common, which are more than `length` where a checkpoint is missing."""


class DeviceCache:
    """A sequence id is free, live (a running job's) or idle (kept for its prefix).

    A sequence holds KV for as many of its tokens as `accounting.lengths` says. Only the device's
    thread changes the cache.
    """

    def __init__(
        self,
        context: Context,
        capabilities: frozenset[Capability],
        kv_format: KvFormat,
        store: StateStore,
        spare_bytes: Callable[[], int] = lambda: sys.maxsize,
    ) -> None:
        self._context = cast(CheckpointingContext, context)
        self._store = store
        self._reuses = Capability.PROMPT_CACHING in capabilities
        self._saves = Capability.KV_CACHE in capabilities
        self.rewinds = Capability.HIDDEN_STATE not in capabilities
        self.kv_format = kv_format
        self.accounting = KvAccounting(context.geometry.cells, context.geometry.sequences)
        self.pool = KvPool(context, self.accounting, spare_bytes)
        self.checkpoints = CheckpointTable(context.geometry.checkpoint_bytes)
        self.takes_checkpoints = self._reuses and context.geometry.checkpoint_bytes > 0
        if self.takes_checkpoints:
            store.reserve(self, 0)
        self._free = list(reversed(range(context.geometry.sequences)))
        self._live: dict[int, tuple[bytes | None, Tokens]] = {}
        self.idle: dict[int, KvConversation] = {}
        """Least recently used first."""

    @property
    def shares(self) -> bool:
        """Whether a sequence can take any prefix that another has yet to compute."""
        copies = self.takes_checkpoints or (self._reuses and self.rewinds)
        return copies and len(self.accounting.lengths) > 1

    @property
    def can_open(self) -> bool:
        return bool(self._free or self.idle)

    @property
    def live_cells(self) -> int:
        return self.accounting.used_by(self._live)

    def match(self, scope: bytes, tokens: Tokens, limit: int) -> Match:
        """The longest prefix held, up to `limit`. A live sequence wins a tie."""
        held = [(id_, each[1]) for id_, each in self._live.items() if each[0] == scope]
        held += [(id_, each.tokens) for id_, each in self.idle.items() if each.key.scope == scope]
        lengths = self.accounting.lengths
        matches = [
            self._match(id_, common_prefix(theirs, tokens, min(limit, lengths[id_])))
            for id_, theirs in held
        ]
        return max([Match(), *matches], key=lambda match: (match.length, match.common))

    def find_stored(self, scope: bytes, tokens: Tokens, limit: int, had: int) -> StoredState | None:
        """A stored prefix that is longer than `had` tokens by enough to be worth restoring."""
        best, longest = None, had
        usable = self._saves and self._reuses
        for entry in self._store.nearest(self.kv_format, scope, tokens) if usable else ():
            theirs = entry.conversation.tokens
            length = common_prefix(theirs, tokens, limit)
            if self.takes_checkpoints or not self.rewinds:
                ends = (0, *entry.checkpoint_lengths, len(theirs))
                length = max(end for end in ends if end <= length)
            if length > longest and entry.is_worth_restoring(length - had):
                best, longest = entry, length
        return best

    def open(self, scope: bytes | None, tokens: Tokens, match: Match) -> int:
        """Opens a live sequence with the matched prefix, or an empty one if the backend can't copy.

        The caller may append to `tokens`. Without a scope, no other sequence reuses this one.
        """
        source = match.source
        if source in self.idle:
            self.idle[source] = self.idle.pop(source)
        if not self._free and source is not None and list(self.idle) == [source]:
            self._offload(source)
            self._live[source] = (scope, tokens)
            self._cut(source, match)
            return source
        if not self._free:
            self._evict_oldest()
        sequence = self._free.pop()
        self._live[sequence] = (scope, tokens)
        self._copy(match, sequence)
        return sequence

    def open_from(self, scope: bytes, tokens: Tokens, snapshot: Snapshot, limit: int) -> int | None:
        """Like `open`, from a snapshot. None if it doesn't fit, or the backend refuses it."""
        theirs = snapshot.conversation.tokens
        if not self.can_hold(len(theirs)):
            return None
        self.make_room(len(theirs))
        sequence = self.open(scope, tokens, Match())
        if self._context.restore(sequence, snapshot.payload, len(theirs)):
            self.accounting.grow(sequence, len(theirs))
            self.checkpoints[sequence] = snapshot.checkpoints if self.takes_checkpoints else ()
            if self._cut(sequence, self._match(sequence, common_prefix(theirs, tokens, limit))):
                return sequence
        self.close(sequence, None)
        return None

    def back_up(self, sequence: int) -> int:
        """A copy of a live sequence, for `take_back`. It needs `can_open`."""
        whole = Match(self.accounting.lengths[sequence], sequence)
        return self.open(None, self._live[sequence][1], whole)

    def take_back(self, sequence: int, length: int, backup: int | None) -> int:
        """Cuts a sequence to at most `length`, and closes its backup. Returns the new length."""
        if backup is not None and length < self.accounting.lengths[sequence]:
            self._cut(sequence, Match())
            self._copy(Match(self.accounting.lengths[backup], backup), sequence)
        elif self.takes_checkpoints:
            self._cut(sequence, self._match(sequence, length))
        else:
            self._cut(sequence, Match(length))
        if backup is not None:
            self.close(backup, None)
        return self.accounting.lengths[sequence]

    def plan_checkpoints(self, sequence: int, points: BranchPoints) -> list[int]:
        """The lengths at which a sequence that has just been opened should take checkpoints."""
        room = self._store.checkpoint_room(self, pinned=True)
        return self.checkpoints.plan(sequence, self.accounting.lengths[sequence], points, room)

    def take_checkpoint(self, sequence: int, pinned: bool) -> None:
        payload = self._context.checkpoint(sequence)
        checkpoint = Checkpoint(self.accounting.lengths[sequence], payload, pinned)
        self.checkpoints.add(sequence, checkpoint, self._store.checkpoint_room(self, pinned=True))

    def fit_checkpoints(self) -> None:
        """Brings checkpoints within the budget for host memory, least recently used first."""
        if not self.takes_checkpoints:
            return
        table, store = self.checkpoints, self._store
        while table.bytes > store.checkpoint_room(self, pinned=False):
            if not table.drop_one([*self.idle, *self._live], pinned=False):
                break
        while table.bytes > store.checkpoint_room(self, pinned=True):
            # An idle sequence takes its pinned checkpoints to the store, where they stay of use.
            if (oldest := next((id_ for id_ in self.idle if table[id_]), None)) is not None:
                self._evict(oldest)
            elif not table.drop_one(self._live, pinned=True):
                break
        store.reserve(self, table.bytes)

    def close(self, sequence: int, conversation: KvConversation | None) -> KvConversation | None:
        """Ends a live sequence, and keeps it as `conversation` if it can. Returns what it kept."""
        del self._live[sequence]
        if conversation and conversation.tokens and self._reuses:
            self.clear(conversation.supersedes)
            self._store.supersede(self.kv_format, conversation)
            self.idle[sequence] = conversation
            return conversation
        self._drop(sequence)
        return None

    def fork(self, sequence: int, conversation: KvConversation) -> KvConversation | None:
        """Keeps a copy of a live sequence as `conversation`, if it can. They share their cells."""
        if not (self.can_open and conversation.tokens):
            return None
        copy = self.back_up(sequence)
        whole = self.accounting.lengths[copy] == len(conversation.tokens)
        return self.close(copy, conversation if whole else None)

    def can_hold(self, cells: int, borrowed: int = 0) -> bool:
        """Whether more cells fit beside the live ones and those `borrowed` from an idle sequence.

        It grows the pool if they don't, and up to half its limit also to keep idle sequences.
        """
        total = self.accounting.used + cells
        if cells <= self.accounting.free or (
            total <= self.pool.limit // 2 and self.pool.grow(total)
        ):
            return True
        return self.pool.grow(self.live_cells + borrowed + cells)

    def make_room(self, cells: int) -> bool:
        self.can_hold(cells)
        while self.accounting.free < cells and self.idle:
            self._evict_oldest()
        return self.accounting.free >= cells

    def evict_all(self) -> None:
        while self.idle:
            self._evict_oldest()

    def shrink(self) -> None:
        """Makes a grown pool small again. Idle sequences go to the store, if it can hold them."""
        size = self.accounting.used * self._context.geometry.cell_bytes
        if self._saves and size < max(self._store.host.budget, self._store.disk.budget):
            self.evict_all()
        self.pool.shrink()

    def saved_bytes(self, sequence: int, token_bytes: int) -> int:
        """About the size of its snapshot. The state that a checkpoint copies is in it too."""
        checkpoints = sum(len(each.payload) for each in self.checkpoints[sequence])
        kv = self.accounting.lengths[sequence] * token_bytes
        return kv + self.checkpoints.checkpoint_bytes + checkpoints

    def buffer_bytes(self, wanted: Selector, token_bytes: int) -> int:
        """The buffer that `snapshot` could use, with a margin. Any thread may ask."""
        sequence = self._newest(wanted)
        if sequence is None or not isinstance(self._context, BufferSavingContext):
            return 0
        kv = self.accounting.lengths[sequence] * (token_bytes + _TOKEN_HEADER_BYTES)
        return _HEADER_BYTES + kv + self.checkpoints.checkpoint_bytes

    def snapshot(self, wanted: Selector, buffer: Buffer | None = None) -> Snapshot | None:
        sequence = self._newest(wanted)
        return None if sequence is None else self._save(sequence, buffer)

    def clear(self, unwanted: Selector) -> list[KvConversation]:
        cleared = {id_: each for id_, each in self.idle.items() if unwanted(each)}
        for sequence in cleared:
            del self.idle[sequence]
            self._drop(sequence)
        return list(cleared.values())

    def _match(self, sequence: int, common: int) -> Match:
        """The longest prefix that a sequence can give of its first `common` tokens."""
        shortest = length = self.accounting.lengths[sequence]
        common = min(common, length) if self._reuses else 0
        if self.takes_checkpoints:
            shortest = min(self._context.shortest_prefix(sequence), length)
        elif self.rewinds:
            shortest = 0
        if common and common >= shortest:
            return Match(common, sequence, None, common)
        if earlier := self.checkpoints.up_to(sequence, common):
            return Match(earlier[-1].length, sequence, earlier[-1], common)
        return Match(common=common)

    def _copy(self, match: Match, target: int) -> None:
        if (source := match.source) is None:
            return
        if match.checkpoint:
            copied = self._context.branch(source, target, match.checkpoint.payload, match.length)
        else:
            copied = self._context.copy(source, target, match.length)
        if copied:
            self.accounting.copy(source, target, match.length)
            self.checkpoints[target] = self.checkpoints.up_to(source, match.length)

    def _cut(self, sequence: int, match: Match) -> bool:
        """Returns False, and empties the sequence, if the backend can't go back that far."""
        length = match.length
        if match.checkpoint:
            cut = self._context.branch(sequence, sequence, match.checkpoint.payload, length)
        else:
            unchanged = length == self.accounting.lengths[sequence]
            cut = unchanged or self._context.trim(sequence, length)
        if not cut:
            self._context.trim(sequence, length := 0)
        self.accounting.trim(sequence, length)
        self.checkpoints[sequence] = self.checkpoints.up_to(sequence, length)
        return cut

    def _newest(self, wanted: Selector) -> int | None:
        return next((id_ for id_, each in reversed(list(self.idle.items())) if wanted(each)), None)

    def _save(self, sequence: int, buffer: Buffer | None = None) -> Snapshot:
        if buffer is not None and isinstance(self._context, BufferSavingContext):
            payload = self._context.save_into(sequence, buffer)
        else:
            payload = self._context.save(sequence)
        return Snapshot(self.kv_format, self.idle[sequence], payload, self.checkpoints[sequence])

    def _evict_oldest(self) -> None:
        self._evict(next(iter(self.idle)))

    def _evict(self, sequence: int) -> None:
        snapshot = self._save(sequence) if self._saves and self._store.enabled else None
        del self.idle[sequence]
        self._drop(sequence)  # First, so that the store has the room that its checkpoints took.
        if snapshot:
            self._store.put(snapshot)

    def _offload(self, sequence: int) -> None:
        if self._saves and self._store.enabled:
            self._store.put(self._save(sequence))
        del self.idle[sequence]

    def _drop(self, sequence: int) -> None:
        self._context.trim(sequence, 0)
        self.accounting.trim(sequence, 0)
        self._free.append(sequence)
        if self.checkpoints[sequence]:
            self.checkpoints[sequence] = ()
            self._store.reserve(self, min(self.checkpoints.bytes, self._store.reserved(self)))
