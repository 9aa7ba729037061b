"""A worker on a machine that has joined. The router chooses its name and which models count."""

import asyncio
from collections.abc import Mapping

from layaway.router.fleet.link import Link
from layaway.router.fleet.remote import RemoteWorker
from layaway.router.fleet.worker import Registry
from layaway.shared.settings import Settings
from layaway.shared.settings.server import ServerSettings
from layaway.v1 import worker_pb2

_REDIAL = 0.25


class JoinedWorker(RemoteWorker):
    """It outlives its machine's connections and addresses, until it is dismissed."""

    def __init__(self, name: str, registry: Registry, settings: Settings) -> None:
        super().__init__(name, registry, settings)
        self._credentials = ServerSettings()
        self._aliases: Mapping[str, list[str]] = {}
        self._dialled: Link | None = None
        self._attending = asyncio.Event()
        self._dismissed = False

    def dial(self, address: str, credentials: ServerSettings) -> None:
        """Its machine has connected. A link that is still good is left alone."""
        if (address, credentials) != (self.address, self._credentials):
            self.address, self._credentials = address, credentials
            self._hang_up("its machine has restarted or moved")
        self._attending.set()

    def stop_dialling(self) -> None:
        self._attending.clear()

    def dismiss(self, reason: str) -> None:
        """Ends its calls at once, and takes it out of the fleet."""
        self._dismissed = True
        self._attending.set()
        self._hang_up(reason)

    def limit_to(self, aliases: Mapping[str, list[str]]) -> None:
        """Takes the fleet's models by name. Whatever else it claims to have is ignored."""
        self._aliases = aliases
        self._store_status(self.status)
        self._notify()

    async def run(self) -> None:
        while await self._attending.wait() and not self._dismissed:
            self._dialled = Link(self.address, self._credentials.service_key, self._credentials)
            await self._follow(self._dialled)
            if not self._dismissed:
                await asyncio.sleep(_REDIAL)

    def _hang_up(self, reason: str) -> None:
        if link := self._dialled:
            link.draining = True  # It isn't a death, so its requests aren't suspected.
            self.disconnect(link, reason)

    def _store_status(self, status: worker_pb2.WorkerStatus) -> None:
        status.device = self.name.partition("/")[2]
        for index in reversed(range(len(status.models))):
            if (aliases := self._aliases.get(status.models[index].name)) is None:
                del status.models[index]
            else:
                status.models[index].aliases[:] = aliases
        super()._store_status(status)
