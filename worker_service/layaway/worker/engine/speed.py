"""What a step costs on this device: calibrated once, then learned from real steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from layaway.worker.backends.base import Chunk, Context

_PROMPT = 32
_ROWS = 4
_MIN_SECONDS = 1e-7
_MIN_SHARE = 0.02
_NOISE = 0.3
"""The noise in one step's time, as a fraction of the mean."""
_DRIFT = 0.012
"""How much the mean moves from one step to the next, as a share of it."""
_SPLIT_DRIFT = 0.3
_OUTLIER = 6
_DOUBLING_CONTEXT = 2048
"""About the shortest context that doubles a token's cost, as it does for a small model on a CPU."""


class StepShape(NamedTuple):
    """What a step's time is linear in. A row is a token whose logits are needed."""

    rows: int
    prefill: int = 0
    row_context: float = 0
    """The contexts of the sequences that have rows, summed. A draft reads its context once."""
    prefill_context: float = 0
    """The number of tokens before each prompt token, summed."""

    @classmethod
    def of(cls, chunks: Sequence[Chunk]) -> "StepShape":
        rows = prefill = row_context = prefill_context = 0
        for chunk in chunks:
            count = len(chunk.tokens) - chunk.outputs
            rows, prefill = rows + chunk.outputs, prefill + count
            row_context += chunk.start + count if chunk.outputs else 0
            prefill_context += count * (chunk.start + count // 2)
        return cls(rows, prefill, row_context, prefill_context)


@dataclass
class SpeedModel:
    """A step's time in seconds: `step`, and a cost for each part of its `StepShape`."""

    step: float
    row: float
    prefill_token: float
    load: float = 0.0
    state_token_bytes: int = 0
    row_context: float = 0.0
    prefill_context: float = 0.0

    @property
    def costs(self) -> tuple[float, ...]:
        return self.step, self.row, self.prefill_token, self.row_context, self.prefill_context

    def predict(self, *shape: float) -> float:
        """Takes the fields of a `StepShape`, or the first few."""
        return sum(cost * count for cost, count in zip(self.costs, (1, *shape), strict=False))

    def guess_context_costs(self, kv_token_bytes: int, weight_bytes: int) -> None:
        """Calibration is too short to show them, so they start from the bytes that a step reads.

        That errs on the low side. A guess that was too high would keep away the long prompts that
        could correct it.
        """
        if not (self.row_context or self.prefill_context):
            share = kv_token_bytes / max(weight_bytes, 1)
            share = min(share, 1 / _DOUBLING_CONTEXT)
            self.row_context = share * self.predict(1)
            self.prefill_context = share * self.prefill_token

    def __post_init__(self) -> None:
        self._covariance = np.diag(self._scales() ** 2)

    def observe(self, shape: StepShape, seconds: float) -> None:
        """Updates the costs with a Kalman filter.

        Steps of a single shape can't tell the costs apart, so they scale all of them together. A
        few steps of another shape then correct the split.
        """
        costs, counts = np.array(self.costs), np.array([1, *shape], np.float64)
        predicted, scales = costs @ counts, self._scales()
        # Mostly a device slows down or speeds up as a whole.
        drift = np.outer(costs, costs) + np.diag((_SPLIT_DRIFT * scales) ** 2)
        covariance = self._covariance + _DRIFT**2 * drift
        leverage = covariance @ counts
        gain = leverage / (counts @ leverage + (_NOISE * predicted) ** 2)
        costs += gain * (min(seconds, _OUTLIER * predicted) - predicted)
        self._covariance = covariance - np.outer(gain, leverage)
        least = np.maximum(_MIN_SHARE * scales[:3], _MIN_SECONDS)
        self.step, self.row, self.prefill_token = np.maximum(costs[:3], least).tolist()
        self.row_context, self.prefill_context = np.maximum(costs[3:], 0).tolist()

    def _scales(self) -> NDArray[np.float64]:
        """The plausible size of each cost, which scales its uncertainty."""
        one, token = self.step + self.row, self.prefill_token
        return np.array([one, one / 2, token, one / _DOUBLING_CONTEXT, token / _DOUBLING_CONTEXT])


def calibrate(context: Context, encoder: bool, clock: Callable[[], float]) -> SpeedModel:
    """Times a few small steps on an empty context."""

    def seconds(count: int, outputs: int) -> float:
        chunk = Chunk(0, 0, [0] * count, outputs)
        began = clock()
        if encoder:
            context.embed(chunk)
        else:
            context.decode([chunk])
        elapsed = clock() - began
        context.trim(0, 0)
        return elapsed

    geometry = context.geometry
    prompt = min(_PROMPT, geometry.batch, geometry.cells)
    rows = min(_ROWS, geometry.outputs)
    # The first run of each shape also pages weights in, or compiles shaders.
    one = min(seconds(1, 1) for _ in range(3))
    several = min(seconds(rows, rows) for _ in range(2))
    long = min(seconds(prompt, 1) for _ in range(2))
    row = min(max((several - one) / max(rows - 1, 1), 0.02 * one), 0.9 * one)
    prefill_token = max(long - one, 0.1 * long) / max(prompt - 1, 1)
    step, row, token = (max(cost, _MIN_SECONDS) for cost in (one - row, row, prefill_token))
    return SpeedModel(step, row, token)
