"""Admits the requests that run a model, on a worker or on an upstream's adapter."""

from collections.abc import Iterator
from contextlib import contextmanager

from layaway.shared.errors import Overloaded, Unavailable
from layaway.shared.runtime.service import count_outcome
from layaway.worker import metrics


class Intake:
    def __init__(self, worker_name: str, max_waiting: int) -> None:
        self.draining = False
        self._worker_name = worker_name
        self._max_waiting = max_waiting

    @contextmanager
    def admit(self, model: str, unfinished: int) -> Iterator[None]:
        """Admits one more beside the `unfinished` ones, and counts it on every path out."""
        if self.draining:
            raise self.shutting_down()
        with count_outcome(metrics.REQUESTS, model):
            if unfinished >= self._max_waiting:
                raise Overloaded(
                    f"{self._worker_name} has {self._max_waiting} unfinished requests, "
                    "the limit (max_waiting)"
                )
            with metrics.REQUEST.labels(model).time():
                yield

    def shutting_down(self) -> Unavailable:
        return Unavailable(f"{self._worker_name} is shutting down")
