"""A machine's copies of the fleet's files. It names them itself, by their hashes."""

import hashlib
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from layaway.router.joining import manifests
from layaway.v1 import fleet_pb2 as pb


class FileCopy:
    """It holds only chunks that matched their hashes, and gets its name once it holds them all.

    Its methods block, and one that is repeated does no harm.
    """

    def __init__(self, path: Path, file: pb.FleetFile) -> None:
        self.path = path
        self.file = file
        self.chunks = 0
        """How many it holds, from the first."""
        self.growing = True
        """More chunks are to be expected."""
        self._partial = path.with_suffix(".partial")

    def resume(self) -> None:
        """Counts what an earlier run left. An unfinished copy is checked again."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        if self.path.exists() and self.path.stat().st_size == self.file.size:
            self.chunks = len(self.file.chunks)
            return
        self.path.unlink(missing_ok=True)
        self._partial.touch()
        checked = 0
        while checked < len(self.file.chunks):
            if not manifests.is_chunk(self.file, checked, self.read(checked)):
                break
            checked += 1
        self.chunks = checked

    def read(self, index: int) -> bytes:
        try:
            return manifests.read_chunk(self._partial, index)
        except FileNotFoundError:
            return manifests.read_chunk(self.path, index)

    def write(self, index: int, data: bytes) -> None:
        with self._partial.open("rb+") as opened:
            opened.seek(index * manifests.CHUNK_BYTES)
            opened.write(data)
        self.chunks = index + 1

    def finish(self) -> None:
        if self._partial.exists():
            with self._partial.open("rb+") as opened:
                opened.truncate(self.file.size)
                os.fsync(opened.fileno())
            self._partial.replace(self.path)


class WeightStore:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._copies: dict[Path, FileCopy] = {}

    def copies_of(self, gguf: pb.FleetGguf) -> list[FileCopy]:
        """One for each part, under the names by which llama.cpp finds a split model's."""
        name = hashlib.sha256(b"".join(part.sha256 for part in gguf.parts)).hexdigest()[:32]
        count, copies = len(gguf.parts), []
        for number, part in enumerate(gguf.parts, 1):
            suffix = f"-{number:05}-of-{count:05}" if count > 1 else ""
            path = self._folder / name / f"model{suffix}.gguf"
            copies.append(self._copies.setdefault(path, FileCopy(path, part)))
        return copies

    def find(self, sha256: bytes) -> FileCopy | None:
        same = (copy for copy in self._copies.values() if copy.file.sha256 == sha256)
        return max(same, key=lambda copy: copy.chunks, default=None)

    def keep_only(self, ggufs: Iterable[pb.FleetGguf]) -> None:
        """A worker that still has a deleted file mapped keeps it until its replies have ended."""
        self._copies = {copy.path: copy for gguf in ggufs for copy in self.copies_of(gguf)}
        for folder in set(self._folder.glob("*")) - {path.parent for path in self._copies}:
            shutil.rmtree(folder, ignore_errors=True)
