"""Tracks one reply's position in its grammar."""

import re
from collections.abc import Sequence

import numpy as np
from llguidance import LLMatcher

from layaway.shared.errors import InvalidArgument
from layaway.worker.chat.detokenizer import Detokenizer
from layaway.worker.sampling.primitives import Mask

_POSITION = re.compile(r"^at \d+\(\d+\): ")
_LISTING = re.compile(r"\n\s*\d+ \| |<non-verbose/>|<backtrace>")


def explain(matcher: LLMatcher) -> str:
    """The matcher's error, without positions and listings of Lark that the caller never wrote."""
    error = matcher.get_error()
    if "NoExtension" in error:
        return "no text matches it"
    if "coerce_one_of" in error:
        return "the choices of a oneOf may overlap; use anyOf, or tell them apart with a const"
    cause = _LISTING.split(error)[0].rpartition("\nerror: ")[2]
    return " ".join(_POSITION.sub("", cause).split())[:400]


def accepts_all(matcher: LLMatcher, tokens: list[int]) -> bool:
    """Whether the tokens complete the grammar. It uses up the matcher."""
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


class GrammarGuide:
    """Computes the next run of forced tokens only when the previous run is used up.

    The runs thus depend only on the tokens, so a reply that resumes in the middle of one continues
    the same way.
    """

    def __init__(
        self,
        matcher: LLMatcher,
        detokenizer: Detokenizer,
        field: str,
        forcing: bool,
        usual: LLMatcher | None = None,
    ) -> None:
        """`usual` is for a narrower grammar, which the reply will probably keep to."""
        self.forced_count = 0
        self._matcher = matcher
        self._usual = usual
        self._at_start = matcher.deep_copy()
        self._detokenizer = detokenizer
        self._field = field
        self._forcing = forcing
        self._size = detokenizer.vocabulary.size
        self._forced: Sequence[int] | None = None
        self._bitmask: bytes | None = None
        self.prepare()

    @property
    def forced(self) -> Sequence[int]:
        """The tokens that must come next."""
        if self._forced is None:
            forces = self._forcing and not self.complete
            self._forced = self._matcher.compute_ff_tokens() if forces else ()
            self._check()
        return self._forced

    @property
    def prepared(self) -> bool:
        """`forced` and `mask` have no slow work left to do."""
        return bool(self._forced) or self._bitmask is not None

    def prepare(self) -> None:
        """Does the slow work for the next token, which can take a second, without the GIL.

        The mask covers the search for forced tokens, which would hold the GIL if it came first.
        """
        if not self.prepared:
            self._bitmask = self._matcher.compute_bitmask()
            self._check()

    @property
    def complete(self) -> bool:
        """Nothing but an end token could follow."""
        return self._matcher.is_stopped()

    def guess(self) -> Sequence[int]:
        """The usual tokens for the fixed text that is left after `forced`.

        They aren't forced, because the model may prefer one that runs on into what follows: ` -`
        in place of the space before a number, or ` ""` in place of ` "`.
        """
        covered = sum(len(self._detokenizer[token]) for token in self.forced)
        rest = (self._usual or self._matcher).compute_ff_bytes()[covered:]
        return self._detokenizer.tokenize_exact(rest.decode(errors="ignore")) if rest else ()

    def mask(self) -> Mask:
        if self.forced:
            mask = np.zeros(self._size, np.bool_)
            mask[self.forced[0]] = True
            return mask
        self.prepare()
        bits = np.frombuffer(self._bitmask or b"", np.uint8)
        return np.unpackbits(bits, count=self._size, bitorder="little").view(np.bool_)

    def accepts(self, token: int) -> bool:
        if token in self._detokenizer.vocabulary.end_tokens:
            return self._matcher.is_accepting()
        return self._is_forced(token) or self._matcher.validate_tokens([token]) == 1

    def allows(self, text: str) -> bool:
        """Whether the text could be a whole reply. It doesn't depend on the reply so far."""
        return accepts_all(self._at_start.deep_copy(), self._detokenizer.tokenize_exact(text))

    def consume(self, token: int) -> None:
        was_forced = self._is_forced(token)
        self._matcher.consume_token(token)
        self._check()
        if self._usual and not self._usual.consume_token(token):
            self._usual = None
        self.forced_count += was_forced
        rest = self.forced[1:] if was_forced else ()
        self._forced, self._bitmask = rest or None, None

    def _is_forced(self, token: int) -> bool:
        return bool(self.forced) and self.forced[0] == token

    def _check(self) -> None:
        if self._matcher.is_error():
            raise InvalidArgument(
                f"{self._field} can't be followed further: {explain(self._matcher)}"
            )
