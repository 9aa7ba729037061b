"""Tells a BERT reranker which of its tokens are the document's."""

from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np
from gguf import GGMLQuantizationType, dequantize
from numpy.typing import NDArray

from layaway.worker.backends.base import Rows
from layaway.worker.backends.pooling import PooledInput
from layaway.worker.models.header import read_header

_TOKENS, _SEGMENTS = "token_embd.weight", "token_types.weight"


class SegmentEmbeddings:
    """BERT adds one vector to the query's tokens and another to the document's.

    llama.cpp adds the first to all. So we look the tokens up ourselves, add the difference to the
    document's, and give llama.cpp those rows in place of ids.
    """

    @classmethod
    def read(cls, path: Path, width: int) -> Self | None:
        """None for a model that has no second segment."""
        header, tables = read_header(path), {}
        for tensor in header.tensors:
            if tensor.name in (_TOKENS, _SEGMENTS):
                start = header.data_start + tensor.offset
                stored = np.memmap(path, np.uint8, "r", start, tensor.size_bytes)
                rows = stored.reshape(tensor.elements // width, -1)
                tables[tensor.name] = _Table(rows, GGMLQuantizationType(tensor.ggml_type))
        if len(tables) < 2 or len(tables[_SEGMENTS].stored) < 2:
            return None
        return cls(tables[_TOKENS], tables[_SEGMENTS])

    def __init__(self, tokens: "_Table", segments: "_Table") -> None:
        self._tokens = tokens
        query, document = segments.rows([0, 1])
        self._difference = document - query

    def rows(self, inputs: Sequence[PooledInput]) -> Rows:
        rows = self._tokens.rows([token for each in inputs for token in each.tokens])
        start = 0
        for each in inputs:
            rows[start + each.document_start : start + len(each.tokens)] += self._difference
            start += len(each.tokens)
        return rows


class _Table:
    def __init__(self, stored: NDArray[np.uint8], kind: GGMLQuantizationType) -> None:
        self.stored = stored
        self._kind = kind

    def rows(self, numbers: list[int]) -> Rows:
        return np.array(dequantize(self.stored[numbers], self._kind), np.float32)
