"""A joined machine's workers: a child for each device, which only the router may call."""

import asyncio
import logging
import secrets
from collections.abc import Sequence
from time import monotonic

from layaway.router.fleet.backoff import Backoff
from layaway.router.fleet.child import Child
from layaway.router.fleet.devices import LocalDevice
from layaway.router.fleet.supervisor import Supervisor
from layaway.shared.errors import LayawayError
from layaway.shared.runtime.certificates import TLS_FILES
from layaway.shared.settings import Settings
from layaway.shared.settings.models import ModelSettings
from layaway.shared.settings.server import ServerSettings

log = logging.getLogger(__name__)

_WATCH_SECONDS = 0.1
_HEALTHY_SECONDS = 60


class MachineWorkers:
    """Any machine's certificate passes a worker's TLS, so it is the key that keeps peers out."""

    def __init__(
        self, settings: Settings, devices: Sequence[LocalDevice], host: str, tls: ServerSettings
    ) -> None:
        self.key = secrets.token_urlsafe(32)
        first = settings.fleet_port
        self.ports = {it.name: first + n if first else 0 for n, it in enumerate(devices, 1)}
        """A worker comes back on the port that it had, so the router needn't be told."""
        self._supervisor = Supervisor(settings.model_copy(update={"models": {}}), devices)
        self._access = {name: getattr(tls, name) for name in TLS_FILES}
        self._access |= {"host": host, "service_key": self.key}
        self._children: dict[str, Child] = {}
        self._locks = {device: asyncio.Lock() for device in self.ports}

    async def start(self) -> None:
        """A worker that can't start the first time is an error."""
        await asyncio.gather(*map(self._start, self.ports))

    async def keep_running(self) -> None:
        await asyncio.gather(*map(self._keep_running, self.ports))

    async def set_models(self, models: dict[str, ModelSettings]) -> None:
        self._supervisor.settings = self._supervisor.settings.model_copy(update={"models": models})
        await asyncio.gather(*map(self._update, self.ports))

    async def stop(self) -> None:
        """The router moves their replies and conversations away meanwhile."""
        await asyncio.gather(*(self._supervisor.stop(it, orderly=True) for it in self.ports))

    async def _keep_running(self, device: str) -> None:
        backoff = Backoff(first=0.1, longest=30)
        while True:
            began = monotonic()
            while self._supervisor.is_alive(device):
                await asyncio.sleep(_WATCH_SECONDS)
            if ending := await self._supervisor.stop(device):
                log.warning("worker %s %s", device, ending)
            if monotonic() - began > _HEALTHY_SECONDS:
                backoff.reset()
            await asyncio.sleep(backoff.fail())
            try:
                await self._start(device)
            except LayawayError as error:
                log.error("worker %s can't start: %s", device, error)
                await self._supervisor.stop(device)

    async def _start(self, device: str) -> None:
        async with self._locks[device]:
            access = self._access | {"grpc_port": self.ports[device]}
            child = self._children[device] = self._supervisor.start_worker(device, access)
            link = await child.connect()
            await link.close()
            self.ports[device] = int(link.address.rpartition(":")[2])

    async def _update(self, device: str) -> None:
        """A worker that refuses is started anew, and then serves those models that it can."""
        async with self._locks[device]:
            child, models = self._children[device], self._supervisor.settings.models
            try:
                if child.alive and child.settings.models != models:
                    await child.set_models(models)
            except LayawayError as error:
                log.error("worker %s didn't take the new models: %s", device, error)
                await child.stop(self._supervisor.settings.drain_timeout)
