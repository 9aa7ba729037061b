"""A worker that is this router's child. It runs only while it is of use."""

import asyncio
import logging
from contextlib import suppress
from copy import deepcopy
from time import monotonic

from layaway.router.fleet.child import Child
from layaway.router.fleet.devices import LocalDevice
from layaway.router.fleet.link import Link
from layaway.router.fleet.stalls import Stall
from layaway.router.fleet.supervisor import Supervisor
from layaway.router.fleet.worker import TICK, Health, Registry, WorkerHandle
from layaway.shared.errors import FailedPrecondition, LayawayError, Unavailable
from layaway.shared.settings import Settings
from layaway.v1 import worker_pb2

log = logging.getLogger(__name__)

_FIRST_START_SECONDS = 1.5
_LONGEST_START_SECONDS = 5.0
_START_TRIES = 3
# An empty worker exits after the first of these, or the second if it has yet to load anything.
_EMPTIED_SECONDS = 1.0
_UNUSED_SECONDS = 60.0
# A restart that can wait does so this long for an idle moment. After that, replies are resumed.
_IDLE_WAIT_SECONDS = 30.0
_FAULTS_BEFORE_RESTART = 2


class LocalWorker(WorkerHandle):
    def __init__(
        self, device: LocalDevice, supervisor: Supervisor, registry: Registry, settings: Settings
    ) -> None:
        super().__init__(device.name, registry, settings.stall_timeout)
        self._supervisor = supervisor
        self._child: Child | None = None
        self._settings = settings
        self._wanted = asyncio.Event()
        self._start: asyncio.Future[Link | LayawayError] | None = None
        self._start_seconds = _FIRST_START_SECONDS
        self._started_at = 0.0
        self._failed_starts = 0
        self._empty_seconds = 0.0
        self._has_loaded = False
        unstarted = worker_pb2.WorkerStatus(
            name=device.name, device=device.name, description=device.description
        )
        self._store_status(_with_models(unstarted, settings, settings))

    async def connect(self) -> Link:
        """Starts the process if need be, once however many callers race."""
        if self.link:
            return self.link
        if self._start is None:
            self._start = asyncio.get_running_loop().create_future()
            self._wanted.set()
        outcome = await asyncio.shield(self._start)
        if isinstance(outcome, LayawayError):
            raise outcome
        return outcome

    async def reconfigure(self, settings: Settings) -> None:
        """Gives it other models. If it refuses them, it drains and is started anew."""
        before, self._settings = self._settings, settings
        if self._wanted.is_set():
            with suppress(LayawayError):
                await self.connect()
        link, child = self.link, self._child
        if link and child and child.settings.models != settings.models:
            try:
                await child.set_models(settings.models)
                await self.refresh()
            except LayawayError as error:
                if link is self.link:
                    self._retire(link, f"it didn't take the new models: {error}")
        if not self.link:
            self._store_status(_with_models(self.status, before, settings))
            self._notify()

    async def run(self) -> None:
        while True:
            await self._wanted.wait()
            while self._ejection:
                await asyncio.sleep(0.02)
            try:
                await self._run_once()
            except LayawayError as error:
                self._start_failed(error)

    async def _run_once(self) -> None:
        self._started_at, self._empty_seconds, self._has_loaded = monotonic(), 0, False
        self._child = child = self._supervisor.start_worker(self.name)
        link: Link | None = None
        try:
            link = await child.connect()
            await self._follow(link)
        finally:
            orderly = link is not None and not self._went_down
            ending = await self._supervisor.stop(self.name, orderly)
        log.info("worker %s %s", self.name, ending)
        if self._started_at:
            raise Unavailable(f"it {ending} as it started")
        if self._went_down:
            self.outages[0].cause += f", and its process {ending}"

    def _start_failed(self, error: LayawayError) -> None:
        """A death may be bad luck, and is tried again; a refusal would only be repeated."""
        self._failed_starts += 1
        if isinstance(error, Unavailable) and self._failed_starts < _START_TRIES:
            return
        self._failed_starts = 0
        self.last_error = f"worker {self.name} can't start: {error}"
        log.error("%s", self.last_error)
        pause = self._deaths.fail() + 15
        for model in self.view.replicas:
            self.view.stats[model].avoid_until = monotonic() + pause
        self._end_start(FailedPrecondition(self.last_error))

    def _end_start(self, outcome: Link | LayawayError) -> None:
        self._wanted.clear()
        if self._start:
            self._start.set_result(outcome)
            self._start = None

    def _health_without_link(self) -> Health:
        return Health.STARTING if self._wanted.is_set() else Health.STOPPED

    def _accept(self, link: Link, status: worker_pb2.WorkerStatus) -> bool:
        # A longer start was a download, which the next one won't repeat.
        self._start_seconds = min(monotonic() - self._started_at, _LONGEST_START_SECONDS)
        self._started_at = self._failed_starts = 0
        log.info("worker %s started, with pid %d", self.name, status.pid)
        self._end_start(link)
        return super()._accept(link, status)

    def _store_status(self, status: worker_pb2.WorkerStatus) -> None:
        self._has_loaded |= any(m.state != worker_pb2.MODEL_STATE_COLD for m in status.models)
        self.view.start_seconds = 0 if status.pid else self._start_seconds
        super()._store_status(status)

    def _tick(self, link: Link) -> None:
        models = self.status.models
        idle = not (self.view.requests or any(model.loading or model.work for model in models))
        empty = idle and all(model.state == worker_pb2.MODEL_STATE_COLD for model in models)
        self._empty_seconds = self._empty_seconds + TICK if empty else 0
        if self._empty_seconds >= (_EMPTIED_SECONDS if self._has_loaded else _UNUSED_SECONDS):
            self._retire(link, "it holds no model")
        elif self._supervisor.spins_beside_laya(self.name):
            waited = monotonic() - (self._supervisor.laya_loaded_at or 0)
            if idle or waited > _IDLE_WAIT_SECONDS:
                self._retire(link, "it must share its cores with Laya from now on")
                self._wanted.set()

    def _stalled(self, link: Link, stall: Stall) -> None:
        # A worker that stalls while draining will never finish, so it is killed like any other.
        link.draining = False
        super()._stalled(link, stall)

    def _retire(self, link: Link, reason: str) -> None:
        log.info("stopping worker %s: %s", self.name, reason)
        link.draining = True
        self.disconnect(link, reason)

    def fault(self, error: LayawayError) -> None:
        super().fault(error)
        # While other replies get tokens from it, the request is the likelier cause: no restart.
        working = sum(request.generated_tokens > 0 for request in self.view.requests) > 1
        if self.link and self._faults.failures >= _FAULTS_BEFORE_RESTART and not working:
            self._mark_down(self.link, f"it keeps failing: {error}", in_steps=True)

    def _mark_down(self, link: Link, reason: str, *, in_steps: bool = False) -> None:
        if link is self.link and not link.draining:
            self._wanted.set()
        super()._mark_down(link, reason, in_steps=in_steps)


def _with_models(
    last: worker_pb2.WorkerStatus, before: Settings, settings: Settings
) -> worker_pb2.WorkerStatus:
    """The status of a worker with no process. What is known of unchanged models is kept."""
    known = {model.name: model for model in last.models}
    status = deepcopy(last)
    del status.models[:]
    for name, table in settings.models.items():
        if not table.runs_on(status.device):
            continue
        model = settings.model(name)
        if name in known and before.models.get(name) == table:
            status.models.append(known[name])
        else:
            status.models.add(name=name, state=worker_pb2.MODEL_STATE_COLD, slots=model.slots or 0)
        status.models[-1].aliases[:] = model.aliases
        status.models[-1].resumption.continues_text = True
    return status
