"""How long replies are, learned for each model and class.

A reply that `max_tokens` cut says only that it would have been longer, so a plain mean would
drift towards the callers' limits. This keeps a survival curve instead: for each span of lengths,
how many tokens replies wrote in it, and how many of them ended there of their own accord.
"""

import math
from itertools import pairwise

from layaway.router.placement.facts import DEFAULT_EXPECTED_TOKENS

_SPANS = tuple(pairwise((0, *(2**power for power in range(2, 16)))))
_PRIOR_TOKENS = {"short": 16, "code": 256, "prose": 256, "long_doc": 192}
# The prior weighs as much as this many replies that cross each span.
_PRIOR_REPLIES = 1.0
# A reply's weight halves over about 140 later ones.
_DECAY = 0.995


class _Curve:
    def __init__(self, prior_tokens: int) -> None:
        self._prior_rate = 1 / prior_tokens
        self._written = [0.0] * len(_SPANS)
        self._ended = [0.0] * len(_SPANS)

    def learn(self, tokens: int, ended: bool) -> None:
        for index, (low, high) in enumerate(_SPANS):
            written = max(0, min(tokens, high) - low)
            self._written[index] = self._written[index] * _DECAY + written
            self._ended[index] = self._ended[index] * _DECAY + (ended and low < tokens <= high)

    def mean(self, limit: float) -> float:
        total, surviving = 0.0, 1.0
        for (low, high), written, ended in zip(_SPANS, self._written, self._ended, strict=True):
            if low >= limit:
                break
            prior = _PRIOR_REPLIES * (high - low)
            rate = (ended + prior * self._prior_rate) / (written + prior)
            crossing = math.exp(-rate * (min(high, limit) - low))
            total += surviving * (1 - crossing) / rate
            surviving *= crossing
        return total


class Lengths:
    """The empty class stands for all requests."""

    def __init__(self) -> None:
        self._curves: dict[tuple[str, str], _Curve] = {}

    def expected(self, model: str, request_class: str, max_tokens: int | None) -> int:
        curve = self._curves.get((model, request_class)) or _fresh_curve(request_class)
        return max(1, round(curve.mean(max_tokens or math.inf)))

    def learn(self, model: str, request_class: str, tokens: int, ended: bool) -> None:
        """`ended` is false for a reply that a limit cut."""
        for name in {"", request_class}:
            if (model, name) not in self._curves:
                self._curves[model, name] = _fresh_curve(name)
            self._curves[model, name].learn(max(1, tokens), ended)


def _fresh_curve(request_class: str) -> _Curve:
    return _Curve(_PRIOR_TOKENS.get(request_class, DEFAULT_EXPECTED_TOKENS))
