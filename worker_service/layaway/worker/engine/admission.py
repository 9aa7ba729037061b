"""Decides which waiting jobs get a sequence, and what each starts with."""

from bisect import insort
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from enum import Enum, auto

from layaway.worker.engine.job import EngineJob
from layaway.worker.kv_cache.checkpoints import SPACING
from layaway.worker.kv_cache.conversation import CacheKey, KvConversation
from layaway.worker.kv_cache.device import DeviceCache, Match
from layaway.worker.kv_cache.store import StateStore
from layaway.worker.tokens import common_prefix

_HEADROOM_CELLS = 16
"""Room for each job to grow, so that a pre-empted job isn't readmitted at once."""
_MIN_GAIN = 8
"""A job waits for another to compute their shared prefix only if it gains this many tokens."""


class _Outcome(Enum):
    STARTED = auto()
    HELD = auto()
    """It keeps its slot while its prefix is computed or read. Later jobs may start."""
    NO_ROOM = auto()
    """No later job may start, or a long prompt could starve."""


class Admission:
    """Runs up to `slots` generation jobs and one auxiliary job.

    Jobs start in order of arrival, but a share with no job of that kind running goes first.
    """

    def __init__(
        self,
        cache: DeviceCache,
        store: StateStore,
        slots: int,
        clock: Callable[[], float],
        wake: Callable[[], None],
    ) -> None:
        self._cache = cache
        self._store = store
        self._clock = clock
        self._wake = wake
        self._slots = {False: slots, True: 1}
        self._waiting: dict[bool, deque[EngineJob]] = {False: deque(), True: deque()}
        self.running: list[EngineJob] = []
        self.starved: EngineJob | None = None
        """A job that is too long for the pool even alone, and waits for it to grow."""

    @property
    def jobs(self) -> list[EngineJob]:
        return [*self.running, *self._waiting[False], *self._waiting[True]]

    @property
    def preemption_victim(self) -> EngineJob:
        """The auxiliary job, else the newest. The oldest reply always runs, so all finish."""
        return max(self.running, key=lambda job: (job.auxiliary, job.submitted_at))

    def enqueue(self, job: EngineJob) -> None:
        self._waiting[job.auxiliary].append(job)

    def admit(self) -> list[EngineJob]:
        """Returns the jobs that it started."""
        started: list[EngineJob] = []
        queues = [queue for queue in self._waiting.values() if queue]
        for queue in sorted(queues, key=lambda queue: queue[0].submitted_at):
            auxiliary = queue[0].auxiliary
            free = self._slots[auxiliary] - sum(job.auxiliary == auxiliary for job in self.running)
            for job in self._in_turn(queue)[:free] if free else ():
                outcome = self._try_start(job)
                if outcome is _Outcome.NO_ROOM:
                    self.starved = None if self.running else job
                    return started
                if outcome is _Outcome.STARTED:
                    queue.remove(job)
                    started.append(job)
        self.starved = None
        return started

    def release(self, job: EngineJob, key: CacheKey | None) -> None:
        """Removes a job. With a cache key, the KV that it computed stays cached."""
        if job.sequence is None:
            if job in self._waiting[job.auxiliary]:
                self._waiting[job.auxiliary].remove(job)
            return
        job.kept = self._cache.close(job.sequence, _conversation(job, key))
        self.running.remove(job)
        job.sequence = None

    def interrupt(self, job: EngineJob) -> None:
        """Releases an unfinished job, without replacing its session's last finished reply."""
        self.release(job, _unfinished_key(job))

    def snapshot(self, job: EngineJob) -> KvConversation | None:
        """Caches what a running job has computed, as `interrupt` would, but lets it go on."""
        conversation = _conversation(job, _unfinished_key(job))
        if job.sequence is None or conversation is None:
            return None
        return self._cache.fork(job.sequence, conversation)

    def preempt(self, job: EngineJob) -> None:
        """Sends a running job back to wait, ahead of the others."""
        self.interrupt(job)
        job.computed = 0
        self._waiting[job.auxiliary].appendleft(job)

    def take_checkpoint(self, job: EngineJob) -> None:
        """Takes one if a running job is at a stop, and drops the stops that it has reached."""
        while job.stops and job.stops[0] <= job.computed:
            if job.stops.pop(0) == job.computed:
                assert job.sequence is not None
                self._cache.take_checkpoint(job.sequence, job.computed in job.branch_points.pinned)

    def _in_turn(self, queue: deque[EngineJob]) -> list[EngineJob]:
        """Several routers fill this queue too. In plain order of arrival, they would have to pause
        a reply for every job in it, before a quiet key's request got a slot."""
        served = {job.share for job in self.running if job.auxiliary == queue[0].auxiliary}
        oldest = {job.share: job for job in reversed(queue) if job.share not in served}
        return sorted(queue, key=lambda job: oldest.get(job.share) is not job)

    def _try_start(self, job: EngineJob) -> _Outcome:
        cache, scope = self._cache, job.cache_key.scope if job.cache_key else None
        match = cache.match(scope, job.tokens, job.outputs_from) if scope else Match()
        if not (cache.can_open and self._fits(job, match)):
            return _Outcome.NO_ROOM
        if scope and not job.snapshot and self._awaits_prefix(job, scope, match):
            return _Outcome.HELD

        if scope and job.snapshot:
            snapshot, job.snapshot = job.snapshot, None
            job.sequence = cache.open_from(scope, job.tokens, snapshot, job.outputs_from)
            job.restored = job.sequence is not None
            if not job.restored:  # Making room may have evicted the match.
                match = cache.match(scope, job.tokens, job.outputs_from)
        if job.sequence is None:
            job.sequence = cache.open(scope, job.tokens, match)
        job.computed = cache.accounting.lengths[job.sequence]
        job.on_admission()
        if scope and cache.takes_checkpoints:
            # Where this job leaves a cached sequence, the next may too.
            points = replace(job.branch_points, lengths=(*job.branch_points.lengths, match.common))
            job.stops = cache.plan_checkpoints(job.sequence, points)
            self.take_checkpoint(job)
        if job.reused is None:
            job.reused, job.started_at = job.computed, self._clock()
        self.running.append(job)
        return _Outcome.STARTED

    def _fits(self, job: EngineJob, match: Match) -> bool:
        if not self.running and job is not self.starved:
            self._cache.pool.forget_refusal()
        needed = len(job.tokens) - match.length + _HEADROOM_CELLS
        needed += sum(other.pending + _HEADROOM_CELLS for other in self.running)
        if self._cache.can_hold(needed, match.length if match.source in self._cache.idle else 0):
            return True
        return not self.running and self._cache.pool.grow(len(job.tokens))

    def _awaits_prefix(self, job: EngineJob, scope: bytes, match: Match) -> bool:
        """Whether a longer prefix is being computed by a running job, or read from disk."""
        if self._cache.shares and any(
            self._will_share(other, job, match.length + _MIN_GAIN)
            for other in self.running
            if other.cache_key and other.cache_key.scope == scope
        ):
            return True
        if job.fetching is None:
            entry = self._cache.find_stored(scope, job.tokens, job.outputs_from, match.length)
            if entry is None:
                return False
            job.fetching = self._store.fetch(entry)
            job.fetching.add_done_callback(lambda _: self._wake())
        if not job.fetching.done():
            return True
        job.snapshot, job.fetching = job.fetching.result(), None
        return False

    def _will_share(self, running: EngineJob, waiting: EngineJob, least: int) -> bool:
        """Whether `waiting` will get `least` tokens or more from `running`, which stops for it."""
        common = common_prefix(running.tokens, waiting.tokens, waiting.outputs_from)
        if common < least or not self._cache.takes_checkpoints:
            return common >= least
        if common <= running.computed:
            return False
        near = [stop for stop in running.stops if common - SPACING < stop <= common]
        if near:
            return near[-1] >= least
        if common - least + _MIN_GAIN < SPACING:
            return False
        insort(running.stops, common)
        return True


def _unfinished_key(job: EngineJob) -> CacheKey | None:
    return job.cache_key and replace(job.cache_key, session=None)


def _conversation(job: EngineJob, key: CacheKey | None) -> KvConversation | None:
    if key is None or job.cleared:
        return None
    return KvConversation(key, job.tokens[: job.computed], job.branch_points.turn_end)
