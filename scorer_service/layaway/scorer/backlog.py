"""The questions that wait for Laya."""

import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from layaway.scorer import metrics
from layaway.scorer.laya.answers import Answer
from layaway.scorer.laya.model import has_room
from layaway.scorer.laya.prompt import Prompt
from layaway.shared.errors import Overloaded


@dataclass(frozen=True, eq=False)
class Job:
    prompt: Prompt
    answer: Future[Answer] = field(default_factory=Future)


class Backlog:
    """A bounded queue in which callers take turns, so 64 questions don't hold up another's one.

    A caller leaves by cancelling its futures, which frees their places.
    """

    def __init__(self, capacity: int = 256) -> None:
        self._capacity = capacity
        self._callers: deque[deque[Job]] = deque()  # None of them is empty.
        self._changed = threading.Condition()
        self._closed = False

    def __len__(self) -> int:
        with self._changed:
            return sum(not job.answer.cancelled() for jobs in self._callers for job in jobs)

    def add(self, prompts: Sequence[Prompt]) -> list[Future[Answer]]:
        """Queue all of one caller's questions, or none."""
        jobs = deque(map(Job, prompts))
        with self._changed:
            self._drop_abandoned()
            if (waiting := len(self)) + len(jobs) > self._capacity:
                metrics.QUESTIONS.labels("refused").inc(len(jobs))
                raise Overloaded(
                    f"{waiting} questions are waiting for Laya; the limit is {self._capacity}"
                )
            if jobs:
                self._callers.append(jobs)
                self._changed.notify()
            return [job.answer for job in jobs]

    def take(self) -> list[Job]:
        """Wait for the next batch, whose futures can no longer be cancelled. Empty once closed."""
        with self._changed:
            while not self._closed:
                self._drop_abandoned()
                if batch := self._next_batch():
                    return batch
                self._changed.wait()
            return []

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _next_batch(self) -> list[Job]:
        batch: list[Job] = []
        while self._callers and has_room([j.prompt for j in batch], self._callers[0][0].prompt):
            jobs = self._callers.popleft()
            job = jobs.popleft()
            if jobs:
                self._callers.append(jobs)
            if job.answer.set_running_or_notify_cancel():
                batch.append(job)
        return batch

    def _drop_abandoned(self) -> None:
        before = sum(map(len, self._callers))
        wanted = (deque(j for j in jobs if not j.answer.cancelled()) for jobs in self._callers)
        self._callers = deque(jobs for jobs in wanted if jobs)
        metrics.QUESTIONS.labels("dropped").inc(before - sum(map(len, self._callers)))
