"""A saved state reads the same whole, from disk and as an upload, or is refused by all three."""

import asyncio
import io
from array import array
from contextlib import suppress

import xxhash

from layaway.shared.errors import InvalidArgument
from layaway.worker.kv_cache import serialization
from layaway.worker.kv_cache.checkpoints import Checkpoint
from layaway.worker.kv_cache.conversation import CacheKey, KvConversation, KvFormat, Snapshot
from layaway.worker.kv_cache.upload import StateUpload

LOOP = asyncio.new_event_loop()
MAX_BYTES = 1 << 20


def seeds():
    """They lack the checksum, which `check` adds so that changes get past it."""
    tokens, kv_format = array("i", range(6)), KvFormat("file", "source", "llama")
    for session, hashes in ((None, ()), (7, (1, 2**64 - 1))):
        conversation = KvConversation(CacheKey("key", bytes(16), session, hashes), tokens, 3)
        for checkpoints in ((), (Checkpoint(2, b"ab", True), Checkpoint(4, b"c", False))):
            snapshot = Snapshot(kv_format, conversation, b"payload", checkpoints)
            yield b"".join(serialization.pack(snapshot)[:-1])


def check(data):
    for state in (data, data + xxhash.xxh3_128_digest(data)):
        whole = uploaded = peeked = None
        with suppress(InvalidArgument):
            whole = serialization.unpack(state)
        with suppress(InvalidArgument):
            uploaded = LOOP.run_until_complete(upload(state, 1 + len(data) % 97))
        with suppress(InvalidArgument):
            peeked = serialization.peek(io.BytesIO(state), len(state))
        assert (whole is None) == (uploaded is None)
        if whole is not None:
            assert packed(whole) == packed(uploaded) == packed(serialization.unpack(packed(whole)))
            assert peeked[1].id == whole.conversation.id


def packed(snapshot):
    return b"".join(serialization.pack(snapshot))


async def upload(state, size):
    async def rest():
        for start in range(size, len(state), size):
            yield state[start : start + size]

    reader = StateUpload(state[:size], rest())
    head = await reader.read_head(MAX_BYTES, MAX_BYTES)
    return head.with_payload(await reader.read_payload(keep=True))
