"""The format of saved state, in streams and on disk. docs/state.md specifies it.

Every version that has been released must stay readable here.
"""

import struct
from array import array
from dataclasses import asdict, dataclass
from itertools import pairwise
from typing import Annotated, BinaryIO

import numpy as np
import xxhash
from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, ValidationError

from layaway.shared.errors import InvalidArgument
from layaway.worker.kv_cache.checkpoints import MAX_CHECKPOINTS, BranchPoints, Checkpoint
from layaway.worker.kv_cache.conversation import CacheKey, KvConversation, KvFormat, Snapshot

_VERSIONS = (1, 2, 3)
"""Version 2 adds checkpoints, and 3 images. A state is written in the lowest that holds it."""
_MAGIC = b"LAYAWAY\0"
_PREAMBLE = struct.Struct("<8sIIQQ")
"""Magic, version, bytes of header, number of tokens, bytes of payload."""
PREAMBLE_BYTES = _PREAMBLE.size
_CHECKSUM_BYTES = 16
_MAX_HEADER_BYTES = 1 << 16

_Hash = Annotated[int, Field(ge=0, lt=1 << 64)]


class _CheckpointEntry(BaseModel):
    tokens: PositiveInt
    bytes: PositiveInt
    pinned: bool


class _Header(BaseModel):
    fingerprint: str
    source_fingerprint: str
    state_format: str
    tenant: str
    scope: str = Field(pattern="^[0-9a-f]{32}$")
    session: _Hash | None
    marks: tuple[_Hash, ...] = Field(max_length=256)
    turn_end: NonNegativeInt = 0
    checkpoints: tuple[_CheckpointEntry, ...] = Field(default=(), max_length=MAX_CHECKPOINTS)


@dataclass(frozen=True)
class StateLayout:
    """Offsets in bytes."""

    tokens: int
    payload: int
    checksum: int

    @property
    def size(self) -> int:
        return self.checksum + _CHECKSUM_BYTES

    @property
    def token_count(self) -> int:
        return (self.payload - self.tokens) // 4

    @property
    def payload_bytes(self) -> int:
        return self.checksum - self.payload

    def check_size(self, size: int) -> None:
        if size != self.size:
            fault = "truncated" if size < self.size else "damaged"
            raise InvalidArgument(
                f"the saved state is {fault}: it has {size} bytes, not {self.size}"
            )


@dataclass(frozen=True)
class StateHead:
    """All that comes before the payload."""

    kv_format: KvFormat
    conversation: KvConversation
    checkpoints: tuple[_CheckpointEntry, ...]

    @property
    def branch_points(self) -> BranchPoints:
        """Where to take its checkpoints again, if its tokens are computed again."""
        lengths = tuple(each.tokens for each in self.checkpoints)
        pinned = frozenset(each.tokens for each in self.checkpoints if each.pinned)
        return BranchPoints(lengths, pinned, self.conversation.turn_end)

    def with_payload(self, rest: memoryview) -> Snapshot:
        checkpoints = []
        for entry in self.checkpoints:
            # A checkpoint outlives the payload, and as a view it would keep all of it in memory.
            # numpy copies without holding the GIL.
            payload = np.array(rest[: entry.bytes]).data
            checkpoints.append(Checkpoint(entry.tokens, payload, entry.pinned))
            rest = rest[entry.bytes :]
        return Snapshot(self.kv_format, self.conversation, rest, tuple(checkpoints))


def pack(snapshot: Snapshot) -> list[bytes | memoryview]:
    """Returns the parts separately, in order, so that a large payload isn't copied."""
    key = snapshot.conversation.key
    header = _Header(
        **asdict(snapshot.kv_format),
        tenant=key.tenant,
        scope=key.scope.hex(),
        session=key.session,
        marks=key.prefix_hashes,
        turn_end=snapshot.conversation.turn_end if snapshot.checkpoints else 0,
        checkpoints=tuple(
            _CheckpointEntry(tokens=each.length, bytes=len(each.payload), pinned=each.pinned)
            for each in snapshot.checkpoints
        ),
    ).model_dump_json(exclude_defaults=True)
    encoded = header.encode()
    tokens = np.asarray(snapshot.conversation.tokens, "<i4")
    version = 3 if (tokens < 0).any() else 2 if snapshot.checkpoints else 1
    preamble = _PREAMBLE.pack(_MAGIC, version, len(encoded), len(tokens), snapshot.size)
    head = preamble + encoded + tokens.tobytes()
    checksum = xxhash.xxh3_128(head)
    payloads = [*(each.payload for each in snapshot.checkpoints), snapshot.payload]
    for payload in payloads:
        checksum.update(payload)
    return [head, *payloads, checksum.digest()]


