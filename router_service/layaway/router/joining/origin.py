"""The router's machine as the origin of the fleet's weights: it hashes them and hands them out."""

import asyncio
import hashlib
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from google.protobuf.message import DecodeError

from layaway.router import metrics
from layaway.router.fleet.backoff import Backoff
from layaway.router.fleet.pulls import pull
from layaway.router.joining import manifests
from layaway.shared.errors import LayawayError, NotFound
from layaway.shared.folders import write_private
from layaway.shared.settings import Settings
from layaway.shared.settings.models import ModelSettings, split_hub_id
from layaway.v1 import fleet_pb2 as pb

log = logging.getLogger(__name__)


class Origin:
    def __init__(self, folder: Path, on_change: Callable[[], None]) -> None:
        self.models: list[pb.FleetModel] | None = None
        """None until each has been tried, so that no machine drops one while the router starts."""
        self._hashes = folder / "hashes"
        self._on_change = on_change
        self._described: dict[str, tuple[ModelSettings, pb.FleetModel]] = {}
        self._files: dict[bytes, Path] = {}

    async def offer(self, settings: Settings) -> None:
        """Runs until every model is on offer. One that fails is offered as it was before."""
        names = [name for name, it in settings.models.items() if manifests.can_be_shared(it)]
        backoff = Backoff(first=5, longest=300)
        while True:
            done = [await self._describe(name, settings.model(name)) for name in names]
            self._described = {it: self._described[it] for it in names if it in self._described}
            self.models = [model for _, model in self._described.values()]
            offered = {part.sha256 for model in self.models for part in manifests.parts_of(model)}
            self._files = {key: path for key, path in self._files.items() if key in offered}
            self._on_change()
            if all(done):
                return
            await asyncio.sleep(backoff.fail())

    async def read(self, request: pb.ReadChunkRequest) -> bytes:
        data = b""
        if path := self._files.get(request.sha256):
            with suppress(OSError):
                data = await asyncio.to_thread(manifests.read_chunk, path, request.index)
        if not data:
            raise NotFound("the router has no such chunk")
        metrics.WEIGHTS_SENT.inc(len(data))
        return data

    async def _describe(self, name: str, settings: ModelSettings) -> bool:
        if name in self._described and self._described[name][0] == settings:
            return True
        model = pb.FleetModel(name=name, settings=manifests.write_settings(settings))
        try:
            for setting, parts in (await pull(name, settings, check=False)).files.items():
                gguf = model.files[setting]
                if setting != "projector" and split_hub_id(source := getattr(settings, setting)):
                    gguf.hub_id, gguf.quant = source, settings.given_quant or ""
                for path in parts:
                    gguf.parts.append(await asyncio.to_thread(self._hash, path))
                    self._files[gguf.parts[-1].sha256] = path
        except (LayawayError, OSError) as error:
            log.warning("can't offer %s to joined machines for now: %s", name, error)
            return False
        self._described[name] = settings, model
        return True

    def _hash(self, path: Path) -> pb.FleetFile:
        """The hashes are kept beside the file's size and time, so that a restart reads nothing."""
        stat = path.stat()
        stamp = f"{stat.st_size} {stat.st_mtime_ns}\n".encode()
        kept = self._hashes / hashlib.sha256(os.fsencode(path)).hexdigest()
        with suppress(OSError, DecodeError):
            if (data := kept.read_bytes()).startswith(stamp):
                return pb.FleetFile.FromString(data.removeprefix(stamp))
        file = manifests.hash_file(path)
        write_private(kept, stamp + file.SerializeToString())
        return file
