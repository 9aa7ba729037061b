"""Keeps measured speeds on disk, so that a worker calibrates each model once."""

import logging
from pathlib import Path

import xxhash
from pydantic import TypeAdapter

from layaway.worker.devices import Device
from layaway.worker.engine.speed import SpeedModel
from layaway.worker.kv_cache.disk import write_cached

log = logging.getLogger(__name__)

_JSON = TypeAdapter(SpeedModel)


class SpeedStore:
    def __init__(self, folder: Path, device: Device) -> None:
        self._folder = folder
        self._hardware = f"{device.description} {device.threads}"

    def read(self, fingerprint: str) -> SpeedModel | None:
        try:
            speed = _JSON.validate_json(self._path(fingerprint).read_bytes())
        except (OSError, ValueError):
            return None
        plausible = all(0 <= cost < 1e6 for cost in speed.costs)
        return speed if plausible and speed.step and speed.row and speed.prefill_token else None

    def write(self, fingerprint: str, speed: SpeedModel) -> None:
        try:
            write_cached(self._path(fingerprint), [_JSON.dump_json(speed)])
        except OSError as error:
            log.warning("can't keep measured speeds in %s: %s", self._folder, error.strerror)

    def _path(self, fingerprint: str) -> Path:
        key = xxhash.xxh3_64_hexdigest(f"{self._hardware} {fingerprint}".encode())
        return self._folder / f"speed-{key}.json"
