"""A small model that drafts tokens for a large one."""

import time
from array import array
from collections.abc import Callable
from typing import cast

from layaway.shared.errors import FailedPrecondition
from layaway.worker.backends.base import CheckpointingContext, Chunk, Context, Vocabulary
from layaway.worker.tokens import Tokens, common_prefix, without_images


def check_vocabularies(target: Vocabulary, draft: Vocabulary, source: str) -> None:
    """Each model reads the other's ids, so every id must exist in both and mean the same."""
    if target.size != draft.size:
        raise FailedPrecondition(
            f"the draft model {source} has a vocabulary of {draft.size} tokens, "
            f"and the model one of {target.size}"
        )
    for token in range(target.size):
        if target.piece(token) != draft.piece(token):
            raise FailedPrecondition(
                f"the draft model {source} has another vocabulary: token {token} is "
                f"{draft.piece(token)!r} there, and {target.piece(token)!r} in the model"
            )


class DraftModel:
    """Mirrors the target model's sequences under the same ids, and drafts greedily."""

    def __init__(
        self, context: Context, longest: int, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._context = cast(CheckpointingContext, context)
        self._longest = min(longest, context.geometry.cells)
        self._clock = clock
        self._held: dict[int, Tokens] = {}
        self._checkpoints: dict[int, tuple[int, bytes | memoryview]] = {}
        self.token_seconds = 0.0
        """What drafting one token costs, as measured."""

    def propose(self, sequence: int, tokens: Tokens, count: int) -> list[int]:
        """A draft model reads the text alone."""
        geometry, tokens = self._context.geometry, without_images(tokens)
        if len(tokens) + count > self._longest or sequence >= geometry.sequences:
            return []
        others = sum(len(held) for id_, held in self._held.items() if id_ != sequence)
        if others + len(tokens) + count > geometry.cells:
            return []
        held = self._held.setdefault(sequence, array("i"))
        if not self._rewind(sequence, common_prefix(held, tokens, len(tokens) - 1)):
            self.forget(sequence)
            return []

        # A long prompt is prefilled one batch per step, so that running replies don't stall.
        feed = tokens[len(held) : len(held) + geometry.batch]
        if len(held) + len(feed) < len(tokens):
            self._feed(sequence, feed)
            return []
        draft = [self._feed(sequence, feed)]
        if geometry.checkpoint_bytes and count > 1:
            self._checkpoints[sequence] = len(held), self._context.checkpoint(sequence)
        while len(draft) < count:
            draft.append(self._feed(sequence, array("i", draft[-1:])))
        return draft

    def forget(self, sequence: int) -> None:
        self._checkpoints.pop(sequence, None)
        if self._held.pop(sequence, None) is not None:
            self._context.trim(sequence, 0)

    def close(self) -> None:
        self._context.close()

    def _rewind(self, sequence: int, length: int) -> bool:
        """Goes back to `length`, or else to the checkpoint from before the last draft."""
        held, saved = self._held[sequence], self._checkpoints.pop(sequence, None)
        if self._context.trim(sequence, length):
            del held[length:]
            return True
        if saved is None or saved[0] > length:
            return False
        length, checkpoint = saved
        del held[length:]
        return self._context.branch(sequence, sequence, checkpoint, length)

    def _feed(self, sequence: int, tokens: Tokens) -> int:
        held = self._held[sequence]
        began = self._clock()
        rows = self._context.decode([Chunk(sequence, len(held), tokens, 1)])
        if len(tokens) <= 2:
            weight = 0.1 if self.token_seconds else 1
            self.token_seconds += weight * (self._clock() - began - self.token_seconds)
        held.extend(tokens)
        return int(rows[0].argmax())
