"""Which tokens may come next."""

import math
from typing import Protocol

import numpy as np

from layaway.shared.errors import InvalidArgument
from layaway.worker.sampling import primitives
from layaway.worker.sampling.params import SamplingParams
from layaway.worker.sampling.primitives import Bias, Mask, Row
from layaway.worker.tokens import check_tokens


class Guide(Protocol):
    """A reply's position in its grammar."""

    def mask(self) -> Mask: ...

    def accepts(self, token: int) -> bool: ...

    def consume(self, token: int) -> None: ...


class TokenFilter:
    """The intersection of the vocabulary, the allowed ids, the grammar and the rules on ending."""

    def __init__(
        self, params: SamplingParams, size: int, end_tokens: frozenset[int], guide: Guide | None
    ) -> None:
        check_tokens("logit_bias", params.logit_bias, size)
        check_tokens("allowed_token_ids", params.allowed_token_ids, size)
        self._size = size
        self._guide = guide
        self._banned = params.banned
        self._end_tokens = end_tokens
        self._no_ending = Bias.of(dict.fromkeys(end_tokens, -math.inf))
        self._shortest = math.inf if params.ignore_eos else params.min_tokens
        self._allowed: Mask | None = None
        if params.allowed_token_ids:
            self._allowed = np.zeros(size, np.bool_)
            self._allowed[list(params.allowed_token_ids)] = True

    def apply(self, row: Row, position: int) -> None:
        """Raises if no token is left."""
        too_soon = position < self._shortest
        if self._allowed is not None:
            primitives.keep_only(row, self._allowed)
        if self._guide:
            mask = self._guide.mask()
            primitives.keep_only(row, mask)
            too_soon = too_soon and self._can_go_on(mask)
        if too_soon:
            primitives.add_bias(row, self._no_ending)
        narrowed = too_soon or self._guide or self._banned or self._allowed is not None
        if narrowed and primitives.peak(row) == -math.inf:
            raise InvalidArgument(
                f"no token is allowed at position {position} of the reply: allowed_token_ids, "
                "logit_bias, min_tokens, ignore_eos and the constraint leave none between them"
            )

    def check(self, token: int, position: int) -> None:
        """Refuses a replayed or forced token that sampling could not have produced here."""
        if not 0 <= token < self._size:
            reason = f"the vocabulary ends at {self._size - 1}"
        elif token in self._banned:
            reason = "logit_bias bans it"
        elif self._allowed is not None and not self._allowed[token]:
            reason = "it isn't in allowed_token_ids"
        elif self._guide and not self._guide.accepts(token):
            reason = "the constraint forbids it"
        elif token in self._end_tokens and self._must_go_on(position):
            reason = "min_tokens or ignore_eos forbids ending there"
        else:
            return
        raise InvalidArgument(
            f"token {token} can't be at position {position} of the reply: {reason}"
        )

    def _must_go_on(self, position: int) -> bool:
        if position >= self._shortest:
            return False
        return self._guide is None or self._can_go_on(self._guide.mask())

    def _can_go_on(self, mask: Mask) -> bool:
        return int(np.count_nonzero(mask)) > sum(bool(mask[token]) for token in self._end_tokens)
