"""Recent replies, for prompt lookup to draft from. Agents repeat their calls, paths and edits."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from layaway.worker.kv_cache.conversation import CacheKey
from layaway.worker.tokens import Tokens

NGRAM = 4
MAX_TOKENS = 32_768
"""Of all replies together. Their index takes about 6 MB."""
MAX_REPLY_TOKENS = 4096


@dataclass(frozen=True, eq=False)
class _PastReply:
    key: CacheKey
    tokens: Tokens

    def ngrams(self) -> Iterator[tuple[bytes, int]]:
        """Each n-gram, under its scope, and the position that follows it."""
        data, size = self.tokens.tobytes(), self.tokens.itemsize
        for end in range(NGRAM, len(self.tokens)):
            yield self.key.scope + data[(end - NGRAM) * size : end * size], end


class ReplyHistory:
    """A reply is found only in its own scope, since a good draft shows in the next one's speed."""

    def __init__(self, max_tokens: int = MAX_TOKENS) -> None:
        self._max_tokens = max_tokens
        self._replies: deque[_PastReply] = deque()
        self._after: dict[bytes, tuple[Tokens, int]] = {}
        self.tokens = 0

    def add(self, key: CacheKey, sequence: Tokens, prompt_length: int) -> None:
        """The prompt's last tokens are kept too, so that a reply's opening can be drafted."""
        start = max(prompt_length - NGRAM, 0)
        reply = _PastReply(key, sequence[start : start + MAX_REPLY_TOKENS])
        self._replies.append(reply)
        self._after.update((ngram, (reply.tokens, end)) for ngram, end in reply.ngrams())
        self.tokens += len(reply.tokens)
        while self.tokens > self._max_tokens:
            self._unindex(self._replies.popleft())

    def find(self, scope: bytes, ngram: Tokens) -> tuple[Tokens, int] | None:
        """The latest reply that has this n-gram, and the position that follows it there."""
        return self._after.get(scope + ngram.tobytes())

    def clear(self, covers: Callable[[CacheKey], bool]) -> None:
        for reply in [reply for reply in self._replies if covers(reply.key)]:
            self._replies.remove(reply)
            self._unindex(reply)

    def _unindex(self, reply: _PastReply) -> None:
        self.tokens -= len(reply.tokens)
        for ngram, _ in reply.ngrams():
            if (found := self._after.get(ngram)) and found[0] is reply.tokens:
                del self._after[ngram]
