"""The worker as a server runs it: start-up, draining and shutdown."""

import asyncio
import logging
import os
import socket
from collections.abc import Collection
from contextlib import suppress

import grpc
from prometheus_client import REGISTRY

from layaway.shared.errors import LayawayError
from layaway.shared.runtime.auth import InternalGate
from layaway.shared.runtime.service import Service
from layaway.shared.settings import Settings
from layaway.v1 import worker_pb2_grpc
from layaway.worker import metrics
from layaway.worker.api.gauges import WorkerGauges
from layaway.worker.api.peers import TicketGate
from layaway.worker.api.servicer import WorkerServicer
from layaway.worker.api.status import StatusReporter
from layaway.worker.devices import Device
from layaway.worker.residency.model import Model
from layaway.worker.worker import Worker

log = logging.getLogger(__name__)

_STUCK_SECONDS = 300
_SAVING_SECONDS = 30


class WorkerService(Service):
    grpc_name = "layaway.v1.WorkerService"
    reloadable = ("models",)
    reloads = metrics.RELOADS

    def __init__(self, settings: Settings, device: Device) -> None:
        self.gate = InternalGate(settings)
        self._settings = settings
        name = settings.name or f"{socket.gethostname()}/{device.name}"
        self._worker = Worker(name, device, settings)
        self.rpc_gates = {"FetchState": TicketGate(self._worker.tickets)}
        self._reporter = StatusReporter(self._worker)
        self._sweeper = asyncio.create_task(self._worker.residency.sweep())
        self._budgeter = asyncio.create_task(self._worker.follow_free_memory(settings))
        self._scanned = self._worker.store.open()
        REGISTRY.register(WorkerGauges(self._worker))

    def register(self, server: grpc.aio.Server) -> None:
        servicer = WorkerServicer(self._worker, self._reporter, self._settings)
        worker_pb2_grpc.add_WorkerServiceServicer_to_server(servicer, server)  # type: ignore[arg-type]

    def alive(self) -> bool:
        return self._worker.thread.step_seconds < _STUCK_SECONDS

    async def start(self) -> None:
        """Inspects every model or, with `preload`, activates those that fit.

        A failed preload stops the worker, so that it never replaces a healthy one in a rollout. Any
        other failure is logged, and the model is tried again when a request needs it.
        """
        residency = self._worker.residency
        for model in self._worker.models.values():
            if self._settings.preload:
                await residency.facts(model)
                if not self._would_evict(model):
                    await residency.activate(model)
            else:
                with suppress(LayawayError):
                    await residency.facts(model)
        await asyncio.wrap_future(self._scanned)

    async def reconfigure(self, settings: Settings) -> Collection[str]:
        """With `preload`, new models that fit are activated. One that fails waits for a request."""
        for model in await self._worker.set_models(settings):
            if settings.preload and not self._would_evict(model):
                with suppress(LayawayError):
                    await self._worker.residency.activate(model)
        return ()

    async def drain(self) -> None:
        """Finishes the requests, then waits for routers to copy sessions away and disconnect."""
        try:
            await self._worker.drain(self._settings.drain_timeout / 2)
            await self._worker.changes.until(lambda: not self._reporter.watchers)
        finally:
            self._reporter.close()

    async def close(self) -> None:
        self._sweeper.cancel()
        self._budgeter.cancel()
        try:
            await asyncio.wait_for(self._worker.close(), _SAVING_SECONDS)
        except TimeoutError:
            log.error("gave up saving cached state after %d s", _SAVING_SECONDS)
        if loading := [model.name for model in self._worker.residency.models if model.loading]:
            # A normal exit would wait for the loading thread, and a download can take hours.
            # Partial files are ignored at the next start.
            log.info("leaving while %s loads", ", ".join(loading))
            os._exit(0)

    def _would_evict(self, model: Model) -> bool:
        residency = self._worker.residency
        needed = residency.required_bytes(model)
        return needed <= residency.memory_budget < residency.used_bytes + needed
