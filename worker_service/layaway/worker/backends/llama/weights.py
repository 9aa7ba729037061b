"""A GGUF opened by llama.cpp."""

import ctypes
import os
import weakref
from collections.abc import Sequence
from pathlib import Path
from zlib import crc32

from layaway.worker import libllama
from layaway.worker.backends.llama.fitting import Offload
from layaway.worker.libllama import lib
from layaway.worker.models.model_file import EXPERTS

_NOTHING = Offload()


class _Override(ctypes.Structure):
    """Sends the tensors whose names match a pattern to a kind of buffer."""

    _fields_ = (("pattern", ctypes.c_char_p), ("buffer_type", ctypes.c_void_p))


class Weights:
    """Freed by `close`, or with the last reference.

    `repack` lets the CPU copy quantized weights into a layout that it computes faster with. A `dry`
    load reads no weights and allocates nothing for them.
    """

    def __init__(
        self,
        path: Path,
        *,
        devices: Sequence[int] = (),
        offload: Offload = _NOTHING,
        mlock: bool = False,
        repack: bool = True,
        vocabulary_only: bool = False,
        dry: bool = False,
    ) -> None:
        libllama.start()
        params = lib.llama_model_default_params()
        # A null pointer would mean every GPU. An empty null-terminated list means none.
        self._devices = (ctypes.c_void_p * (len(devices) + 1))(*devices)
        params.devices = ctypes.addressof(self._devices)
        params.n_gpu_layers = offload.layers
        if offload.split:
            self._split = (ctypes.c_float * lib.llama_max_devices())(*offload.split)
            params.tensor_split = self._split
        if offload.cpu_experts:
            pattern = rf"^blk\.({'|'.join(map(str, offload.cpu_experts))})\.{EXPERTS}"
            override = _Override(pattern.encode(), libllama.cpu_buffer_type())
            self._overrides = (_Override * 2)(override)  # The second is null, and ends the list.
            params.tensor_buft_overrides = ctypes.addressof(self._overrides)
        # A real load maps what stays on the CPU. A dry one would choose pinned buffers for it,
        # and CUDA's are the first card's, which it would then open, whatever the worker's card.
        params.no_host = dry
        params.use_extra_bufts = repack and not dry
        params.vocab_only = vocabulary_only
        params.no_alloc = dry
        if dry:
            params.load_mode = lib.LLAMA_LOAD_MODE_NONE
        elif mlock:
            params.load_mode = lib.LLAMA_LOAD_MODE_MMAP_MLOCK
        libllama.take_errors()
        self.handle = lib.llama_model_load_from_file(os.fsencode(path), params)
        if not self.handle:
            raise libllama.failure(f"llama.cpp can't load {path}")
        self.close = weakref.finalize(self, lib.llama_model_free, self.handle)
        self.close.atexit = False

    def shape(self) -> str:
        """What all quantizations of a model have in common, and few other models do.

        Publishers edit a model's special and padding tokens, so only a sample of the others counts.
        """
        architecture = self.metadata("general.architecture")
        # Some conversions keep the layers for multi-token prediction, and others drop them.
        layers = int(self.metadata(f"{architecture}.block_count") or 0)
        layers -= int(self.metadata(f"{architecture}.nextn_predict_layers") or 0)
        width = self.metadata(f"{architecture}.embedding_length")
        vocabulary = lib.llama_model_get_vocab(self.handle)
        size = lib.llama_vocab_n_tokens(vocabulary)
        sample = range(size // 10, size * 9 // 10, 1 + size // 1000)
        texts = b"\0".join(lib.llama_vocab_get_text(vocabulary, token) for token in sample)
        return f"{architecture}, {layers} layers of {width}, {size} tokens #{crc32(texts):08x}"

    def metadata(self, key: str) -> str | None:
        """A short value, as text."""
        buffer = ctypes.create_string_buffer(256)
        found = lib.llama_model_meta_val_str(self.handle, key.encode(), buffer, len(buffer)) >= 0
        return buffer.value.decode(errors="replace") if found else None

    @property
    def window(self) -> int:
        """How many tokens its sliding-window layers see. 0 without any, or `vocabulary_only`."""
        return int(lib.llama_model_n_swa(self.handle))

    @property
    def recurrent(self) -> bool:
        return bool(
            lib.llama_model_is_recurrent(self.handle) or lib.llama_model_is_hybrid(self.handle)
        )
