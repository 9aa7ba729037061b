"""Joins listening sockets from another network namespace to the same ports in this one.

The arguments are the sockets' file descriptors. It ends when its standard input closes.
"""

import socket
import sys
import threading
from contextlib import suppress


def _in_background(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def _carry(source, target):
    with suppress(OSError):
        while data := source.recv(1 << 16):
            target.sendall(data)
    with suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)


def _join(outer):
    with outer, suppress(OSError), socket.create_connection(outer.getsockname()) as inner:
        for each in (outer, inner):
            each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        back = _in_background(_carry, inner, outer)
        _carry(outer, inner)
        back.join()


def _accept(listener):
    while True:
        _in_background(_join, listener.accept()[0])


if __name__ == "__main__":
    for descriptor in sys.argv[1:]:
        _in_background(_accept, socket.socket(fileno=int(descriptor)))
    sys.stdin.read()
