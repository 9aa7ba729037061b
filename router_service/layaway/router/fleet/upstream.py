"""An upstream's adapter that is this router's child. It always runs, to follow the models there."""

import asyncio
import logging

from layaway.router.fleet.backoff import Backoff
from layaway.router.fleet.link import Link
from layaway.router.fleet.supervisor import Supervisor
from layaway.router.fleet.worker import Registry, WorkerHandle
from layaway.shared.errors import FailedPrecondition, LayawayError, Unavailable
from layaway.shared.settings import Settings
from layaway.shared.settings.upstream import UpstreamSettings
from layaway.v1 import worker_pb2

log = logging.getLogger(__name__)


class UpstreamWorker(WorkerHandle):
    def __init__(
        self,
        upstream: UpstreamSettings,
        supervisor: Supervisor,
        registry: Registry,
        settings: Settings,
    ) -> None:
        super().__init__(upstream.name, registry, settings.stall_timeout)
        self._upstream = upstream
        self._supervisor = supervisor
        self._tried = asyncio.Event()
        self._refusal: LayawayError | None = None

    async def started(self) -> None:
        """Waits for the adapter's first status. Raises if it refuses its settings."""
        await self._tried.wait()
        if self._refusal:
            raise self._refusal

    async def connect(self) -> Link:
        if not self.link:
            raise Unavailable(f"the adapter of {self.name} is restarting")
        return self.link

    async def run(self) -> None:
        backoff = Backoff(first=0.1, longest=30)
        while True:
            try:
                link = await self._supervisor.start_adapter(self._upstream).connect()
                backoff.reset()
                await self._follow(link)
            except LayawayError as error:
                self._refusal = error if isinstance(error, FailedPrecondition) else None
                self.last_error = f"its adapter can't start: {error}"
                log.error("upstream %s: %s", self.name, self.last_error)
                self._notify()
            finally:
                self._tried.set()
                await self._supervisor.stop(self.name)
            await asyncio.sleep(backoff.fail())

    def _on_status(self, link: Link, status: worker_pb2.WorkerStatus) -> None:
        super()._on_status(link, status)
        self._tried.set()
