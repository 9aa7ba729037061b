"""Classify: the cache, the size gate, the small classifier, and Laya when that is unsure."""

import asyncio
import hashlib
import logging
import threading
from collections import OrderedDict
from concurrent.futures import Future

from layaway.scorer import metrics
from layaway.scorer.classes import Classes, Verdict, inquiry_about, laya_verdict
from layaway.scorer.laya.answers import Answer
from layaway.scorer.runner import LayaState, Runner
from layaway.shared.errors import Overloaded
from layaway.shared.questions import MAX_STATE_CHARACTERS

log = logging.getLogger(__name__)


class VerdictCache:
    """The latest verdicts, by a digest, so that no text is kept. Safe across threads."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._verdicts: OrderedDict[bytes, Verdict] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: bytes) -> Verdict | None:
        with self._lock:
            if key in self._verdicts:
                self._verdicts.move_to_end(key)
            return self._verdicts.get(key)

    def put(self, key: bytes, verdict: Verdict) -> None:
        with self._lock:
            self._verdicts[key] = verdict
            self._verdicts.move_to_end(key)
            if len(self._verdicts) > self._capacity:
                self._verdicts.popitem(last=False)
            metrics.CACHE_ENTRIES.set(len(self._verdicts))


class Cascade:
    def __init__(self, classes: Classes, runner: Runner, cache_entries: int = 8192) -> None:
        self._classes = classes
        self._runner = runner
        self._cache = VerdictCache(cache_entries)

    async def classify(self, text: str, wait: float, tenant: str = "") -> tuple[Verdict, bool]:
        """The verdict, and whether it came from the cache. `wait` is the seconds to give Laya."""
        text = text[:MAX_STATE_CHARACTERS]
        # Tenants don't share entries, or a hit would tell one what another has asked.
        key = hashlib.sha256(f"{tenant}\0{text}".encode()).digest()
        cached = self._cache.get(key)
        verdict = cached or self._classes.first_verdict(text)
        if cached is None:
            self._cache.put(key, verdict)
        if verdict.unsure and wait > 0:
            # Laya is advice: if it is late, busy or broken, the first tier's answer stands.
            try:
                async with asyncio.timeout(wait):
                    verdict = await self._ask_laya(text, key) or verdict
            except (TimeoutError, Overloaded):
                pass
            except Exception as error:  # The runtime's errors share no narrower base.
                log.warning("Laya couldn't classify a request: %r", error)
        return verdict, verdict is cached

    async def _ask_laya(self, text: str, key: bytes) -> Verdict | None:
        if self._classes.question is None:
            return None
        if self._runner.state is not LayaState.READY:
            self._runner.start()
            return None

        # An answer that comes too late for this caller still serves the next.
        def remember(future: Future[Answer]) -> None:
            if not future.cancelled() and future.exception() is None:
                self._cache.put(key, laya_verdict(future.result()))

        [future] = await self._runner.submit(inquiry_about(text, self._classes.question))
        future.add_done_callback(remember)
        return laya_verdict(await asyncio.wrap_future(future))
