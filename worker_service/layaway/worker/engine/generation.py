"""The job that generates a reply."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace

from layaway.shared.cores import unbind_thread
from layaway.worker.backends.base import Rows
from layaway.worker.engine.job import EngineJob
from layaway.worker.kv_cache.conversation import CacheKey
from layaway.worker.reply import Output, RunningReply

_GRAMMAR_SECONDS = 0.02
"""How long the device's thread waits for one reply's grammar in a step."""
_GRAMMAR_THREADS = ThreadPoolExecutor(256, "grammar", unbind_thread)
"""A thread is started only when all the others are busy, so a slow grammar delays no other."""


class GenerationJob(EngineJob):
    auxiliary = False

    def __init__(
        self,
        reply: RunningReply,
        cache_key: CacheKey,
        outputs: deque[Output] | None = None,
        final_hashes: Callable[[str], tuple[int, ...]] = lambda reply_text: (),
    ) -> None:
        """Replaying a resumed reply is slow, so don't call this on the device's thread."""
        super().__init__(reply.prompt, len(reply.prompt) - 1, cache_key)
        self.reply = reply
        self.tiles = reply.tiles
        self.speculate = reply.request.speculation
        self.drafted = self.accepted = 0
        self.outputs = deque() if outputs is None else outputs
        """The device's thread appends outputs, and the event loop removes them."""
        self.known: Sequence[int] = ()
        """Replayed or forced tokens that need logits. They run as a draft that always holds."""
        self._final_hashes = final_hashes
        self._patience = 0.0
        """What is left of `_GRAMMAR_SECONDS` in this step."""
        while self._commit_one_known():
            pass
        reply.prepare()

    @property
    def done(self) -> bool:
        return self.reply.finished

    @property
    def has_output(self) -> bool:
        return bool(self.outputs)

    def final_cache_key(self) -> CacheKey | None:
        hashes = self._final_hashes(self.reply.whole().text)
        return self.cache_key and replace(self.cache_key, prefix_hashes=hashes)

    def consume(self, rows: Rows, draft: Sequence[int]) -> int:
        # Each token is sampled as usual. The draft only decides whether the next row is valid, so
        # speculation can't change the distribution.
        kept, self._patience = 0, _GRAMMAR_SECONDS
        for row in rows:
            self._commit(row)
            if kept == len(draft) or self.tokens[-1] != draft[kept] or not self._prepare():
                break
            kept += 1
            if self.reply.finished:
                break
        if not self.known:
            self.drafted += len(draft)
            self.accepted += kept
        self._commit_known()
        return kept

    def go_on(self) -> None:
        self._collect()
        self._patience = _GRAMMAR_SECONDS
        self._commit_known()

    def _prepare(self) -> bool:
        """Whether the grammar is ready for the next token in time."""
        if not self.preparing and not self.reply.prepared:
            self.preparing = _GRAMMAR_THREADS.submit(self.reply.prepare)
            began = time.monotonic()
            if wait([self.preparing], self._patience).done:
                self._collect()
            self._patience -= time.monotonic() - began
        return not self.preparing

    def _collect(self) -> None:
        """Raises the grammar's error, if it had one."""
        done, self.preparing = self.preparing, None
        if done:
            done.result()

    def _commit_known(self) -> None:
        deadline = time.monotonic() + self._patience
        while self._prepare() and self._commit_one_known():
            if time.monotonic() > deadline and not self.done:
                # A long run of forced tokens goes on after the others' next step.
                self.preparing = _GRAMMAR_THREADS.submit(self.reply.prepare)

    def _commit_one_known(self) -> bool:
        """Appends a replayed or forced token that needs no logits to the next step's input."""
        self.known = self.reply.known()
        if not self.known or self.reply.needs_logits:
            return False
        self._commit(None)
        return True

    def _commit(self, logits: Rows | None) -> None:
        output = self.reply.advance(logits)
        self.tokens.append(self.reply.tokens[-1])
        self.outputs_from += 1
        if output is not None:
            self.outputs.append(output)
