"""Adds drafted and forced tokens to a step, and takes back those that didn't hold."""

from collections.abc import Callable, Sequence

from layaway.worker.backends.base import Geometry
from layaway.worker.engine.generation import GenerationJob
from layaway.worker.engine.job import EngineJob
from layaway.worker.engine.scheduler import ScheduledChunk
from layaway.worker.kv_cache.conversation import CacheKey
from layaway.worker.kv_cache.device import DeviceCache
from layaway.worker.speculation.speculator import Speculator, StepLoad


class Drafts:
    """A recurrent state can't be trimmed, so its sequence is copied before a step with a draft.

    The copy shares the sequence's memory. If the draft fails, the job goes on from the copy, and
    its next step computes the accepted tokens again. llama.cpp can instead keep a state for each of
    the last few tokens, but only on some architectures, and at that cost in every sequence.
    """

    def __init__(self, cache: DeviceCache, geometry: Geometry, speculator: Speculator | None):
        self._cache = cache
        self._geometry = geometry
        self._speculator = speculator
        self._replays = bool(geometry.checkpoint_bytes) and not cache.rewinds

    def add(self, batch: Sequence[ScheduledChunk]) -> None:
        """Uses whatever room the batch and the KV cache have left."""
        tokens = sum(scheduled.count for scheduled in batch)
        rows = sum(scheduled.outputs for scheduled in batch)
        room = min(
            self._geometry.batch - tokens,
            self._geometry.outputs - rows,
            self._cache.accounting.free - tokens,
        )
        context = sum(scheduled.job.computed for scheduled in batch)
        load = StepLoad(tokens, rows, self._replays, context)
        for scheduled in batch:
            job = scheduled.job
            if not (isinstance(job, GenerationJob) and scheduled.count == job.pending):
                continue
            limit = min(room, job.reply.remaining - 1)
            if limit <= 0:
                continue
            if job.known:
                scheduled.draft = job.known[:limit]
            elif self._speculator and job.speculate and self._can_take_back(scheduled):
                scheduled.draft = self._speculator.propose(job, limit, load, job.reply.guess())
                if scheduled.draft and self._replays:
                    assert job.sequence is not None
                    scheduled.backup = self._cache.back_up(job.sequence)
            room -= len(scheduled.draft)

    def settle(self, scheduled: ScheduledChunk) -> None:
        """Cuts the job's sequence to the tokens that held, or as near as the backend can."""
        job = scheduled.job
        assert isinstance(job, GenerationJob)
        assert job.sequence is not None
        held = job.computed
        job.computed = self._cache.take_back(job.sequence, held, scheduled.backup)
        if job.computed < held and scheduled.backup is None:
            job.speculate = False

    def forget(self, job: EngineJob) -> None:
        if self._speculator:
            self._speculator.forget(job)

    def remember(self, job: EngineJob) -> None:
        """Later replies in its scope may draft from a reply that has finished."""
        if not (self._speculator and isinstance(job, GenerationJob)):
            return
        if job.speculate and job.cache_key and not job.cleared:
            self._speculator.history.add(job.cache_key, job.tokens, len(job.reply.prompt))

    def clear(self, covers: Callable[[CacheKey], bool]) -> None:
        if self._speculator:
            self._speculator.history.clear(covers)

    def _can_take_back(self, scheduled: ScheduledChunk) -> bool:
        # Tokens that are being computed again get no draft, so they are never computed thrice.
        return not self._replays or (scheduled.count == 1 and self._cache.can_open)
