"""Reads a saved state as it arrives, so that it can be refused before its payload is held."""

import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager

import numpy as np
import xxhash

from layaway.shared.errors import InvalidArgument, TooLong
from layaway.worker.backends.base import Facts
from layaway.worker.kv_cache import serialization
from layaway.worker.kv_cache.serialization import StateHead, StateLayout

_SLACK_BYTES = 64 << 20
_WIDEST_KV = 8
"""A state with a KV cache of 32-bit values is this many times as large as one of 4-bit values."""


class UploadBudget:
    """The host memory that the payloads of unfinished uploads share."""

    def __init__(self, size: int) -> None:
        self._free = size

    @contextmanager
    def reserve(self, size: int) -> Iterator[bool]:
        """Yields whether there was room."""
        taken = size if size <= self._free else 0
        self._free -= taken
        try:
            yield taken == size
        finally:
            self._free += taken


class StateUpload:
    """Call `read_head`, and then `read_payload`."""

    layout: StateLayout

    def __init__(self, first: bytes, rest: AsyncIterator[bytes]) -> None:
        self._unread = memoryview(first)
        self._rest = rest
        self._position = 0
        self._checksum = xxhash.xxh3_128()

    async def read_head(self, context: int, most_bytes: int) -> StateHead:
        preamble = await self._read(serialization.PREAMBLE_BYTES)
        self.layout = layout = serialization.read_layout(memoryview(preamble))
        if layout.size > most_bytes:
            raise InvalidArgument(
                f"the saved state has {layout.size} bytes; the limit is {most_bytes}"
            )
        if layout.token_count > context:
            raise TooLong(layout.token_count, context)
        head = preamble + await self._read(layout.payload - len(preamble))
        if len(head) < layout.payload:
            layout.check_size(len(head))
        self._checksum.update(head)
        return serialization.read_head(memoryview(head), layout)

    def check_payload_size(self, head: StateHead, facts: Facts) -> None:
        """A generous bound: each checkpoint, and the state itself, may be as large as the model."""
        tokens, size = self.layout.token_count, self.layout.payload_bytes
        most = _WIDEST_KV * tokens * facts.kv_token_bytes + _SLACK_BYTES
        if size > most + (1 + len(head.checkpoints)) * facts.required_bytes:
            raise InvalidArgument(
                f"the saved state is damaged: {tokens} tokens can't have a payload of {size} bytes"
            )

    async def read_payload(self, keep: bool) -> memoryview:
        """Reads to the end and verifies the checksum. Unless `keep`, the payload stays empty."""
        layout = self.layout
        payload = np.empty(layout.payload_bytes if keep else 0, np.uint8).data
        at = 0
        while part := await self._take(layout.payload_bytes - at):
            self._checksum.update(part)
            if keep:
                payload[at : at + len(part)] = part
            at += len(part)
        stated = await self._read(layout.size - layout.checksum)
        await self._take(sys.maxsize)  # Nothing may follow the checksum.
        layout.check_size(self._position)
        serialization.check_digest(self._checksum.digest(), stated)
        return payload

    async def _read(self, size: int) -> bytes:
        """Fewer bytes only if the upload has ended."""
        data = bytearray()
        while part := await self._take(size - len(data)):
            data += part
        return bytes(data)

    async def _take(self, most: int) -> memoryview:
        """The next bytes that have arrived, or none if the upload has ended."""
        while most and not self._unread and (part := await anext(self._rest, None)) is not None:
            self._unread = memoryview(part)
        taken, self._unread = self._unread[:most], self._unread[most:]
        self._position += len(taken)
        return taken
