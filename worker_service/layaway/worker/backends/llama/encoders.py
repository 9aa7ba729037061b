"""Models that read each input whole, and give one vector or one score for it."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np

from layaway.shared.errors import LayawayError
from layaway.worker import libllama
from layaway.worker.backends.base import Chunk, Pooling, Rows
from layaway.worker.backends.llama.context import POOLING_TYPES, LlamaContext
from layaway.worker.backends.llama.weights import Weights
from layaway.worker.backends.pooling import PooledInput
from layaway.worker.libllama import lib
from layaway.worker.models import ModelFile

_DECLARED = {str(number): pooling for pooling, number in POOLING_TYPES.items()}
_CLASSIFIER_TENSORS = {"cls.weight", "cls.output.weight"}
_PROBE_TOKENS = 32


def find_pooling(file: ModelFile, header: Weights) -> tuple[Pooling, bool]:
    """How the model pools its outputs, and whether it is an encoder, which generates nothing."""
    declared = _DECLARED.get(header.metadata(f"{file.architecture}.pooling_type") or "")
    if header.metadata(f"{file.architecture}.attention.causal") == "false":
        return declared or (Pooling.RANK if _has_classifier(file) else Pooling.MEAN), True
    if declared is None:
        return Pooling.MEAN, False
    return declared, declared is Pooling.RANK or not _has_memory(file)


def _has_classifier(file: ModelFile) -> bool:
    """llama.cpp's converter declares no pooling for a BERT reranker."""
    from layaway.worker.models.header import read_header

    return any(tensor.name in _CLASSIFIER_TENSORS for tensor in read_header(file.path).tensors)


def _has_memory(file: ModelFile) -> bool:
    """No key says that EmbeddingGemma is an encoder, but llama.cpp gives it no KV cache."""
    weights, params = Weights(file.path, dry=True), lib.llama_context_default_params()
    params.n_ctx = params.n_batch = params.n_ubatch = _PROBE_TOKENS
    params.embeddings = True
    if not (context := lib.llama_init_from_model(weights.handle, params)):
        raise libllama.failure("llama.cpp can't make a context")
    memory = lib.llama_get_memory(context)
    lib.llama_free(context)
    weights.close()
    return bool(memory)


class LlamaPoolingContext(LlamaContext):
    """Each input of a step is a sequence of its own, which llama.cpp pools."""

    def __init__(self, file: ModelFile, weights: Weights, *arguments: Any, **options: Any) -> None:
        super().__init__(weights, *arguments, **options)
        self._segments = None
        if options["pooling"] is Pooling.RANK:
            from layaway.worker.backends.llama.segments import SegmentEmbeddings

            width = lib.llama_model_n_embd_inp(weights.handle)
            self._segments = SegmentEmbeddings.read(file.path, width)
            self._width = lib.llama_model_n_cls_out(weights.handle)

    def embed(self, chunk: Chunk) -> Rows:
        return self.pool([PooledInput(chunk.tokens)])

    def pool(self, inputs: Sequence[PooledInput]) -> Rows:
        chunks = [Chunk(at, 0, each.tokens, len(each.tokens)) for at, each in enumerate(inputs)]
        rows = self._segments.rows(inputs) if self._segments else None
        self._decode(self._batch.fill(chunks, rows), embedding=True)
        pooled = np.stack([self._pooled(sequence) for sequence in range(len(inputs))])
        if self._memory:
            lib.llama_memory_clear(self._memory, False)
        return pooled

    def _pooled(self, sequence: int) -> Rows:
        if not (values := lib.llama_get_embeddings_seq(self._handle, sequence)):
            raise LayawayError(f"llama.cpp returned no output: {libllama.take_errors()}")
        return np.frombuffer(ctypes.string_at(values, 4 * self._width), np.float32)
