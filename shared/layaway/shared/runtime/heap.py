"""Makes glibc give freed memory back, so that a server shrinks again after large requests."""

import asyncio
import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGE_BYTES = 4 << 20
"""Above a row of logits in 64 bits, so that sampling reuses its memory from token to token."""
_TRIM_SECONDS = 1


async def return_freed_memory() -> None:
    """Runs until it is cancelled."""
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    # Left alone, these rise as large blocks are freed, until each thread may keep 64 MiB.
    libc.mallopt(_M_MMAP_THRESHOLD, _LARGE_BYTES)
    libc.mallopt(_M_TRIM_THRESHOLD, _LARGE_BYTES)
    while True:
        await asyncio.sleep(_TRIM_SECONDS)
        libc.malloc_trim(0)  # Only this returns free pages that lie between used ones.
