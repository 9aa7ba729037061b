"""The child's side of `layaway serve`.

The router starts `python -m layaway.worker` or `python -m layaway.scorer`, and writes the settings
as one line of JSON to its standard input, where no other user can read a key. The child answers
with one line on standard output, `{"grpc_port": N, "http_port": N}` or `{"error": "..."}`. Each
further line is new settings to reload, answered with `{"done": true}` or an error. The child ends
when its standard input closes, which happens however the router dies.
"""

import ctypes
import json
import os
import signal
import sys
import threading
from collections.abc import Callable

from layaway.shared.errors import LayawayError
from layaway.shared.runtime.logs import configure_logs
from layaway.shared.settings import Settings
from layaway.shared.settings.source import SettingsSource

_PR_SET_PDEATHSIG = 1


class Parent(SettingsSource):
    """The process that started this one. Calling it announces the ports."""

    def __init__(self, first: bytes) -> None:
        super().__init__(self._latest)
        self._line = first
        self._unread = self._unanswered = False
        # Whatever a hook or a native library prints must not be taken for an answer.
        self._answers = os.fdopen(os.dup(1), "w", buffering=1)
        os.dup2(2, 1)
        threading.Thread(target=self._listen, name="parent-watch", daemon=True).start()

    def __call__(self, grpc_port: int, http_port: int) -> None:
        self.answer(grpc_port=grpc_port, http_port=http_port)

    def answer(self, **fields: object) -> None:
        self._answers.write(json.dumps(fields) + "\n")

    def report(self, error: str) -> None:
        """Somebody else's SIGHUP gets no answer."""
        if self._unanswered:
            self._unanswered = False
            self.answer(**{"error": error} if error else {"done": True})

    def _latest(self) -> Settings:
        self._unanswered, self._unread = self._unread, False
        return Settings.model_validate_json(self._line)

    def _listen(self) -> None:
        # A buffered read would hold a lock that the interpreter needs in order to exit.
        line = b""
        while data := os.read(0, 1 << 16):
            if (line := line + data).endswith(b"\n"):
                self._line, self._unread, line = line, True, b""
                os.kill(os.getpid(), signal.SIGHUP)
        os._exit(1)


def run_child(service: str, serve: Callable[[Settings, Parent], None]) -> None:
    line = sys.stdin.buffer.readline()
    if not line:
        return
    if sys.platform == "linux":
        # This also reaches a child that is stopped, or stuck in native code.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    os.environ.pop("NOTIFY_SOCKET", None)  # Only the parent speaks to systemd.
    parent = Parent(line)
    settings = parent.read()
    configure_logs(f"{service} {settings.name or ''}".strip(), settings)
    try:
        serve(settings, parent)
    except LayawayError as error:
        parent.answer(error=str(error), code=error.code)
        sys.exit(1)