def most_overhead(conversation: KvConversation) -> int:
    """A bound on what `pack` adds to the size of a snapshot."""
    return _PREAMBLE.size + _MAX_HEADER_BYTES + 4 * len(conversation.tokens) + _CHECKSUM_BYTES


def unpack(data: bytes | bytearray) -> Snapshot:
    """Validates the layout, the checksum and the header. The payload is a view of `data`."""
    view = memoryview(data)
    layout = read_layout(view)
    layout.check_size(len(view))
    check_digest(xxhash.xxh3_128_digest(view[: layout.checksum]), bytes(view[layout.checksum :]))
    return read_head(view, layout).with_payload(view[layout.payload : layout.checksum])


def peek(file: BinaryIO, size: int) -> tuple[KvFormat, KvConversation, tuple[int, ...]]:
    """Reads the header, the tokens and the checkpoints' lengths. It doesn't verify the checksum."""
    preamble = file.read(PREAMBLE_BYTES)
    layout = read_layout(memoryview(preamble))
    layout.check_size(size)
    head = read_head(memoryview(preamble + file.read(layout.payload - len(preamble))), layout)
    return head.kv_format, head.conversation, head.branch_points.lengths


def check_digest(computed: bytes, stated: bytes) -> None:
    if computed != stated:
        raise InvalidArgument("the saved state is damaged: its checksum doesn't match")


def read_layout(view: memoryview) -> StateLayout:
    """Needs only the first `PREAMBLE_BYTES`."""
    if not view:
        raise InvalidArgument("the saved state is empty")
    if not _MAGIC.startswith(view[: len(_MAGIC)].tobytes()):
        raise InvalidArgument("this isn't a state that Layaway saved")
    if len(view) < _PREAMBLE.size:
        raise InvalidArgument(f"the saved state is truncated at {len(view)} bytes")
    _, version, header_bytes, count, payload_bytes = _PREAMBLE.unpack_from(view)
    if version not in _VERSIONS:
        raise InvalidArgument(
            f"the saved state has format version {version}, and this release reads 1 to 3"
        )
    if header_bytes > _MAX_HEADER_BYTES or count == 0:
        raise InvalidArgument("the saved state is damaged: its sizes are impossible")
    tokens = _PREAMBLE.size + header_bytes
    return StateLayout(tokens, tokens + 4 * count, tokens + 4 * count + payload_bytes)


def read_head(view: memoryview, layout: StateLayout) -> StateHead:
    try:
        header = _Header.model_validate_json(view[_PREAMBLE.size : layout.tokens].tobytes())
    except ValidationError:
        raise InvalidArgument("the saved state is damaged: its header can't be read") from None
    tokens = np.frombuffer(view[layout.tokens : layout.payload], "<i4").astype(np.int32)
    if _PREAMBLE.unpack_from(view)[1] < 3 and (tokens < 0).any():
        raise InvalidArgument("the saved state has a token outside the model's vocabulary")
    lengths = [*(entry.tokens for entry in header.checkpoints), len(tokens) + 1]
    size = sum(entry.bytes for entry in header.checkpoints)
    if size > layout.payload_bytes or any(a >= b for a, b in pairwise(lengths)):
        raise InvalidArgument("the saved state is damaged: its checkpoints are impossible")
    key = CacheKey(header.tenant, bytes.fromhex(header.scope), header.session, header.marks)
    kv_format = KvFormat(header.fingerprint, header.source_fingerprint, header.state_format)
    conversation = KvConversation(key, array("i", tokens.tobytes()), header.turn_end)
    return StateHead(kv_format, conversation, header.checkpoints)
