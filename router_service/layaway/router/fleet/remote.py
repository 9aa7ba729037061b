"""A worker that someone else runs."""

import asyncio
import logging
from time import monotonic

from layaway.router.fleet.link import Link
from layaway.router.fleet.stalls import Stall
from layaway.router.fleet.worker import Health, Registry, WorkerHandle
from layaway.shared.errors import Unavailable
from layaway.shared.settings import Settings
from layaway.v1 import worker_pb2

log = logging.getLogger(__name__)

# In seconds.
_REMEMBER_MODELS = 600
_REDIAL = 0.25
_REDIAL_DUPLICATE = 2.0


class RemoteWorker(WorkerHandle):
    def __init__(self, address: str, registry: Registry, settings: Settings) -> None:
        super().__init__(address, registry, settings.stall_timeout)
        self.address = address
        self.duplicate = False
        """Another address of this same worker is in use."""
        self.tried = asyncio.Event()
        """Set once it has answered, or failed to."""
        self._settings = settings
        self._unlisted_at: float | None = None
        self.view.unavailable = "it has not answered yet"

    @property
    def health(self) -> Health:
        health = super().health
        return Health.DRAINING if self._unlisted_at and health is Health.READY else health

    @property
    def listed(self) -> bool:
        return self._unlisted_at is None

    def set_listed(self, listed: bool) -> None:
        """One that has left DNS gets no new work, and is followed until it has drained."""
        if listed == (self._unlisted_at is not None):
            self._unlisted_at = None if listed else monotonic()
            self.view.leaving = not listed
            self._notify()

    async def run(self) -> None:
        while self._unlisted_at is None or self._keeps_a_model_known(self._unlisted_at):
            if self._unlisted_at is None:
                await self._follow(Link(self.address, self._settings.credential, self._settings))
                self.tried.set()
            await asyncio.sleep(_REDIAL_DUPLICATE if self.duplicate else _REDIAL)

    async def connect(self) -> Link:
        if self.link is None:
            raise Unavailable(f"worker {self.name} is down: {self.last_error or 'it has left'}")
        return self.link

    def _keeps_a_model_known(self, unlisted_at: float) -> bool:
        """While a model's last worker is being replaced, requests should wait and not fail."""
        return monotonic() - unlisted_at < _REMEMBER_MODELS and self._registry.is_last(self)

    def _accept(self, link: Link, status: worker_pb2.WorkerStatus) -> bool:
        if status.draining and status.instance == self.status.instance:
            # It has drained, and watching it again would keep it from exiting.
            return False
        self.duplicate = not self._registry.register(self, status)
        if self.duplicate:
            self.forget_status()
            return False
        log.info("worker %s is at %s", self.name, self.address)
        self.tried.set()
        return super()._accept(link, status)

    def _tick(self, link: Link) -> None:
        settings = self._settings
        grace = settings.drain_delay + settings.drain_timeout
        if self._unlisted_at and monotonic() - self._unlisted_at > grace:
            link.draining = True

    def _stalled(self, link: Link, stall: Stall) -> None:
        if link is self.link:
            # It can't be restarted from here, and may answer again while still unable to work.
            self.view.probation = True
            self._eject(stall.reason, max(self._stall_timeout, self._faults.fail()))
        super()._stalled(link, stall)

    def _unreachable(self, reason: str) -> None:
        self.duplicate = False
        if not self.last_error and not self.status.instance:
            log.warning(
                "can't reach the worker at %s, and will keep trying: %s", self.address, reason
            )
        super()._unreachable(reason)
        self._notify()
