"""A llama.cpp context: one unified KV cache, and the batch that feeds it."""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from layaway.shared.errors import LayawayError
from layaway.shared.settings.models import ModelSettings
from layaway.worker import libllama
from layaway.worker.backends.base import Buffer, Chunk, Fit, Geometry, Pooling, Rows
from layaway.worker.backends.llama.free_cores import FreeCores
from layaway.worker.backends.llama.weights import Weights
from layaway.worker.devices import Device
from layaway.worker.libllama import lib

_GGML_TYPES = {"f32": 0, "f16": 1, "q4_0": 2, "q8_0": 8, "bf16": 30}
_FLASH_ATTENTION = {
    "auto": lib.LLAMA_FLASH_ATTN_TYPE_AUTO,
    False: lib.LLAMA_FLASH_ATTN_TYPE_DISABLED,
    True: lib.LLAMA_FLASH_ATTN_TYPE_ENABLED,
}
POOLING_TYPES = {
    Pooling.MEAN: lib.LLAMA_POOLING_TYPE_MEAN,
    Pooling.FIRST: lib.LLAMA_POOLING_TYPE_CLS,
    Pooling.LAST: lib.LLAMA_POOLING_TYPE_LAST,
    Pooling.RANK: lib.LLAMA_POOLING_TYPE_RANK,
}
_WHOLE, _PARTIAL = 0, lib.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
_PADDING_CELLS = 256
_BYTES = ctypes.POINTER(ctypes.c_uint8)
_NO_BUFFER = np.empty(0, np.uint8)


def window_cells(window: int, sequences: int, batch: int) -> int:
    """What llama.cpp gives its sliding-window layers, unless the whole pool is smaller."""
    cells = window * sequences + batch if window else 0
    return cells + -cells % _PADDING_CELLS


def context_params(
    geometry: Geometry,
    settings: ModelSettings,
    device: Device,
    *,
    window: int,
    pooling: Pooling | None,
) -> Any:
    """`pooling` is for an encoder. Any other model's hidden states are pooled by the engine."""
    params = lib.llama_context_default_params()
    params.n_ctx = max(geometry.cells, window_cells(window, geometry.sequences, geometry.batch))
    params.n_batch = params.n_ubatch = geometry.batch
    params.n_seq_max = geometry.sequences
    params.n_outputs_max = geometry.outputs
    threads = min(settings.threads or device.threads, device.threads)
    params.n_threads = params.n_threads_batch = threads
    params.type_k = _GGML_TYPES[settings.kv_type_k]
    params.type_v = _GGML_TYPES[settings.kv_type_v]
    params.flash_attn_type = _FLASH_ATTENTION[settings.flash_attention]
    # Only a unified cache shares a prefix without copying it; a split one aborts on trying.
    params.kv_unified = True
    params.swa_full = False
    params.offload_kqv = params.op_offload = not device.is_cpu
    params.embeddings = pooling is not None
    params.pooling_type = POOLING_TYPES[pooling] if pooling else lib.LLAMA_POOLING_TYPE_NONE
    return params


