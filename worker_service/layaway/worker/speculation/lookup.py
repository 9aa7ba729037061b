"""Prompt lookup: drafts the tokens that followed an earlier occurrence of the last n-gram."""

from collections.abc import Callable, Sequence

from layaway.worker.speculation.history import NGRAM
from layaway.worker.tokens import Tokens

_LONG, _SHORT = 4, 2
_LONGEST = 16
_GRADES = (0, 0, 0, 1, 2, 3, 3, 3, *[4] * 8, 5)
"""Maps the length of a match to its grade. Each grade has its own hit rate."""
_PRIORS = (0.2, 0.3, 0.45, 0.65, 0.82, 0.94)
"""The chance that a guess of each grade is right, before any has been scored."""
_MIN_CHANCE = 0.35
_DECAY = 0.98
_PRIOR_WEIGHT = 4


class PromptLookup:
    """Drafts for one reply. It learns hit rates by checking its guess at every token, for free."""

    def __init__(
        self,
        tokens: Tokens,
        find_earlier: Callable[[Tokens], tuple[Tokens, int] | None] = lambda ngram: None,
    ) -> None:
        """`tokens` is the sequence, which grows. `find_earlier` looks in earlier replies."""
        self._tokens = tokens
        self._find_earlier = find_earlier
        self._seen = len(tokens)
        self._after: dict[bytes, int] = {}
        """The position that follows each n-gram's latest occurrence."""
        data, size = tokens.tobytes(), tokens.itemsize
        for length in (_SHORT, _LONG):
            ends = range(length, len(tokens))
            self._after.update({data[(end - length) * size : end * size]: end for end in ends})
        self._hits = [0.0] * len(_PRIORS)
        self._tries = [0.0] * len(_PRIORS)
        self._source, self._at, self._matched = tokens, 0, 0
        """The next guess is `source[at]`, and `matched` is the length of the match."""
        self._search()

    def propose(self, limit: int) -> tuple[Sequence[int], Sequence[float]]:
        """Returns guesses, and the chance that each is right if those before it are."""
        while self._seen < len(self._tokens):
            self._advance()
        if not self._matched or self._chance(self._matched) < _MIN_CHANCE:
            return (), ()
        guesses = self._source[self._at : self._at + limit]
        if min(guesses) < 0:  # An image followed, which no reply can repeat.
            return (), ()
        if self._source is self._tokens:
            # A match that reaches the end of the sequence is a loop, so repeat it.
            guesses = (guesses * (limit // len(guesses) + 1))[:limit]
        return guesses, [self._chance(self._matched + index) for index in range(len(guesses))]

    def _chance(self, matched: int) -> float:
        grade = _GRADES[min(matched, _LONGEST)]
        hits = self._hits[grade] + _PRIOR_WEIGHT * _PRIORS[grade]
        return hits / (self._tries[grade] + _PRIOR_WEIGHT)

    def _advance(self) -> None:
        right = self._matched and self._source[self._at] == self._tokens[self._seen]
        if self._matched:
            grade = _GRADES[min(self._matched, _LONGEST)]
            self._hits[grade] = self._hits[grade] * _DECAY + right
            self._tries[grade] = self._tries[grade] * _DECAY + 1
        self._seen += 1
        self._at += 1
        self._matched = self._matched + 1 if right and self._at < len(self._source) else 0
        self._search()

    def _search(self) -> None:
        """Records the n-grams that end here, and moves to one of them if it matches for longer."""
        tokens, end = self._tokens, self._seen
        for length in (_LONG, _SHORT):
            if end >= length:
                key = tokens[end - length : end].tobytes()
                at, self._after[key] = self._after.get(key), end
                if at is not None:
                    self._consider(tokens, at, length)
        if end >= NGRAM and (earlier := self._find_earlier(tokens[end - NGRAM : end])):
            self._consider(*earlier, NGRAM)

    def _consider(self, source: Tokens, at: int, matched: int) -> None:
        """`source` is known to match for `matched` tokens before `at`."""
        if self._matched >= _LONGEST:
            return
        most = min(at, self._seen, _LONGEST)
        while matched < most and source[at - matched - 1] == self._tokens[self._seen - matched - 1]:
            matched += 1
        if matched > self._matched:
            self._source, self._at, self._matched = source, at, matched
