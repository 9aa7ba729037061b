"""Creates the processes of the router's children. The command imports this before anything else."""

import subprocess
import sys
from contextlib import suppress

WORKER = "layaway.worker"

Process = subprocess.Popen[bytes]


def spawn(module: str, *arguments: str) -> Process:
    # Popen, and not the event loop, which would run gRPC's fork handlers and can hang in them.
    # A session of its own keeps Ctrl-C from the child until the router's calls have ended.
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        bufsize=0,
        start_new_session=True,
    )


class SpareProcess:
    """A worker's process that does its imports while the router does its own.

    It touches no device and no file until it gets its settings, so it can become any worker.
    """

    def __init__(self) -> None:
        self._process: Process | None = None

    def start(self) -> None:
        with suppress(OSError):
            self._process = spawn(WORKER)

    def take(self) -> Process | None:
        """None if it has died, or was already taken or discarded."""
        if self._process and self._process.poll() is not None:
            self.discard()
        process, self._process = self._process, None
        return process

    def discard(self) -> None:
        process, self._process = self._process, None
        if process:
            process.kill()
            process.wait()
            for pipe in filter(None, (process.stdin, process.stdout)):
                pipe.close()
