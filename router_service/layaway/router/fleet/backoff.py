"""Waits that double with each failure."""

from dataclasses import dataclass


@dataclass(slots=True)
class Backoff:
    """Times are in seconds."""

    first: float
    longest: float
    failures: int = 0

    def fail(self) -> float:
        """Counts a failure, and returns how long to wait after it."""
        self.failures += 1
        return float(min(self.longest, self.first * 2 ** min(self.failures - 1, 32)))

    def reset(self) -> None:
        self.failures = 0
