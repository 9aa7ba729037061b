"""A model's projector, run by llama.cpp's mtmd library."""

import ctypes
import functools
import itertools
import os
import threading
import weakref
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from greenlet import getcurrent, greenlet
from numpy.typing import NDArray

from layaway.shared.errors import Aborted, InvalidArgument, Unavailable, Unimplemented
from layaway.worker import libllama
from layaway.worker.backends.base import Rows
from layaway.worker.backends.llama.weights import Weights
from layaway.worker.devices import Device
from layaway.worker.libllama import lib
from layaway.worker.models import ModelFile

_OPERATIONS_BETWEEN_PAUSES = 6
_LARGE_SIDE = 4096


@functools.cache
def libmtmd() -> Any:
    """The binding, or None if llama.cpp was built without the library."""
    try:
        from llama_cpp import mtmd_cpp
    except (OSError, RuntimeError):
        return None
    mtmd_cpp.mtmd_helper_log_set(libllama.log_callback, None)
    return mtmd_cpp


class _Chunks:
    """What mtmd makes of one image. Without pixels it has only the shapes, which is quick."""

    def __init__(self, projector: int, width: int, height: int, pixels: Any = None) -> None:
        mtmd = libmtmd()
        handle = mtmd.mtmd_input_chunks_init()
        weakref.finalize(self, mtmd.mtmd_input_chunks_free, handle).atexit = False
        marker = mtmd.mtmd_default_marker()
        text = mtmd.mtmd_input_text(marker, len(marker), False, True)
        bitmap = ctypes.c_void_p(mtmd.mtmd_bitmap_init(width, height, pixels))
        failed = mtmd.mtmd_tokenize(projector, handle, text, ctypes.byref(bitmap), 1)
        mtmd.mtmd_bitmap_free(bitmap)
        if failed:
            raise InvalidArgument(
                f"the model can't take an image of {width} by {height}: {libllama.take_errors()}"
            )
        count = mtmd.mtmd_input_chunks_size(handle)
        self._handles = [mtmd.mtmd_input_chunks_get(handle, index) for index in range(count)]
        self._causal = not mtmd.mtmd_decode_use_non_causal(projector, None)

    def __iter__(self) -> Iterator["int | MtmdTile"]:
        mtmd, count = libmtmd(), ctypes.c_size_t()
        for handle in self._handles:
            if mtmd.mtmd_input_chunk_get_type(handle) == mtmd.MTMD_INPUT_CHUNK_TYPE_TEXT:
                tokens = mtmd.mtmd_input_chunk_get_tokens_text(handle, count)[: count.value]
                yield from (token for token in tokens if token != lib.LLAMA_TOKEN_NULL)
            else:
                yield MtmdTile(handle, self._causal, self)

    def tiles(self) -> list["MtmdTile"]:
        return [part for part in self if isinstance(part, MtmdTile)]


class MtmdTile:
    def __init__(self, handle: int, causal: bool, owner: _Chunks) -> None:
        self.handle = handle
        self.causal = causal
        self.tokens: int = libmtmd().mtmd_input_chunk_get_n_tokens(handle)
        self.span: int = libmtmd().mtmd_input_chunk_get_n_pos(handle)
        """The positions that it takes. With M-RoPE they are fewer than its tokens."""
        self._owner = owner

    def positions(self, first: int) -> NDArray[np.int32]:
        """Four rows, of which a model without M-RoPE reads the first. A column is a token."""
        mtmd = libmtmd()
        found = (mtmd.mtmd_decoder_pos * self.tokens)()
        image = mtmd.mtmd_input_chunk_get_tokens_image(self.handle)
        mtmd.mtmd_helper_image_get_decoder_pos(image, first, found)
        time, column, row, fourth = np.frombuffer(found, np.int32).reshape(-1, 4).T
        return np.stack([time, row, column, fourth])


