"""Where a machine gets a chunk from: another machine, the router or, as a last resort, the hub."""

import asyncio
from pathlib import Path
from time import monotonic
from typing import Protocol

from layaway.router.fleet.link import Link
from layaway.router.fleet.pulls import pull
from layaway.router.joining import manifests
from layaway.shared.errors import DeadlineExceeded, NotFound
from layaway.shared.settings.models import ModelSettings, split_hub_id
from layaway.v1 import fleet_pb2 as pb

_CHUNK_SECONDS = 120
_STUCK_SECONDS = 60


class ChunkSource(Protocol):
    name: str

    async def read(self, file: pb.FleetFile, index: int) -> bytes:
        """What it returns is unchecked. It raises `LayawayError` or `OSError`."""


class FleetSource:
    """The router, or a peer. Cutting its link ends the reads that are under way."""

    def __init__(self, link: Link, wait: bool = False) -> None:
        self.link = link
        self.name = link.address
        self.wait = wait

    async def read(self, file: pb.FleetFile, index: int) -> bytes:
        """It waits for a peer that is still copying, for as long as that peer gets on."""
        copied, since = None, monotonic()
        while monotonic() - since < _STUCK_SECONDS:
            request = pb.ReadChunkRequest(sha256=file.sha256, index=index, wait=self.wait)
            method = self.link.weights.ReadChunk
            answer = await self.link.ask(method, request, timeout=_CHUNK_SECONDS)
            if answer.data:
                return answer.data
            if answer.copied_bytes != copied:
                copied, since = answer.copied_bytes, monotonic()
        raise DeadlineExceeded(f"it has copied nothing for {_STUCK_SECONDS} s")


class HubSource:
    """It downloads the whole model when it is first read."""

    name = "the hub"

    def __init__(self, gguf: pb.FleetGguf) -> None:
        self._gguf = gguf
        self._parts: list[Path] = []
        self._lock = asyncio.Lock()

    async def read(self, file: pb.FleetFile, index: int) -> bytes:
        gguf = self._gguf
        if not split_hub_id(gguf.hub_id):
            raise NotFound("the model isn't from there")
        async with self._lock:
            if not self._parts:
                quant = {"quant": gguf.quant} if gguf.quant else {}
                table = {"source": gguf.hub_id, "projector": "off", **quant}
                pulled = await pull("model", ModelSettings.model_validate(table), check=False)
                self._parts = pulled.files["source"]
        if len(self._parts) != len(gguf.parts):
            raise NotFound("it has other files under that name")
        path = self._parts[list(gguf.parts).index(file)]
        return await asyncio.to_thread(manifests.read_chunk, path, index)
