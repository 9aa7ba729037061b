"""Runs one ACTIVE model's jobs, a step at a time."""

import logging
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import numpy as np

from layaway.shared.errors import (
    Aborted,
    Cancelled,
    LayawayError,
    Unavailable,
)
from layaway.worker.backends.base import Chunk, Context, Facts, Geometry, Rows
from layaway.worker.backends.pooling import PoolingContext
from layaway.worker.backends.vision import VisionContext
from layaway.worker.engine.admission import Admission
from layaway.worker.engine.drafts import Drafts
from layaway.worker.engine.images import ImageSteps
from layaway.worker.engine.job import EngineJob
from layaway.worker.engine.pooling import PoolingJob
from layaway.worker.engine.scheduler import ScheduledChunk, StepScheduler
from layaway.worker.engine.speed import SpeedModel, StepShape
from layaway.worker.engine.step_sizes import StepSizer
from layaway.worker.kv_cache.conversation import CacheKey, KvConversation, KvFormat
from layaway.worker.kv_cache.device import DeviceCache
from layaway.worker.kv_cache.store import StateStore
from layaway.worker.speculation.speculator import Speculator

log = logging.getLogger(__name__)

_NO_ROWS = np.empty((0, 0), np.float32)


@dataclass
class EngineTotals:
    """A model's counters, which outlive its engines."""

    steps: int = 0
    prefill_tokens: int = 0
    preemptions: int = 0
    decode_seconds: float = 0.0
    """The part of `busy_seconds` that was spent inside the backend."""
    busy_seconds: float = 0.0


