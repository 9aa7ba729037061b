"""Schedules a step: which running jobs are in the batch, and with how many tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

from layaway.worker.backends.base import Chunk, Geometry
from layaway.worker.engine.job import EngineJob
from layaway.worker.engine.step_sizes import StepSizer


@dataclass(slots=True)
class ScheduledChunk:
    """One job's share of a step."""

    job: EngineJob
    count: int
    """How many of the job's pending tokens are computed."""
    draft: Sequence[int] = ()
    """Speculative tokens that follow them."""
    backup: int | None = None
    """A copy of the job's sequence from before the step, where a draft can't be trimmed."""

    @property
    def outputs(self) -> int:
        job = self.job
        wanted = job.computed + self.count - job.outputs_from
        return max(0, min(self.count, wanted)) + len(self.draft)

    def chunk(self) -> Chunk:
        job = self.job
        assert job.sequence is not None
        tokens = job.tokens[job.computed : job.computed + self.count]
        tokens.extend(self.draft)
        return Chunk(job.sequence, job.computed, tokens, self.outputs)


class StepScheduler:
    """Each reply decodes one token a step, and chunks of prompts fill the rest of the batch.

    An auxiliary job gets every second step to itself, and so does a tile of an image.
    """

    def __init__(self, geometry: Geometry, sizer: StepSizer, splits: bool) -> None:
        """`splits` is false for an encoder, which must read an input in one step."""
        self._geometry = geometry
        self._sizer = sizer
        self._splits = splits
        self._was_auxiliary = self._was_tile = False
        self._shortest_first = False

    def schedule(self, running: Sequence[EngineJob], shared: bool) -> list[ScheduledChunk]:
        """A step is `shared` while any reply on the device is streaming, and so waits for it."""
        replies = [
            job for job in running if not (job.auxiliary or job.preparing or job.awaits_tile)
        ]

        def budget(job: EngineJob, room: int) -> int:
            return min(self._sizer.tokens(job), room) if shared and self._splits else room

        auxiliary = next((job for job in running if job.auxiliary), None)
        self._was_auxiliary = auxiliary is not None and not (self._was_auxiliary and replies)
        if auxiliary and self._was_auxiliary:
            most = budget(auxiliary, self._geometry.batch)
            if auxiliary.outputs_from < len(auxiliary.tokens):
                most = min(most, self._geometry.outputs)
            return [ScheduledChunk(auxiliary, min(auxiliary.next_chunk, most))]

        seeing = next((job for job in replies if job.tile), None)
        replies = [job for job in replies if not job.tile]
        self._was_tile = seeing is not None and not (self._was_tile and replies)
        if seeing and seeing.tile and self._was_tile:
            most = self._geometry.batch
            most = budget(seeing, most) if seeing.tile.layout.causal else most
            return [ScheduledChunk(seeing, min(seeing.next_chunk, most))]

        batch = [ScheduledChunk(job, 1) for job in replies if job.pending == 1]
        prompts = [job for job in replies if job.pending > 1]
        # Steps alternate between shortest first and oldest first, so a short prompt doesn't wait
        # for a long one, and a long one can't starve.
        self._shortest_first = not self._shortest_first
        if self._shortest_first:
            prompts.sort(key=lambda job: job.pending)
        room, taken = self._geometry.batch - len(batch), 0
        for job in prompts:
            if (left := budget(job, room) - taken) <= 0:
                break
            batch.append(ScheduledChunk(job, min(job.next_chunk, left)))
            taken += batch[-1].count
            room = budget(job, room)  # A later prompt mustn't lengthen this one's step.
        return batch
