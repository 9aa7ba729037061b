"""A TCP proxy on loopback whose connections share one slow link in each direction."""

import socket
import threading
import time
from contextlib import suppress

_PACKET = 8192


class SlowLink:
    """Connections take turns, a packet each, as they do behind a router with a fair queue."""

    def __init__(self, port, bytes_per_second, listen_on=("127.0.0.1", 0)):
        self._target, self._rate = ("127.0.0.1", port), bytes_per_second
        self._listener = socket.create_server(listen_on)
        self.address = "{}:{}".format(*self._listener.getsockname())
        self._sockets = []
        self._is_cut = False
        self._free_at = {"up": 0.0, "down": 0.0}
        self._lock = threading.Lock()

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._sockets.append(self._listener)
        self.cut()

    @property
    def used(self):
        return bool(self._sockets)

    def cut(self):
        """Ends its connections, and each new one until `mend`."""
        self._is_cut = True
        for each in self._sockets:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()

    def mend(self):
        self._is_cut = False

    def _accept(self):
        with suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                if self._is_cut:
                    near.close()
                    continue
                far = socket.create_connection(self._target)
                self._sockets += [near, far]
                for ends in ((near, far, "up"), (far, near, "down")):
                    threading.Thread(target=self._carry, args=ends, daemon=True).start()

    def _carry(self, source, target, direction):
        with suppress(OSError):
            while packet := source.recv(_PACKET):
                with self._lock:
                    start = max(self._free_at[direction], time.monotonic())
                    arrival = self._free_at[direction] = start + len(packet) / self._rate
                time.sleep(max(0, arrival - time.monotonic()))
                target.sendall(packet)
            target.shutdown(socket.SHUT_WR)
