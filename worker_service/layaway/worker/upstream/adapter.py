"""Admits requests, and reports the upstream to routers as a worker."""

import asyncio
import os
import uuid
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from time import monotonic_ns

from layaway.shared.changes import wait_for
from layaway.shared.errors import Code, LayawayError, NotFound
from layaway.shared.runtime.auth import current_caller
from layaway.shared.settings import Settings
from layaway.v1 import worker_pb2
from layaway.worker.api.reporting import HEARTBEAT_SECONDS, MIN_GAP_SECONDS, write_work
from layaway.worker.intake import Intake
from layaway.worker.upstream.catalogue import Catalogue
from layaway.worker.upstream.replica import UpstreamCall, UpstreamReplica

DEVICE = "upstream"

# Routers charge a key only for work that a status has listed. Reporting it at once would hold up
# the request on its way to the upstream.
_ARRIVAL_REPORT_SECONDS = 0.05


class Adapter:
    def __init__(self, settings: Settings) -> None:
        (self.upstream,) = settings.upstreams
        self.name = settings.name or self.upstream.name
        self.catalogue = Catalogue(self.upstream, settings)
        self._intake = Intake(self.name, settings.max_waiting)
        self._open_calls = 0
        self._instance = uuid.uuid4().hex

    @asynccontextmanager
    async def admit(
        self, replica: UpstreamReplica, device: str, tokens: int, expected_tokens: int = 0
    ) -> AsyncIterator[UpstreamCall]:
        """Lists a request that runs the model, for the length of the block."""
        if device not in ("", self.name, DEVICE):
            raise NotFound(f"unknown device {device[:80]!r}; this worker is {self.name}")
        work = write_work(current_caller.get(), tokens, expected_tokens)
        work.running = True
        call = UpstreamCall(work, replica.model.loaded, tokens)
        changed = self.catalogue.changes.notify
        with self._intake.admit(replica.name, self._open_calls):
            replica.calls.append(call)
            self._open_calls += 1
            report = asyncio.get_running_loop().call_later(_ARRIVAL_REPORT_SECONDS, changed)
            try:
                yield call
            except LayawayError as error:
                if error.code is Code.UNAVAILABLE and not self.catalogue.outage:
                    # The router asks next whether the upstream has died, or only failed this one.
                    await self.catalogue.check()
                raise
            finally:
                replica.calls.remove(call)
                self._open_calls -= 1
                report.cancel()
                changed()

    async def drain(self) -> None:
        self._intake.draining = True
        self.catalogue.changes.notify()
        await self.catalogue.changes.until(lambda: not self._open_calls)

    async def watch(self) -> AsyncGenerator[worker_pb2.WorkerStatus, None]:
        while True:
            changed = self.catalogue.changes.next
            last = self._intake.draining and not self._open_calls
            yield self.status()
            if last:
                return
            await asyncio.sleep(MIN_GAP_SECONDS)
            await wait_for(changed, HEARTBEAT_SECONDS - MIN_GAP_SECONDS)

    def status(self, model: str = "") -> worker_pb2.WorkerStatus:
        catalogue = self.catalogue
        replicas = [catalogue.replica(model)] if model else catalogue.replicas.values()
        return worker_pb2.WorkerStatus(
            name=self.name,
            device=DEVICE,
            description=catalogue.dialect.name,
            pid=os.getpid(),
            instance=self._instance,
            draining=self._intake.draining,
            outage=catalogue.outage,
            # An upstream's steps can't be seen, so the adapter keeps the time limits itself.
            device_progress=monotonic_ns(),
            models=[each.status(catalogue.dialect.name) for each in replicas],
        )
