"""Makes glibc give back the memory of large requests."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGE_BYTES = 4 << 20
"""Above a row of logits in 64 bits, so that sampling reuses its memory from token to token."""


def return_large_blocks() -> None:
    """By default, freeing a large block raises both thresholds, up to 64 MiB for each thread."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, _LARGE_BYTES)
        libc.mallopt(_M_TRIM_THRESHOLD, _LARGE_BYTES)
