"""A server's state folder that can be made full, and emptied again."""

import resource
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil

_BLOCK_BYTES = 32 << 10


def start_on_small_disk(server):
    """Starts the server, and returns its disk."""
    folder = server.folder / "state"
    folder.mkdir()
    script = 'mount -t tmpfs -o size=16m tmpfs "$0" && exec "$@"'
    mounted = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, str(folder)]
    if shutil.which("unshare") and subprocess.run([*mounted, "true"]).returncode == 0:
        server.launcher = mounted
        server.start()
        server.launcher = []
        return Tmpfs(server, folder)
    return FileSizeLimit(server.start())


class Tmpfs:
    """The mount is the server's alone, and goes when it exits."""

    def __init__(self, server, folder):
        self._server = server
        self._folder = folder

    def fill(self):
        with suppress(OSError), self._ballast.open("ab", buffering=0) as file:
            for _ in range(1024):
                file.write(bytes(_BLOCK_BYTES))

    def empty(self):
        self._ballast.unlink()

    @property
    def _ballast(self):
        return Path(f"/proc/{self._server.pid}/root{self._folder}/ballast")


class FileSizeLimit:
    def __init__(self, server):
        self._server = server

    def fill(self):
        # The limit holds for the log too, so it leaves room for the warnings.
        self._limit(self._server.log_path.stat().st_size + _BLOCK_BYTES)

    def empty(self):
        self._limit(resource.RLIM_INFINITY)

    def _limit(self, size):
        for child in psutil.Process(self._server.pid).children():
            with suppress(psutil.NoSuchProcess):
                child.rlimit(psutil.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))
