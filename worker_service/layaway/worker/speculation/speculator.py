"""Decides how many tokens to draft for a reply, from what they cost and how often they hold."""

from collections.abc import Sequence
from dataclasses import dataclass

from layaway.worker.cache.conversation import Tokens
from layaway.worker.engine.generation import Generation
from layaway.worker.engine.job import Job
from layaway.worker.engine.speed import Speed
from layaway.worker.speculation.draft_model import DraftModel
from layaway.worker.speculation.lookup import Lookup

_MOST_LOOKUP = 24
_MOST_MODEL = 8
_MARGIN = 0.15
"""A draft must beat breaking even by this much chance, since the costs are only estimates."""
_GRAMMAR_CHANCE = 0.9
_PROBE_TOKENS = 128
_MEMORY = 0.97


@dataclass
class _Drafting:
    lookup: Lookup
    guesses: Sequence[int] = ()
    """The draft model's, not yet scored."""
    guessed_at: int = 0


class Speculator:
    """A drafted token is worth its cost if it yields tokens faster than the batch does without it.

    The bar rises with the batch, so speculation backs off by itself on a busy device.
    """

    def __init__(self, speed: Speed, model: DraftModel | None = None) -> None:
        self._speed = speed
        self._model = model
        self._jobs: dict[Job, _Drafting] = {}
        self._hits, self._tries = 3.0, 4.0
        self._since_probe = 0

    def propose(self, job: Generation, limit: int, rows: int) -> Sequence[int]:
        """`rows` is how many tokens the step yields without drafts."""
        if job not in self._jobs:
            self._jobs[job] = _Drafting(Lookup(job.tokens))
        drafting = self._jobs[job]
        tokens_a_second = rows / self._speed.predict(rows)
        least_chance = self._speed.row * tokens_a_second + _MARGIN
        if least_chance < _GRAMMAR_CHANCE and (guess := job.reply.guess()):
            return guess[:limit]
        draft = drafting.lookup.propose(min(limit, _MOST_LOOKUP), least_chance)
        if draft or not self._model:
            return draft

        self._score(drafting, job.tokens)
        least_chance += self._model.token_seconds * tokens_a_second
        count = self._worth_drafting(min(limit, _MOST_MODEL), least_chance)
        if not count:
            return ()
        assert job.sequence is not None
        drafting.guesses = self._model.propose(job.sequence, job.tokens, count)
        drafting.guessed_at = len(job.tokens)
        return drafting.guesses

    def forget(self, job: Job) -> None:
        if self._jobs.pop(job, None) and self._model and job.sequence is not None:
            self._model.forget(job.sequence)

    def close(self) -> None:
        if self._model:
            self._model.close()

    def _worth_drafting(self, limit: int, least_chance: float) -> int:
        chance = self._hits / self._tries
        count = sum(chance**length > least_chance for length in range(1, limit + 1))
        # The draft model's rate is known only by trying it, so it gets a try now and then.
        self._since_probe = 0 if count else self._since_probe + 1
        if self._since_probe >= _PROBE_TOKENS and least_chance < 1:
            self._since_probe = 0
            return min(limit, 2)
        return count

    def _score(self, drafting: _Drafting, tokens: Tokens) -> None:
        start = drafting.guessed_at
        for guess, token in zip(
            drafting.guesses, tokens[start : start + _MOST_MODEL], strict=False
        ):
            self._hits = self._hits * _MEMORY + (guess == token)
            self._tries = self._tries * _MEMORY + 1
            if guess != token:
                break
        drafting.guesses = ()
