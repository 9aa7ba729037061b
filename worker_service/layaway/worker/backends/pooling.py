"""The optional parts of the backend interface for models that only embed or rerank."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from layaway.worker.backends.base import Context, Rows, Vocabulary


class PooledInput(NamedTuple):
    tokens: Sequence[int]
    document_start: int = 0
    """In a reranker's input, where the query's part ends."""


class PoolingContext(Context, Protocol):
    """Announced by `Geometry.pools`. It reads whole inputs, and keeps nothing of them."""

    def pool(self, inputs: Sequence[PooledInput]) -> Rows:
        """A row for each input: its vector, or a reranker's outputs, of which the first counts.

        There are at most `Geometry.sequences` inputs, with `Geometry.batch` tokens in all.
        """


class PairTokens(NamedTuple):
    """A query and a document, as a reranker reads them. Only `document` may be cut short."""

    opening: list[int]
    document: list[int]
    closing: list[int]


class PairVocabulary(Vocabulary, Protocol):
    """That of a model whose pooling is `Pooling.RANK`."""

    def tokenize_pair(self, query: str, document: str) -> PairTokens: ...
