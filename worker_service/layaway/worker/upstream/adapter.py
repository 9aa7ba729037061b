"""Admits requests, and reports the upstream to routers as a worker."""

import asyncio
import os
import uuid
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from time import monotonic_ns

from layaway.shared.changes import wait_for
from layaway.shared.errors import Code, LayawayError, NotFound, Overloaded, Unavailable
from layaway.shared.runtime.auth import current_caller
from layaway.shared.runtime.service import count_outcome
from layaway.shared.settings import Settings
from layaway.v1 import worker_pb2
from layaway.worker import metrics
from layaway.worker.upstream.catalogue import Catalogue
from layaway.worker.upstream.replica import UpstreamCall, UpstreamReplica

DEVICE = "upstream"

_HEARTBEAT_SECONDS = 0.8
_MIN_GAP_SECONDS = 0.1
# Routers charge a key only for work that a status has listed. Reporting it at once would hold up
# the request on its way to the upstream.
_ARRIVAL_REPORT_SECONDS = 0.05


class Adapter:
    def __init__(self, settings: Settings) -> None:
        (self.upstream,) = settings.upstreams
        self.name = settings.name or self.upstream.name
        self.catalogue = Catalogue(self.upstream, settings)
        self.draining = False
        self._open_calls = 0
        self._max_waiting = settings.max_waiting
        self._instance = uuid.uuid4().hex

    @asynccontextmanager
    async def admit(
        self, replica: UpstreamReplica, device: str, tokens: int, expected_tokens: int = 0
    ) -> AsyncIterator[UpstreamCall]:
        """Admits a request that runs the model, and counts it on every path out."""
        if device not in ("", self.name, DEVICE):
            raise NotFound(f"unknown device {device[:80]!r}; this worker is {self.name}")
        if self.draining:
            raise Unavailable(f"{self.name} is shutting down")
        if self._open_calls >= self._max_waiting:
            raise Overloaded(
                f"{self.name} has {self._max_waiting} unfinished requests, the limit (max_waiting)"
            )
        caller = current_caller.get()
        work = worker_pb2.Work(
            request_id=caller.request_id,
            call_id=caller.call_id,
            share=caller.share,
            running=True,
            prefill_tokens=tokens,
            expected_tokens=expected_tokens,
        )
        call = UpstreamCall(work, replica.model.loaded, tokens)
        replica.calls.append(call)
        self._open_calls += 1
        changed = self.catalogue.changes.notify
        report = asyncio.get_running_loop().call_later(_ARRIVAL_REPORT_SECONDS, changed)
        try:
            with (
                count_outcome(metrics.REQUESTS, replica.name),
                metrics.REQUEST.labels(replica.name).time(),
            ):
                yield call
        except LayawayError as error:
            if error.code is Code.UNAVAILABLE and not self.catalogue.outage:
                # The router asks next whether the upstream has died, or only failed this request.
                await self.catalogue.check()
            raise
        finally:
            replica.calls.remove(call)
            self._open_calls -= 1
            report.cancel()
            changed()

    async def drain(self) -> None:
        self.draining = True
        self.catalogue.changes.notify()
        await self.catalogue.changes.until(lambda: not self._open_calls)

    async def watch(self) -> AsyncGenerator[worker_pb2.WorkerStatus, None]:
        while True:
            changed, last = self.catalogue.changes.next, self.draining and not self._open_calls
            yield self.status()
            if last:
                return
            await asyncio.sleep(_MIN_GAP_SECONDS)
            await wait_for(changed, _HEARTBEAT_SECONDS - _MIN_GAP_SECONDS)

    def status(self, model: str = "") -> worker_pb2.WorkerStatus:
        catalogue = self.catalogue
        replicas = [catalogue.replica(model)] if model else catalogue.replicas.values()
        return worker_pb2.WorkerStatus(
            name=self.name,
            device=DEVICE,
            description=catalogue.dialect.name,
            pid=os.getpid(),
            instance=self._instance,
            draining=self.draining,
            outage=catalogue.outage,
            # An upstream's steps can't be seen, so the adapter keeps the time limits itself.
            device_progress=monotonic_ns(),
            models=[each.status(catalogue.dialect.name) for each in replicas],
        )
