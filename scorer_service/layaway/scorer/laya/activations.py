"""The two non-linear functions that numpy lacks."""

from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

_Array = TypeVar("_Array", bound=NDArray[np.floating[Any]])

# Abramowitz and Stegun's formula 7.1.26 for erfc, good to 1.5e-7. Highest power first.
_ERFC_SCALE = 0.3275911
_ERFC_TERMS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


def softmax(logits: _Array) -> _Array:
    """Over the last axis. Stable for logits of any size."""
    weights: _Array = np.exp(logits - logits.max(axis=-1, keepdims=True))
    weights /= weights.sum(axis=-1, keepdims=True)
    return weights


def gelu(x: NDArray[np.float32]) -> NDArray[np.float32]:
    """The erf form. The tanh approximation is too far from what Laya was trained with."""
    z = np.abs(x) * 0.5**0.5
    t = 1 / (1 + _ERFC_SCALE * z)
    series = np.zeros_like(x)
    for term in _ERFC_TERMS:
        series = (series + term) * t
    tail = 0.5 * series * np.exp(-z * z)
    result: NDArray[np.float32] = x * np.where(x > 0, 1 - tail, tail)
    return result
