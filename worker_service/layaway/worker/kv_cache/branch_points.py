"""Finds where a prompt's messages begin and end among its tokens, whatever the chat template.

It looks for each message's text in the bytes that the tokens spell, which takes one pass. A wrong
answer costs only time, since reuse is decided on the tokens.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import dropwhile, pairwise

import numpy as np

from layaway.worker.chat.images import PromptTile
from layaway.worker.chat.messages import Message, Role
from layaway.worker.kv_cache.checkpoints import SPACING, BranchPoints
from layaway.worker.tokens import outside_images

_PROBE_BYTES = 32
_MAX_MISSES = 32
"""Looking for text that the template has rewritten reads the whole prompt, so that is limited."""
_TAIL_TOKENS = 8
"""Text that is appended to a prompt can change this many of its last tokens."""


def find_branch_points(
    messages: Sequence[Message],
    tokens: Sequence[int],
    piece: Callable[[int], bytes],
    tiles: Sequence[PromptTile] = (),
) -> BranchPoints:
    """Pins the end of the system prompt and tools, of the last user message and of the last one.

    Templates that drop earlier reasoning rewrite everything after the last user message. The end of
    each image is a branch point too.
    """
    turns = list(dropwhile(lambda message: message.role is Role.SYSTEM, messages))
    spans = list(_token_spans(turns, tokens, piece))[::-1] if turns else []
    image_ends = list({tile.image_number: tile.end for tile in tiles}.values())
    turn_end = max([spans[-1][2] if spans else 0, *image_ends])
    pinned = {turn_end}
    pinned.update(start for _, start, _ in spans[:1])
    pinned.update(tile.start for tile in tiles[:1] if tile.start < min(pinned))
    pinned.update([end for role, _, end in spans if role is Role.USER][-1:])
    if len(tokens) - turn_end > SPACING:
        pinned.add(len(tokens) - _TAIL_TOKENS)
    lengths = [*(length for _, *span in spans for length in span), *image_ends]
    whole = partial(outside_images, tokens)
    return BranchPoints(tuple(map(whole, lengths)), frozenset(map(whole, pinned)), turn_end)


def _token_spans(
    turns: Sequence[Message], tokens: Sequence[int], piece: Callable[[int], bytes]
) -> Iterator[tuple[Role, int, int]]:
    """The number of tokens before each text, and up to its end. The last message comes first."""
    pieces = [piece(token) if token >= 0 else b"" for token in tokens]
    ends = np.cumsum(np.fromiter(map(len, pieces), np.int64, len(pieces)))
    for role, *span in _byte_spans(turns, b"".join(pieces)):
        start, end = np.searchsorted(ends, span, side="right").tolist()
        # Another text may merge with the token before it.
        yield role, max(start - 1, 0), min(end, len(tokens) - 1)


def _byte_spans(turns: Sequence[Message], prompt: bytes) -> Iterator[tuple[Role, int, int]]:
    """It searches backwards, so that a short text isn't found in the system prompt or the tools."""
    before, misses = len(prompt), 0
    for message in reversed(turns):
        text = _last_text(message).encode(errors="replace")
        if not text or (misses >= _MAX_MISSES and message is not turns[0]):
            continue
        head, tail = text[:_PROBE_BYTES], text[-_PROBE_BYTES:]
        found = prompt.rfind(tail, 0, before)
        end = found + len(tail) if found >= 0 else before
        start = end - len(text)
        if found < 0 or start < 0 or not prompt.startswith(head, start):
            misses += 1
            start = prompt.rfind(head, 0, end)
        if known := [offset for offset in (start, found) if offset >= 0]:
            before = known[0]
            yield message.role, before, end if found >= 0 else before


def _last_text(message: Message) -> str:
    """Images cut a message's text into parts, which are apart in the prompt."""
    cuts = [0, *(offset for offset, _ in message.images), len(message.content)]
    parts = (message.content[start:end].strip() for start, end in pairwise(cuts))
    return ["", *filter(None, parts)][-1]