class LlamaContext:
    """It has checkpoints and can be resized; the geometry says whether the engine uses either.

    llama.cpp reuses a cell that has left its window only if no other sequence holds it. So each
    sequence gets its own copy of its window, and there is always room for all the windows.

    `read_fit` tells what went where, given llama.cpp's context and its cells.
    """

    def __init__(
        self,
        weights: Weights,
        geometry: Geometry,
        settings: ModelSettings,
        device: Device,
        *,
        window: int,
        pooling: Pooling | None,
        host_cell_bytes: int,
        read_fit: Callable[[int, int], Fit],
        on_close: Callable[[], None],
    ) -> None:
        self._params = context_params(geometry, settings, device, window=window, pooling=pooling)
        self._free_cores = None if device.is_cpu else FreeCores(self._params.n_threads)
        self._host_cell_bytes = host_cell_bytes
        self._read_fit = read_fit
        self.geometry = geometry
        self._weights = weights
        self._device = device
        self._on_close = on_close
        self._recurrent = weights.recurrent
        self._window = window
        self._chunked = weights.metadata("general.architecture") == "llama4"
        if not self._create(geometry.cells):
            raise libllama.failure("llama.cpp can't make a context")
        self.geometry = replace(geometry, fit=read_fit(self._handle, geometry.cells))
        self._logits: int = lib.llama_vocab_n_tokens(lib.llama_model_get_vocab(weights.handle))
        self._width: int = lib.llama_model_n_embd_out(weights.handle)
        self._batch = _Batch(geometry.batch)

    def decode(self, chunks: Sequence[Chunk]) -> Rows:
        self._run(chunks, embedding=False)
        return self._rows(lib.llama_get_logits, sum(c.outputs for c in chunks), self._logits)

    def embed(self, chunk: Chunk) -> Rows:
        count = len(chunk.tokens)
        self._run([Chunk(chunk.sequence, chunk.start, chunk.tokens, count)], embedding=True)
        return self._rows(lib.llama_get_embeddings, count, self._width)[count - chunk.outputs :]

    def trim(self, sequence: int, length: int) -> bool:
        if not self._memory:
            return length == 0
        if length and length < self.shortest_prefix(sequence):
            return False
        return self._cut(sequence, length)

    def copy(self, source: int, target: int, length: int) -> bool:
        if length < self.shortest_prefix(source):
            return False
        self._copy_whole(source, target)
        copied = self._cut(target, length)
        if copied and self._window:
            return self.branch(target, target, self.checkpoint(target), length)
        return self._or_empty(target, copied)

    def save(self, sequence: int) -> memoryview:
        return self.save_into(sequence, _NO_BUFFER)

    def save_into(self, sequence: int, buffer: Buffer) -> memoryview:
        return self._get_state(sequence, _WHOLE, buffer)

    def restore(self, sequence: int, payload: bytes | memoryview, length: int) -> bool:
        restored = self._set_state(sequence, payload) > 0 and self._length(sequence) == length
        return self._or_empty(sequence, restored)

    def shortest_prefix(self, sequence: int) -> int:
        if self._recurrent:
            return self._length(sequence)
        oldest: int = lib.llama_memory_seq_pos_min(self._memory, sequence) if self._window else 0
        if oldest <= 0:
            return 0
        # A token sees the `window - 1` before it, or with chunks, those in its own chunk.
        return oldest + -oldest % self._window if self._chunked else oldest + self._window - 1

    def checkpoint(self, sequence: int) -> memoryview:
        return self._get_state(sequence, _PARTIAL)

    def branch(self, source: int, target: int, checkpoint: bytes | memoryview, length: int) -> bool:
        if source != target:
            self._copy_whole(source, target)
        branched = self._set_state(target, checkpoint, _PARTIAL) > 0 and self._cut(target, length)
        return self._or_empty(target, branched)

    def resize(self, cells: int) -> bool:
        """llama.cpp can't resize a cache, so its contents wait in host memory for a new one."""
        before = self.geometry
        held = any(map(self._length, range(before.sequences)))
        state = np.empty(lib.llama_state_get_size(self._handle) if held else 0, np.uint8)
        if not self._has_room(cells - before.cells, len(state)):
            return False
        # Unlike one sequence's state, the whole context's keeps shared prefixes shared.
        data = state.ctypes.data_as(_BYTES)
        size = lib.llama_state_get_data(self._handle, data, len(state)) if held else 0
        lib.llama_free(self._handle)
        resized = self._create(cells)
        usable = resized or self._create(before.cells)
        if not usable or (held and not lib.llama_state_set_data(self._handle, data, size)):
            raise LayawayError(f"llama.cpp lost its cache in a resize: {libllama.take_errors()}")
        if resized:
            held_bytes = before.device_bytes + (cells - before.cells) * before.cell_bytes
            fit = self._read_fit(self._handle, cells)
            self.geometry = replace(before, cells=cells, device_bytes=held_bytes, fit=fit)
        return resized

    def verify(self) -> None:
        """llama.cpp has no guards to check."""

    def close(self) -> None:
        if self._handle:
            lib.llama_free(self._handle)
        self._batch.free()
        self._on_close()

    def _has_room(self, added_cells: int, copy_bytes: int) -> bool:
        added = added_cells * self.geometry.cell_bytes
        if self._device.is_cpu:
            return added <= 0 or added + copy_bytes <= self._device.free_bytes()
        in_host = copy_bytes + added_cells * self._host_cell_bytes
        return added <= self._device.free_bytes() and in_host <= Device().free_bytes()

    def _create(self, cells: int) -> bool:
        windows = window_cells(self._window, self.geometry.sequences, self.geometry.batch)
        self._params.n_ctx = max(cells, windows)
        libllama.take_errors()
        self._handle = lib.llama_init_from_model(self._weights.handle, self._params)
        self._memory = self._handle and lib.llama_get_memory(self._handle)
        self._embedding: bool = self._params.embeddings
        return bool(self._handle)

    def _length(self, sequence: int) -> int:
        return int(lib.llama_memory_seq_pos_max(self._memory, sequence)) + 1

    def _position(self, sequence: int, length: int) -> int:
        """The position of the token that follows the first `length`."""
        return length

    def _cut(self, sequence: int, length: int) -> bool:
        first = self._position(sequence, length) or -1
        removed = lib.llama_memory_seq_rm(self._memory, sequence, first, -1)
        return length == 0 or (removed and self._length(sequence) == length)

    def _copy_whole(self, source: int, target: int) -> None:
        """Several kinds of memory abort on a copy with a range."""
        lib.llama_memory_seq_cp(self._memory, source, target, -1, -1)

    def _or_empty(self, sequence: int, succeeded: bool) -> bool:
        if not succeeded:
            self._cut(sequence, 0)
        return succeeded

    def _get_state(self, sequence: int, flags: int, buffer: Buffer = _NO_BUFFER) -> memoryview:
        needed = lib.llama_state_seq_get_size_ext(self._handle, sequence, flags)
        state = buffer if needed <= len(buffer) else np.empty(needed, np.uint8)
        size = lib.llama_state_seq_get_data_ext(
            self._handle, state.ctypes.data_as(_BYTES), len(state), sequence, flags
        )
        return state[:size].data

    def _set_state(self, sequence: int, payload: bytes | memoryview, flags: int = _WHOLE) -> int:
        """Returns the number of bytes read, which is 0 on failure."""
        state = np.frombuffer(payload, np.uint8)
        read: int = lib.llama_state_seq_set_data_ext(
            self._handle, state.ctypes.data_as(_BYTES), len(state), sequence, flags
        )
        return read

    def _run(self, chunks: Sequence[Chunk], embedding: bool) -> None:
        self._decode(self._batch.fill(chunks), embedding)

    def _decode(self, batch: object, embedding: bool) -> None:
        if embedding != self._embedding:
            lib.llama_set_embeddings(self._handle, embedding)
            self._embedding = embedding
        if self._free_cores:
            threads = self._free_cores.count()
            lib.llama_set_n_threads(self._handle, threads, threads)
        if status := lib.llama_decode(self._handle, batch):
            raise LayawayError(f"llama.cpp failed to decode ({status}): {libllama.take_errors()}")

    def _rows(self, get: Callable[[object], object], count: int, width: int) -> Rows:
        if not count:
            # A GPU computes asynchronously, so wait for it, or the step's time would be wrong.
            lib.llama_synchronize(self._handle)
            return np.empty((0, width), np.float32)
        address = ctypes.cast(get(self._handle), ctypes.c_void_p).value  # type: ignore[arg-type]
        if not address:
            raise LayawayError(f"llama.cpp returned no output: {libllama.take_errors()}")
        values = (ctypes.c_float * (count * width)).from_address(address)
        return np.ndarray((count, width), np.float32, memoryview(values))


class _Batch:
    def __init__(self, size: int) -> None:
        self._batch = lib.llama_batch_init(size, 0, 1)
        self._tokens, self._positions = self._batch.token, self._batch.pos
        self._wanted = self._batch.logits
        self._sequences = [self._batch.seq_id[index] for index in range(size)]
        for index in range(size):
            self._batch.n_seq_id[index] = 1

    def fill(self, chunks: Sequence[Chunk], rows: Rows | None = None) -> Any:
        """With `rows`, which the caller must keep alive, the model reads them in place of ids."""
        index = 0
        for chunk in chunks:
            first_wanted = chunk.start + len(chunk.tokens) - chunk.outputs
            for position, token in enumerate(chunk.tokens, chunk.start):
                self._sequences[index][0] = chunk.sequence
                self._tokens[index] = token
                self._positions[index] = position
                self._wanted[index] = position >= first_wanted
                index += 1
        self._batch.n_tokens = index
        if rows is None:
            return self._batch
        batch = lib.llama_batch.from_buffer_copy(self._batch)
        batch.token, batch.embd = None, rows.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
        return batch

    def free(self) -> None:
        lib.llama_batch_free(self._batch)
