"""How much memory another process has allocated from glibc.

Its resident size also counts the free room between allocations, which varies by tens of megabytes.
"""

import ctypes
import os
import socket
import threading


class _Mallinfo2(ctypes.Structure):
    _names = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = [(name, ctypes.c_size_t) for name in _names.split()]


def _address(pid):
    return f"\0layaway-allocations-{pid}"


def report_allocations():
    """Call it in the process that is to be measured."""
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = _Mallinfo2
    listener = socket.create_server(_address(os.getpid()), family=socket.AF_UNIX)

    def answer():
        while True:
            with listener.accept()[0] as asker:
                totals = mallinfo2()
                asker.sendall(b"%d" % (totals.uordblks + totals.hblkhd))

    threading.Thread(target=answer, daemon=True).start()


def allocated_bytes(pid):
    with socket.socket(socket.AF_UNIX) as asker:
        asker.connect(_address(pid))
        return int(asker.recv(32))