class LlmEngine:
    """Admits jobs, batches them and runs the backend. Only the device's thread may call it."""

    def __init__(
        self,
        context: Context,
        facts: Facts,
        store: StateStore,
        speed: SpeedModel,
        *,
        prefill_chunk: int | None,
        speculator: Speculator | None = None,
        totals: EngineTotals | None = None,
        wake: Callable[[], None] = lambda: None,
        clock: Callable[[], float] = time.monotonic,
        spare_bytes: Callable[[], int] = lambda: sys.maxsize,
    ) -> None:
        self.facts = facts
        geometry = context.geometry
        kv_format = KvFormat(facts.fingerprint, facts.source_fingerprint, geometry.state_format)
        self.cache = DeviceCache(context, facts.capabilities, kv_format, store, spare_bytes)
        self.admission = Admission(self.cache, store, facts.slots, clock, wake)
        self.totals = totals or EngineTotals()
        self.fault: str | None = None
        """Why the backend failed. Once this is set, the engine runs nothing more."""
        self.urgent: list[EngineJob] = []
        """Jobs to report at once: they ended or gave their first output. The thread clears it."""
        self._context = context
        self._store = store
        self._speed = speed
        self._speculator = speculator
        self._clock = clock
        self._wake = wake
        self._sizer = StepSizer(speed, prefill_chunk)
        self._scheduler = StepScheduler(geometry, self._sizer, splits=not facts.is_encoder)
        self._drafts = Drafts(self.cache, geometry, speculator)
        self.images = ImageSteps(cast(VisionContext, context), clock, wake) if facts.sees else None

    @property
    def geometry(self) -> Geometry:
        return self._context.geometry

    @property
    def streaming(self) -> bool:
        replies = (job for job in self.admission.running if not job.auxiliary)
        return any(job.first_output_at is not None for job in replies)

    def submit(self, job: EngineJob) -> None:
        job.submitted_at = job.started_at = self._clock()
        if self.fault:
            self._end(job, Unavailable(self.fault))
        elif job.done:
            self._end(job)
        else:
            self.admission.enqueue(job)

    def cancel(self, job: EngineJob, error: LayawayError | None = None) -> None:
        try:
            self._interrupt(job, error or Cancelled("the request was cancelled"))
        except Exception as fault:
            self.fail(fault)

    def snapshot(self, job: EngineJob) -> KvConversation | None:
        """Caches what a running job has computed so far. None if that can't be done now."""
        try:
            return None if self.fault else self.admission.snapshot(job)
        except Exception as fault:
            self.fail(fault)
            return None

    def step(self, others_stream: bool = False) -> bool:
        """False when there was nothing to do. Other models' replies wait for this step too."""
        if self.fault:
            return False
        began = self._clock()
        try:
            worked = self._step(others_stream)
            self.cache.fit_checkpoints()
        except Exception as error:
            self.fail(error)
            return False
        if worked:
            self.totals.busy_seconds += self._clock() - began
        return worked

    def clear(self, covers: Callable[[CacheKey], bool]) -> list[KvConversation]:
        """Forgets these keys' replies, tiles and idle conversations, and returns the last."""
        self._drafts.clear(covers)
        if self.images:
            self.images.clear(covers)
        return self.cache.clear(lambda conversation: covers(conversation.key))

    def shrink(self) -> None:
        """Gives back the memory of a grown KV pool, unless a job has come in the meantime."""
        try:
            if not (self.fault or self.admission.jobs):
                self.cache.shrink()
        except Exception as error:
            self.fail(error)

    def empty_pool(self) -> None:
        """Moves the cached KV to the store, and gives back the memory of a grown pool."""
        try:
            self.cache.evict_all()
            self.cache.pool.shrink()
        except Exception as error:
            self.fail(error)

    def grow_for_starved(self) -> bool:
        """Whether the job that waited for the pool to grow has stopped waiting."""
        job, pool = self.admission.starved, self.cache.pool
        pool.forget_refusal()
        try:
            return bool(self.fault) or job is None or pool.grow(len(job.tokens))
        except Exception as error:
            self.fail(error)
            return True

    def fail(self, error: Exception) -> None:
        """Ends every job without touching the backend again. Another worker can resume them."""
        log.error("the backend failed: %s", error, exc_info=not isinstance(error, LayawayError))
        self.fault = f"the backend failed: {error}"
        for job in self.admission.jobs:
            if not job.ended:
                self._end(job, Unavailable(self.fault))

    def close(self) -> None:
        """Moves the cached KV to the store, and frees the device's memory."""
        try:
            if not self.fault:
                for job in self.admission.jobs:
                    self._interrupt(job, Unavailable("the model was deactivated"))
                self.cache.evict_all()
        finally:
            self._store.release(self.cache)
            if self.images:
                self.images.close()
            if self._speculator:
                self._speculator.close()
            self._context.close()

    def _step(self, others_stream: bool) -> bool:
        was_starved = self.admission.starved
        started = self.admission.admit()
        if (starved := self.admission.starved) and starved is not was_starved:
            self.urgent.append(starved)  # The report makes the worker look for memory.
        for job in started:
            if job.done:
                self._finish(job)
        prepared = [job for job in self.admission.running if job.preparing and job.preparing.done()]
        for job in prepared:
            self._conclude(job, _error_of(job.go_on))
        encoded = self._encode_images()
        preemptions = self.totals.preemptions
        batch = self._schedule(others_stream or self.streaming)
        if not batch:
            return bool(started or prepared or encoded) or self.totals.preemptions > preemptions
        self._drafts.add(batch)
        rows = self._run(batch)
        for scheduled in batch:
            taken, rows = rows[: (outputs := scheduled.outputs)], rows[outputs:]
            self._apply_outputs(scheduled, taken)
        return True

    def _encode_images(self) -> bool:
        if not self.images:
            return False
        try:
            return self.images.encode(self.admission.running)
        except LayawayError as error:
            assert self.images.job
            self._interrupt(self.images.job, error)
            return True

    def _schedule(self, shared: bool) -> list[ScheduledChunk]:
        batch = self._scheduler.schedule(self.admission.running, shared)
        while not self.cache.make_room(sum(scheduled.count for scheduled in batch)):
            preempted = self.admission.preemption_victim
            self._drafts.forget(preempted)
            self.admission.preempt(preempted)
            self.totals.preemptions += 1
            batch = [scheduled for scheduled in batch if scheduled.job is not preempted]
            batch = batch or self._scheduler.schedule(self.admission.running, shared)
        return batch

    def _run(self, batch: list[ScheduledChunk]) -> Rows:
        chunks = [scheduled.chunk() for scheduled in batch]
        first = batch[0].job
        began = self._clock()
        rows = self._compute(first, chunks)
        seconds = self._clock() - began

        if prompts := [each for each in batch if each.count > 1]:
            jobs, tokens = [each.job for each in prompts], sum(each.count for each in prompts)
            self._sizer.observe(jobs, tokens, len(batch) - len(prompts), seconds)
        prefill = -len(rows)
        for chunk in chunks:
            self.cache.accounting.grow(chunk.sequence, len(chunk.tokens))
            prefill += len(chunk.tokens)
        if not first.auxiliary:
            self._speed.observe(StepShape.of(chunks), seconds)
            if self._speculator:
                costs = self._speculator.costs(sum(chunk.start for chunk in chunks))
                costs.observe(len(rows) + prefill, seconds)
        self.totals.steps += 1
        self.totals.prefill_tokens += prefill
        self.totals.decode_seconds += seconds
        return rows

    def _compute(self, first: EngineJob, chunks: list[Chunk]) -> Rows:
        """Only text that is decoded shares its step with other jobs."""
        if self.images and first.tile:
            self.images.decode(first, len(chunks[0].tokens))
            return _NO_ROWS
        if isinstance(first, PoolingJob):
            first.pooled = cast(PoolingContext, self._context).pool(first.inputs)
            return _NO_ROWS
        return self._context.embed(chunks[0]) if first.embeds else self._context.decode(chunks)

    def _apply_outputs(self, scheduled: ScheduledChunk, rows: Rows) -> None:
        job = scheduled.job
        job.steps += 1
        job.computed += scheduled.count

        def consume() -> None:
            job.computed += job.consume(rows, scheduled.draft)

        error = _error_of(consume) if len(rows) else None
        if scheduled.draft:
            self._drafts.settle(scheduled)
        self.admission.take_checkpoint(job)

        if len(rows) and job.first_output_at is None:
            job.first_output_at = self._clock()
            self.urgent.append(job)
        self._conclude(job, error)

    def _conclude(self, job: EngineJob, error: LayawayError | None) -> None:
        if error:
            self._interrupt(job, error)
        elif job.preparing:
            job.preparing.add_done_callback(lambda _: self._wake())
        elif job.done:
            self._finish(job)

    def _finish(self, job: EngineJob) -> None:
        try:
            self._context.verify()
        except LayawayError as damage:
            # Aborted isn't retried: another worker would continue from tokens that may be wrong.
            self._end(job, Aborted(str(damage)))
            raise
        self._drafts.forget(job)
        self._drafts.remember(job)
        self.admission.release(job, job.final_cache_key())
        self._end(job)

    def _interrupt(self, job: EngineJob, error: LayawayError) -> None:
        if not job.ended:
            self._drafts.forget(job)
            self.admission.interrupt(job)
            self._end(job, error)

    def _end(self, job: EngineJob, error: LayawayError | None = None) -> None:
        job.error, job.ended_at = error, self._clock()
        job.ended = True  # Set last, because the event loop reads these fields without a lock.
        self.urgent.append(job)


def _error_of(sampling: Callable[[], None]) -> LayawayError | None:
    """What goes wrong in one job's own work ends only that job."""
    try:
        sampling()
    except LayawayError as refusal:
        return refusal
    except Exception as bug:
        log.exception("a job failed")
        return Aborted(f"{type(bug).__name__} while sampling; see the worker's log")
    return None