class Projector:
    """An `ImageEncoder`. Its weights are loaded for the first image, so text never waits for them.

    mtmd encodes a tile in one call, which on a CPU takes seconds. So that call runs in a greenlet,
    which ggml's callback suspends between operations. A second thread would do as well, but it
    would get a second set of OpenMP threads, and the two sets would slow each other down.
    """

    def __init__(
        self, file: ModelFile, weights: Weights, device: Device, threads: int, batch: int
    ) -> None:
        self.fingerprint = file.fingerprint
        self._file = file
        self._weights = weights
        self._batch = batch
        self._width: int = lib.llama_model_n_embd_inp(weights.handle)
        self._handle = 0
        self._closed = False
        self._lock = threading.Lock()
        self._operations = itertools.count(1)
        self._params = params = libmtmd().mtmd_context_params_default()
        params.use_gpu, params.n_threads = not device.is_cpu, threads
        params.device = None if device.is_cpu else device.handles[0]
        params.print_timings = params.warmup = False
        if device.is_cpu:
            params.cb_eval = lib.ggml_backend_sched_eval_callback(self._between_operations)

    def lay_out(self, width: int, height: int) -> Sequence[int | MtmdTile]:
        with self._loaded() as handle:
            chunks = _Chunks(handle, width, height)
        if self._exceeds_batch(chunks):
            needed = max(tile.tokens for tile in chunks.tiles())
            raise Unimplemented(f"to read images, this model needs a batch of {needed} or more")
        return list(chunks)

    def prepare(self, pixels: NDArray[np.uint8]) -> Sequence[object]:
        height, width, _ = pixels.shape
        data = pixels.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
        with self._loaded() as handle:
            return _Chunks(handle, width, height, data).tiles()

    def encode(self, prepared: object) -> Generator[None, None, Rows]:
        assert isinstance(prepared, MtmdTile)
        mtmd = libmtmd()
        call = greenlet(mtmd.mtmd_encode_chunk)
        failed = call.switch(self._handle, prepared.handle)
        try:
            while not call.dead:
                yield
                failed = call.switch(True)
        finally:
            while not call.dead:  # Told to stop, ggml skips the remaining operations.
                call.switch(False)
        if failed:
            raise Aborted(f"llama.cpp failed to encode an image: {libllama.take_errors()}")
        shape = (prepared.tokens, self._width)
        return np.array(np.ctypeslib.as_array(mtmd.mtmd_get_output_embd(self._handle), shape))

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._free()

    def _between_operations(self, tensor: int, asking: bool, _: int) -> bool:
        """ggml asks whether to stop after an operation, and calls again once it has stopped."""
        if asking:
            return next(self._operations) % _OPERATIONS_BETWEEN_PAUSES == 0
        caller = getcurrent().parent
        return caller is None or bool(caller.switch())

    @contextmanager
    def _loaded(self) -> Iterator[int]:
        """mtmd reads the model's vocabulary, so `close` waits for whoever is in this block."""
        with self._lock:
            if self._closed:
                raise Unavailable("the model was deactivated")
            if not self._handle:
                self._load()
                if self._exceeds_batch(_Chunks(self._handle, _LARGE_SIDE, _LARGE_SIDE)):
                    self._free()
                    self._params.image_max_tokens = self._batch
                    self._load()
            yield self._handle

    def _exceeds_batch(self, chunks: _Chunks) -> bool:
        return any(not tile.causal and tile.tokens > self._batch for tile in chunks.tiles())

    def _load(self) -> None:
        libllama.take_errors()
        path = os.fsencode(self._file.path)
        self._handle = libmtmd().mtmd_init_from_file(path, self._weights.handle, self._params)
        if not self._handle:
            raise Unimplemented(
                f"llama.cpp can't load the model's projector: {libllama.take_errors()}"
            )

    def _free(self) -> None:
        if self._handle:
            libmtmd().mtmd_free(self._handle)
        self._handle = 0
