"""Tells a worker that has stopped from one that is slow, by the progress that it reports."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from layaway.router.fleet.statuses import step_costs
from layaway.router.scheduling.request import Request
from layaway.v1 import worker_pb2

# These are multiples of `stall_timeout`. A GPU may compile kernels in the middle of a step, and a
# load can starve the status stream.
_STEP_PATIENCE = 6
_LOAD_PATIENCE = 24
_SLOWER_THAN_PREDICTED = 10
_LARGEST_BATCH = 8192


@dataclass(frozen=True, slots=True)
class Stall:
    reason: str
    in_steps: bool = False
    """The steps have stopped. A load that is under way waits for them, and isn't the cause."""


@dataclass(slots=True)
class _Progress:
    """How long a value has stood still while something was waiting for it to change."""

    value: Hashable = None
    idle_seconds: float = 0

    def update(self, value: Hashable, awaited: bool, seconds: float) -> float:
        self.idle_seconds = self.idle_seconds + seconds if awaited and value == self.value else 0
        self.value = value
        return self.idle_seconds


class StallDetector:
    """It counts only its own ticks, so the time for which a machine was suspended blames nobody."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._status = worker_pb2.WorkerStatus()
        self._silence = 0.0
        self._device = _Progress()
        self._load = _Progress()
        self._replies: dict[Request, _Progress] = {}

    def hear(self, status: worker_pb2.WorkerStatus) -> None:
        self._status, self._silence = status, 0

    def tick(self, seconds: float, requests: Sequence[Request]) -> Stall | None:
        """Returns what is wrong, if anything."""
        self._silence += seconds
        # A token shows that a load has ended, before any status does.
        writing = {request.model for request in requests if request.generated_tokens}
        loading = [it for it in self._status.models if it.loading and it.name not in writing]
        if self._silence > self._timeout * (_STEP_PATIENCE if loading else 1):
            return Stall(f"it has been silent for {self._silence:.0f} s")

        in_slots = [each for each in requests if each.needs_slot and not each.awaits_transfer]
        limit = self._timeout * _STEP_PATIENCE + _SLOWER_THAN_PREDICTED * self._longest_step()
        if self._device_idle_seconds(seconds, in_slots, bool(loading)) > limit:
            if self._status.step_seconds:
                return Stall(f"a step has made no progress for {limit:.0f} s", in_steps=True)
            return Stall(f"it has had work, and taken no step, for {limit:.0f} s", in_steps=True)
        if self._reply_idle_seconds(seconds, () if loading else in_slots) > limit:
            return Stall(f"a running reply has had no token for {limit:.0f} s", in_steps=True)
        limit = self._timeout * _LOAD_PATIENCE
        if self._load_idle_seconds(seconds, requests, loading) > limit:
            return Stall(f"loading {loading[0].name} has made no progress for {limit:.0f} s")
        return None

    def _device_idle_seconds(
        self, seconds: float, requests: Sequence[Request], loading: bool
    ) -> float:
        """During a load, requests may be waiting for it, so only another model's step counts."""
        status = self._status
        stepping = status.step_seconds > 0
        if loading:
            awaited = stepping and any(work.running for it in status.models for work in it.work)
        else:
            awaited = stepping or bool(requests)
        return self._device.update((self._steps(), status.device_progress), awaited, seconds)

    def _reply_idle_seconds(self, seconds: float, requests: Sequence[Request]) -> float:
        """A reply that is decoding should get a token from every step of the device.

        Another server may hold a whole tool call back, so its adapter keeps that time limit.
        """
        models = (model for model in self._status.models if not model.resumption.upstream)
        work = [each for model in models for each in model.work]
        decoding = {each.call_id for each in work if each.running and not each.prefill_tokens}
        self._replies = {
            request: self._replies.get(request) or _Progress()
            for request in requests
            if request.generated_tokens and request.id in decoding
        }
        # One long step holds up every reply, and is judged by the device's own progress.
        counted = seconds if self._status.step_seconds < self._timeout else 0
        idle = (it.update(one.generated_tokens, True, counted) for one, it in self._replies.items())
        return max(idle, default=0)

    def _load_idle_seconds(
        self, seconds: float, requests: Sequence[Request], loading: Sequence[worker_pb2.ModelStatus]
    ) -> float:
        """A model with no format yet is still being fetched, perhaps by another process."""
        status = self._status
        active = {it.name for it in status.models if it.state == worker_pb2.MODEL_STATE_ACTIVE}
        awaited = (
            status.HasField("load_progress")
            and any(model.format for model in loading)
            and any(request.model not in active for request in requests)
        )
        return self._load.update(status.load_progress, awaited, seconds)

    def _steps(self) -> int:
        return sum(model.steps for model in self._status.models)

    def _longest_step(self) -> float:
        return max(map(_longest_step_of, self._status.models), default=0)


def _longest_step_of(model: worker_pb2.ModelStatus) -> float:
    costs = step_costs(model.speed)
    context = max((work.context_tokens for work in model.work), default=0)
    prefill = min(_LARGEST_BATCH, sum(work.prefill_tokens for work in model.work))
    return costs.step_with(model.slots, context) + costs.prefill(prefill, context)
