"""Tells systemd when a service of `Type=notify` is ready, and when it stops."""

import os
import socket
from contextlib import suppress


def notify_systemd(state: str) -> None:
    """Sends one assignment of sd_notify(3), such as `READY=1`. Without systemd it does nothing."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.sendto(state.encode(), "\0" + address[1:] if address[0] == "@" else address)
