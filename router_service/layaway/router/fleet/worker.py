"""What local and remote workers share: following the status stream, and judging health."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections import deque
from contextlib import suppress
from copy import deepcopy
from enum import Enum
from time import monotonic, time
from typing import Protocol

from layaway.router import metrics
from layaway.router.fleet.backoff import Backoff
from layaway.router.fleet.link import Link
from layaway.router.fleet.load_failures import LoadFailures
from layaway.router.fleet.stalls import Stall, StallDetector
from layaway.router.fleet.statuses import update_view
from layaway.router.scheduling.view import WorkerView
from layaway.shared import limits
from layaway.shared.errors import DeadlineExceeded, LayawayError
from layaway.v1 import worker_pb2
from layaway.v1.router_pb2 import WorkerOutage

log = logging.getLogger(__name__)

TICK = 0.25
_OUTAGES_KEPT = 8


class Health(Enum):
    STOPPED = "stopped"
    STARTING = "starting"
    READY = "ready"
    DRAINING = "draining"
    DOWN = "down"


class Loss(Enum):
    """Why a worker dropped a call."""

    DIED = "died"
    FAULTED = "faulted"
    DRAINED = "drained"


class Registry(Protocol):
    """The fleet, as one of its workers sees it."""

    def changed(self, worker: "WorkerHandle") -> None: ...

    def register(self, worker: "WorkerHandle", status: worker_pb2.WorkerStatus) -> bool:
        """Names a remote worker. False if it is one that is known already at another address."""

    def is_last(self, worker: "WorkerHandle") -> bool:
        """Whether it has a model that no other worker offers."""


class WorkerHandle(ABC):
    """The router's side of one worker. It outlives the worker's processes and connections."""

    def __init__(self, name: str, registry: Registry, stall_timeout: float) -> None:
        self.view = WorkerView(name)
        self.status = worker_pb2.WorkerStatus()
        """The latest, which outlives the link."""
        self.link: Link | None = None
        self.last_error = ""
        self.drained = False
        self.restarts = 0
        self.outages: deque[WorkerOutage] = deque(maxlen=_OUTAGES_KEPT)
        """Newest first."""
        self._registry = registry
        self._stall_timeout = stall_timeout
        self._went_down = False
        self._ejection: asyncio.TimerHandle | None = None
        """Set while it is out of rotation. It fires when the back-off is over."""
        self._ejected_link: Link | None = None
        self._deaths = Backoff(first=0.1, longest=30)
        self._faults = Backoff(first=0.25, longest=30)
        self._load_failures = LoadFailures(self.view, self._notify)
        self._activations: dict[str, Backoff] = {}

    @property
    def name(self) -> str:
        return self.view.name

    @property
    def health(self) -> Health:
        if self._ejection or self.status.outage:
            return Health.DOWN
        if self.drained or (self.link and self.link.draining):
            return Health.DRAINING
        return Health.READY if self.link else self._health_without_link()

    @property
    def listed(self) -> bool:
        """The settings or DNS still name it."""
        return True

    @abstractmethod
    async def run(self) -> None:
        """Keeps in touch until it is cancelled, or the worker has left for good."""

    @abstractmethod
    async def connect(self) -> Link: ...

    def _health_without_link(self) -> Health:
        return Health.DOWN

    def model(self, name: str) -> worker_pb2.ModelStatus:
        found = (model for model in self.status.models if model.name == name)
        return next(found, worker_pb2.ModelStatus(name=name))

    def set_drained(self, drained: bool) -> None:
        self.drained = drained
        self._notify()

    def forget_status(self) -> None:
        self._store_status(worker_pb2.WorkerStatus())
        self._notify()

    def served(self, model: str) -> None:
        self._deaths.reset()
        self._faults.reset()
        self._activations.pop(model, None)
        self._load_failures.loaded(model)
        self.view.stats[model].avoid_until = 0
        self.view.probation = False
        self.last_error = ""

    async def refused(self, model: str) -> None:
        """Steers other requests away for a while, if a refusal came of a failed activation."""
        with suppress(LayawayError):
            await self.refresh()
        stats = self.view.stats[model]
        if self.model(model).last_error and stats.avoid_until <= monotonic():
            backoff = self._activations.setdefault(model, Backoff(15, 600))
            stats.avoid_until = monotonic() + backoff.fail()

    async def refresh(self) -> None:
        """Reads the status now, for a caller that can't wait for the stream."""
        if link := self.link:
            request = worker_pb2.GetInfoRequest()
            status = await link.ask(link.worker.GetInfo, request, timeout=self._stall_timeout)
            if link is self.link:
                self._on_status(link, status)

    async def diagnose(self, link: Link) -> Loss:
        """Finds out why a call on `link` failed. A dead worker is out of rotation on return."""
        if link is self.link:
            try:
                await self.refresh()
            except DeadlineExceeded:
                self._mark_down(link, "it stopped answering")
            except LayawayError:
                self._mark_down(link, "its connection broke")
        if link.draining:
            return Loss.DRAINED
        return Loss.DIED if link.cut_reason or self.status.outage else Loss.FAULTED

    def fault(self, error: LayawayError) -> None:
        """It answers, but failed a request. The failures of one batch count once."""
        if self._ejection:
            return
        cause = str(error)
        if any(replica.upstream for replica in self.view.replicas.values()):
            # Its words may quote the request, and every key can read the status.
            log.warning("worker %s: %s", self.name, cause)
            cause = "the router's log says why"
        self.view.probation = True
        self._eject(f"it failed a request: {cause}", self._faults.fail())

    def disconnect(self, link: Link, reason: str) -> None:
        link.cut(f"worker {self.name}: {reason}")
        if link is self.link:
            self.link = None
            self._store_status(_without_process(self.status))
            self._notify()

    async def _follow(self, link: Link) -> None:
        """Reads the status stream until the link is lost or given up, and then closes it."""
        stalls = StallDetector(self._stall_timeout)
        watchdog = asyncio.create_task(self._watch_for_stalls(link, stalls))
        try:
            with link.call(link.worker.WatchStatus, worker_pb2.WatchStatusRequest()) as statuses:
                async for status in statuses:
                    stalls.hear(status)
                    if link.cut_reason or (self.link is None and not self._accept(link, status)):
                        return
                    self._on_status(link, status)
            self._mark_down(link, "it ended its status stream")
        except LayawayError as error:
            self._mark_down(link, "its connection broke" if link is self.link else str(error))
        finally:
            watchdog.cancel()
            self.disconnect(link, "the router is shutting down")
            await link.close()

    async def _watch_for_stalls(self, link: Link, stalls: StallDetector) -> None:
        while not link.cut_reason:
            await asyncio.sleep(TICK)
            if stall := stalls.tick(TICK, self.view.requests):
                self._stalled(link, stall)
            elif link is self.link:
                self._tick(link)

    def _accept(self, link: Link, status: worker_pb2.WorkerStatus) -> bool:
        """Takes a link's first status. False declines the link."""
        self.link = link
        if self._went_down:
            self._went_down = False
            self.restarts += 1
            metrics.RESTARTS.labels(status.device).inc()
        return True

    def _on_status(self, link: Link, status: worker_pb2.WorkerStatus) -> None:
        link.draining |= status.draining
        self._store_status(status)
        self._notify()

    def _store_status(self, status: worker_pb2.WorkerStatus) -> None:
        if status.outage and not self.status.outage:
            self._note_outage(status.outage)
        self.status = status
        self.last_error = status.outage or self.last_error
        update_view(self.view, status, monotonic())
        for model in status.models:
            if model.state == worker_pb2.MODEL_STATE_ACTIVE:
                self._load_failures.loaded(model.name)

    def _tick(self, link: Link) -> None:  # noqa: B027
        """Runs every `TICK` seconds while the link is up."""

    def _stalled(self, link: Link, stall: Stall) -> None:
        self._mark_down(link, stall.reason, in_steps=stall.in_steps)

    def _mark_down(self, link: Link, reason: str, *, in_steps: bool = False) -> None:
        """`in_steps` means that the fault is known to lie in its steps, so no load is blamed."""
        if link is self.link and not link.draining:
            self._went_down = True
            link.fatal_load = "" if in_steps else self._load_failures.charge(self.status, reason)
            loading = f" while it loaded {link.fatal_load}" if link.fatal_load else ""
            self._note_outage(reason + loading)
            # Its back-off starts afresh if a model is at fault, or if it was writing tokens.
            if link.fatal_load or any(request.generated_tokens for request in self.view.requests):
                self._deaths.reset()
            self._eject(reason, self._deaths.fail())
        elif not (link.cut_reason or link.draining or self._went_down):
            self._unreachable(reason)
        self.disconnect(link, reason)

    def _note_outage(self, cause: str) -> None:
        cause = cause[: limits.STATUS_ERROR_CHARACTERS]
        self.outages.appendleft(WorkerOutage(unix_seconds=time(), cause=cause))

    def _unreachable(self, reason: str) -> None:
        self.last_error = reason

    def _eject(self, reason: str, seconds: float) -> None:
        if not (self._ejection and reason == self.last_error):
            log.warning("worker %s is out of rotation: %s", self.name, reason)
        self.last_error, self._ejected_link = reason, self.link
        loop = asyncio.get_running_loop()
        until = loop.time() + seconds
        if self._ejection:
            until = max(until, self._ejection.when())
            self._ejection.cancel()
        self._ejection = loop.call_at(until, self._end_ejection)
        self._notify()

    def _end_ejection(self) -> None:
        self._ejection = None
        self._notify()

    def _notify(self) -> None:
        match self.health:
            case Health.DOWN:
                self.view.unavailable = f"it is down: {self.last_error or 'it has not answered'}"
            case Health.DRAINING:
                self.view.unavailable = "it is draining"
            case _:
                self.view.unavailable = ""
                if self.link and self.link is not self._ejected_link:
                    self.last_error = ""  # It was about a connection or a process that has gone.
        serves = self.link is not None and not self.link.draining
        self.view.finishing = serves and self.health is Health.DRAINING
        self.view.reachable = self.link is not None
        self._registry.changed(self)


def _without_process(last: worker_pb2.WorkerStatus) -> worker_pb2.WorkerStatus:
    """What still holds of a worker that has gone: its models, speeds and saved conversations."""
    status = deepcopy(last)
    status.pid = status.memory_used_bytes = 0
    status.outage = ""
    for model in status.models:
        model.state, model.loading = worker_pb2.MODEL_STATE_COLD, False
        model.host_bytes = model.device_bytes = model.kv_used_tokens = 0
        model.ClearField("fit")
        del model.work[:]
    return status
