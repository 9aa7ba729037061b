"""The throughput and latency of the last few minutes, over all keys."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from layaway.v1.router_pb2 import RecentTraffic

_INTERVAL_SECONDS = 5
_INTERVALS = 60
_SAMPLES = 256
"""The most first tokens that are timed in an interval, which bounds the work of a status."""


@dataclass(slots=True)
class _Interval:
    number: int
    tokens: int = 0
    ended: int = 0
    failed: int = 0
    first_token_seconds: list[float] = field(default_factory=list)


class Traffic:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._intervals: deque[_Interval] = deque(maxlen=_INTERVALS)

    def count_tokens(self, tokens: int) -> None:
        self._current().tokens += tokens

    def count_first_token(self, seconds: float) -> None:
        if len(samples := self._current().first_token_seconds) < _SAMPLES:
            samples.append(seconds)

    def count_end(self, failed: bool) -> None:
        interval = self._current()
        interval.ended += 1
        interval.failed += failed

    def read(self) -> RecentTraffic:
        last, elapsed = divmod(self._clock(), _INTERVAL_SECONDS)
        known = {each.number: each for each in self._intervals}
        numbers = range(int(last) - _INTERVALS + 1, int(last) + 1)
        intervals = [known.get(number) or _Interval(number) for number in numbers]
        samples = [seconds for each in intervals for seconds in each.first_token_seconds]
        return RecentTraffic(
            interval_seconds=_INTERVAL_SECONDS,
            last_interval_seconds=elapsed,
            generated_tokens=[each.tokens for each in intervals],
            first_token_seconds=[_percentile(each.first_token_seconds, 50) for each in intervals],
            first_token_median_seconds=_percentile(samples, 50),
            first_token_p95_seconds=_percentile(samples, 95),
            requests=sum(each.ended for each in intervals),
            failures=sum(each.failed for each in intervals),
        )

    def _current(self) -> _Interval:
        number = int(self._clock() // _INTERVAL_SECONDS)
        if not self._intervals or self._intervals[-1].number != number:
            self._intervals.append(_Interval(number))
        return self._intervals[-1]


def _percentile(samples: Sequence[float], percent: int) -> float:
    """By nearest rank, so it is a time that some request took."""
    return sorted(samples)[math.ceil(len(samples) * percent / 100) - 1] if samples else 0
