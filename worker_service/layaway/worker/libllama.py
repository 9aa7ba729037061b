"""Initializes llama.cpp, captures its log, and lists its devices, which the binding can't."""

import ctypes
import functools
import logging
import os
import re
import threading
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import llama_cpp.llama_cpp

from layaway.shared.errors import FailedPrecondition

log = logging.getLogger(__name__)

lib: Any = llama_cpp.llama_cpp
"""The low-level binding. Its type annotations are too loose to check, so it is `Any`."""
_native: Any = lib._lib
"""libllama, through which the symbols of the ggml that it was linked with are found too."""

_ERROR = 4
_KINDS = {0: "cpu", 1: "gpu", 2: "igpu"}
_NO_MEMORY = re.compile(r"(failed|unable) to allocate|out ?of ?\w*memory|bad_alloc", re.IGNORECASE)


class _Errors(threading.local):
    """The last errors logged by each thread, since several may be loading at once."""

    def __init__(self) -> None:
        self.lines: deque[str] = deque(maxlen=3)


_errors = _Errors()


class AllocationFailed(FailedPrecondition):
    """llama.cpp didn't get the memory that it asked for. Something smaller may work."""


@dataclass(frozen=True)
class NativeDevice:
    """Reading `free_bytes` or `bus_id` makes a CUDA context, which keeps hundreds of MB there."""

    handle: int
    name: str
    description: str
    kind: str

    @property
    def free_bytes(self) -> int:
        return int(self._properties().free)

    @property
    def bus_id(self) -> str | None:
        bus_id: bytes | None = self._properties().bus_id
        return bus_id.decode() if bus_id else None

    def _properties(self) -> "_Properties":
        found = _Properties()
        _native.ggml_backend_dev_get_props(ctypes.c_void_p(self.handle), ctypes.byref(found))
        return found


class _Properties(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("description", ctypes.c_char_p),
        ("free", ctypes.c_size_t),
        ("total", ctypes.c_size_t),
        ("type", ctypes.c_int),
        ("bus_id", ctypes.c_char_p),
        ("capabilities", ctypes.c_bool * 64),  # More than ggml has flags.
    )


def _record(level: int, text: bytes, _: object) -> None:
    # A load logs thousands of lines.
    if level == _ERROR or log.isEnabledFor(logging.DEBUG):
        line = text.decode(errors="replace").strip()
        log.debug("%s", line)
        if level == _ERROR:
            _errors.lines.append(line)


log_callback = lib.llama_log_callback(_record)


@functools.cache
def start() -> None:
    lib.llama_log_set(log_callback, None)
    _native.ggml_backend_reg_count.restype = ctypes.c_size_t
    if not _native.ggml_backend_reg_count():
        # A portable build links no backend, and ggml wouldn't look for them beside libllama.
        _native.ggml_backend_load_all_from_path(bytes(Path(_native._name).parent))
    lib.llama_backend_init()


def binding_version() -> str:
    return llama_cpp.__version__


def take_errors() -> str:
    """Returns and clears llama.cpp's last logged errors, its only account of why a call failed."""
    text = "; ".join(_errors.lines)
    _errors.lines.clear()
    return text or "it gave no reason"


def failure(what: str) -> FailedPrecondition:
    """The error for a call that has just failed, with llama.cpp's reason."""
    reason = take_errors()
    kind = AllocationFailed if _NO_MEMORY.search(reason) else FailedPrecondition
    return kind(f"{what}: {reason}")


def native_devices() -> list[NativeDevice]:
    """CPU accelerators, such as BLAS, are left out."""
    start()
    _native.ggml_backend_dev_count.restype = ctypes.c_size_t
    _native.ggml_backend_dev_get.restype = ctypes.c_void_p
    _native.ggml_backend_dev_name.restype = ctypes.c_char_p
    _native.ggml_backend_dev_description.restype = ctypes.c_char_p
    devices = []
    for index in range(_native.ggml_backend_dev_count()):
        handle = _native.ggml_backend_dev_get(ctypes.c_size_t(index))
        device = ctypes.c_void_p(handle)
        if kind := _KINDS.get(_native.ggml_backend_dev_type(device)):
            name = _native.ggml_backend_dev_name(device).decode().lower()
            description = _native.ggml_backend_dev_description(device).decode(errors="replace")
            devices.append(NativeDevice(handle, name, description.strip(), kind))
    return devices


def cpu_buffer_type() -> int:
    _native.ggml_backend_cpu_buffer_type.restype = ctypes.c_void_p
    return int(_native.ggml_backend_cpu_buffer_type())


def reports_memory() -> bool:
    """Whether this build has `native/memory_breakdown.cpp`."""
    return hasattr(_native, "layaway_memory_breakdown")


def memory_breakdown(context: int, gpu: int | None) -> list[int]:
    """The bytes of weights, cache and compute buffers on a GPU, or with None, in host memory."""
    sizes = (ctypes.c_size_t * 3)()
    _native.layaway_memory_breakdown(ctypes.c_void_p(context), ctypes.c_void_p(gpu), sizes)
    return list(sizes)


def cpu_library() -> ctypes.CDLL:
    """The CPU backend in use. A portable build has one for each family of processors."""
    start()
    _native.ggml_backend_reg_by_name.restype = ctypes.c_void_p
    registration = ctypes.c_void_p(_native.ggml_backend_reg_by_name(b"CPU"))
    found = (ctypes.c_char_p * 4)()  # A Dl_info, which starts with the library's path.
    ctypes.CDLL(None).dladdr(registration, found)
    return ctypes.CDLL(os.fsdecode(found[0] or b""))


def kernel_simd() -> str | None:
    """The instruction set of Layaway's kernels. None if this build doesn't have them."""
    try:
        simd = ctypes.c_char_p.in_dll(cpu_library(), "layaway_kernels_simd").value
    except ValueError:
        return None
    return simd.decode() if simd else None
