"""The jobs that generate nothing: log probabilities, embeddings and a reranker's scores."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from layaway.worker.backends.base import Geometry, Pooling, Rows
from layaway.worker.backends.pooling import PooledInput
from layaway.worker.engine.job import EngineJob
from layaway.worker.sampling.logprobs import Logprob, logprob


class LogprobsJob(EngineJob):
    def __init__(self, tokens: Sequence[int], alternatives: int = 0) -> None:
        super().__init__(tokens[:-1], outputs_from=0)
        self._targets = tokens[1:]
        self._alternatives = alternatives
        self.logprobs: list[Logprob] = []

    def consume(self, rows: Rows, draft: Sequence[int]) -> int:
        for row in rows:
            self.logprobs.append(logprob(row, self._targets[self.outputs_from], self._alternatives))
            self.outputs_from += 1
        return 0


class PoolingJob(EngineJob):
    """As many whole inputs as share one step of a `PoolingContext`."""

    def __init__(self, inputs: Sequence[PooledInput]) -> None:
        tokens = [token for each in inputs for token in each.tokens]
        super().__init__(tokens, outputs_from=len(tokens))
        self.inputs = inputs
        self.pooled: Rows = np.empty((0, 0), np.float32)


def packed(inputs: Iterable[PooledInput], geometry: Geometry) -> Iterator[PoolingJob]:
    """Fills each step with inputs, in their order."""
    most = min(geometry.batch, geometry.cells)
    group: list[PooledInput] = []
    tokens = 0
    for each in inputs:
        if tokens + len(each.tokens) > most or len(group) == geometry.sequences:
            yield PoolingJob(group)
            group, tokens = [], 0
        group.append(each)
        tokens += len(each.tokens)
    yield PoolingJob(group)


class EmbeddingJob(EngineJob):
    """One input to a model that has a KV cache, and so can read it in parts."""

    embeds = True

    def __init__(self, tokens: Sequence[int], pooling: Pooling) -> None:
        super().__init__(tokens, outputs_from=0)
        self._pooling = pooling
        self._pooled = np.zeros(1)

    @property
    def pooled(self) -> Rows:
        """One row, as `PoolingJob` has for each of its inputs. A mean is left as a sum."""
        return self._pooled[np.newaxis].astype(np.float32)

    def consume(self, rows: Rows, draft: Sequence[int]) -> int:
        if self._pooling is Pooling.MEAN:
            self._pooled = self._pooled + rows.sum(axis=0, dtype=np.float64)
        elif self._pooling is Pooling.LAST:
            self._pooled = rows[-1].astype(np.float64)
        elif self.outputs_from == 0:
            self._pooled = rows[0].astype(np.float64)
        self.outputs_from += len(rows)
        return 0
