"""What a step costs on this device: calibrated once, then learned from real steps."""

from collections.abc import Callable
from dataclasses import dataclass

from layaway.worker.backends.base import Chunk, Context

_PROMPT = 32
_ROWS = 4
_LEAST_SECONDS = 1e-7


@dataclass
class Speed:
    """In seconds. A row is a token whose output is wanted: a reply's next, or a drafted one."""

    step: float
    row: float
    prefill_token: float
    load: float = 0.0
    state_token_bytes: int = 0

    def predict(self, rows: int, prefill: int = 0) -> float:
        return self.step + rows * self.row + prefill * self.prefill_token

    def observe(self, rows: int, prefill: int, seconds: float) -> None:
        """Each cost takes the blame for an error in proportion to its share of the prediction.

        Costs stay positive, and one that no step exercises keeps its calibrated value.
        """
        predicted = self.predict(rows, prefill)
        rate = min(0.5, max(0.05, predicted))  # A long step is more evidence than a short one.
        blame = rate * (min(seconds / predicted, 6) - 1) / predicted
        self.step = max(_LEAST_SECONDS, self.step * (1 + blame * self.step))
        self.row = max(_LEAST_SECONDS, self.row * (1 + blame * rows * self.row))
        self.prefill_token = max(
            _LEAST_SECONDS, self.prefill_token * (1 + blame * prefill * self.prefill_token)
        )


def calibrate(context: Context, encoder: bool, clock: Callable[[], float]) -> Speed:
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
    step, row, token = (max(cost, _LEAST_SECONDS) for cost in (one - row, row, prefill_token))
    return Speed(step, row, token)
