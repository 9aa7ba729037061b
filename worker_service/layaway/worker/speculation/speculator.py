"""Decides how many tokens to draft for a reply, from what they cost and how often they hold."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from layaway.worker.kv_cache.conversation import CacheKey
from layaway.worker.speculation.costs import StepTimes
from layaway.worker.speculation.draft_model import DraftModel
from layaway.worker.speculation.history import ReplyHistory
from layaway.worker.speculation.lookup import PromptLookup
from layaway.worker.tokens import Tokens

_MAX_LOOKUP = 31
_MAX_MODEL = 8
_MARGIN = 1.15
"""The speed-up that a draft must promise, since costs and chances are only estimates."""
_GRAMMAR_CHANCE = 0.9
_PROBE_TOKENS = 128
_DECAY = 0.97
_SHORT_CONTEXT = 1024


class DraftTarget(Protocol):
    """What the speculator reads of a job."""

    tokens: Tokens
    sequence: int | None
    cache_key: CacheKey | None


@dataclass(slots=True)
class StepLoad:
    """The step as scheduled so far."""

    tokens: int
    expected: float
    """How many tokens of replies it is likely to yield."""
    replays: bool = False
    """When a draft fails, the tokens before the failure have to be computed again."""
    context: int = 0
    """The tokens that its sequences already hold, summed."""


@dataclass
class _Drafting:
    lookup: PromptLookup
    guesses: Sequence[int] = ()
    """The draft model's last guesses, until they are compared with the real tokens."""
    guessed_at: int = 0


class Speculator:
    """Drafts the number of tokens that gives the whole step the most tokens a second.

    A fuller batch is harder to speed up, so speculation backs off by itself on a busy device.
    """

    def __init__(self, single_seconds: float, model: DraftModel | None = None) -> None:
        """`single_seconds` is the time of a step of one token, until it has been measured."""
        self.history = ReplyHistory()
        self._costs = defaultdict[int, StepTimes](partial(StepTimes, single_seconds))
        self._model = model
        self._jobs: dict[DraftTarget, _Drafting] = {}
        self._hits, self._tries = 3.0, 4.0
        self._since_probe = 0

    def costs(self, context: int) -> StepTimes:
        """Steps cost more behind a longer context, so each doubling of it is measured apart."""
        return self._costs[(context // _SHORT_CONTEXT).bit_length()]

    def propose(
        self, job: DraftTarget, limit: int, load: StepLoad, guess: Sequence[int] = ()
    ) -> Sequence[int]:
        """A draft of at most `limit` tokens, which it adds to `load`. `guess` is the grammar's."""
        if guess := guess[:limit]:
            return guess[: self._best_length(load, [_GRAMMAR_CHANCE] * len(guess))]
        if job not in self._jobs:
            self._jobs[job] = _Drafting(self._open_lookup(job))
        drafting = self._jobs[job]
        guess, chances = drafting.lookup.propose(min(limit, _MAX_LOOKUP))
        if count := self._best_length(load, chances):
            return guess[:count]
        return (
            self._draft_with_model(self._model, job, min(limit, _MAX_MODEL), load)
            if self._model
            else ()
        )

    def forget(self, job: DraftTarget) -> None:
        if self._jobs.pop(job, None) and self._model and job.sequence is not None:
            self._model.forget(job.sequence)

    def close(self) -> None:
        if self._model:
            self._model.close()

    def _open_lookup(self, job: DraftTarget) -> PromptLookup:
        if job.cache_key is None:
            return PromptLookup(job.tokens)
        return PromptLookup(job.tokens, partial(self.history.find, job.cache_key.scope))

    def _best_length(
        self, load: StepLoad, chances: Sequence[float], drafting_seconds: float = 0
    ) -> int:
        """The draft length with the most expected tokens a second, which it adds to `load`."""
        if not chances:
            return 0
        costs = self.costs(load.context)
        best_rate = _MARGIN * load.expected / costs.seconds(load.tokens)
        best, expected, all_right, replay_seconds = 0, load.expected, 1.0, 0.0
        for count, chance in enumerate(chances, 1):
            if load.replays:
                added = costs.seconds(load.tokens + count) - costs.seconds(load.tokens)
                replay_seconds += all_right * (1 - chance) * max(added, 0)
            all_right *= chance
            expected += all_right
            seconds = costs.seconds(load.tokens + count) + count * drafting_seconds
            rate = expected / (seconds + replay_seconds)
            if rate > best_rate:
                best, best_rate, load.expected = count, rate, expected
        load.tokens += best
        return best

    def _draft_with_model(
        self, model: DraftModel, job: DraftTarget, limit: int, load: StepLoad
    ) -> Sequence[int]:
        drafting = self._jobs[job]
        self._score(drafting, job.tokens)
        count = self._best_length(load, [self._hits / self._tries] * limit, model.token_seconds)
        self._since_probe = 0 if count else self._since_probe + 1
        if self._since_probe >= _PROBE_TOKENS:
            # Its hit rate is learned only by drafting, so probe now and then if a hit would pay.
            self._since_probe = 0
            count = min(self._best_length(load, [1.0] * limit, model.token_seconds), 3)
        if count and job.sequence is not None:
            drafting.guesses = model.propose(job.sequence, job.tokens, count)
            drafting.guessed_at = len(job.tokens)
        return drafting.guesses

    def _score(self, drafting: _Drafting, tokens: Tokens) -> None:
        written = tokens[drafting.guessed_at : drafting.guessed_at + len(drafting.guesses)]
        for guess, token in zip(drafting.guesses, written, strict=False):
            self._hits = self._hits * _DECAY + (guess == token)
            self._tries = self._tries * _DECAY + 1
            if guess != token:
                break
        drafting.guesses = ()
