"""Brings a machine's models into line with its assignment."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable, Sequence

from layaway.router.fleet.backoff import Backoff
from layaway.router.joining import manifests
from layaway.router.joining.machine.copying import Copier
from layaway.router.joining.machine.sources import HubSource
from layaway.router.joining.machine.store import WeightStore
from layaway.shared.errors import InvalidArgument, LayawayError
from layaway.shared.settings.models import ModelSettings
from layaway.v1 import fleet_pb2 as pb

log = logging.getLogger(__name__)

_ROUNDS_BEFORE_THE_HUB = 4
"""A router that is only restarting is back by then."""


class MachineModels:
    def __init__(
        self,
        store: WeightStore,
        copier: Copier,
        devices: Sequence[str],
        serve: Callable[[dict[str, ModelSettings]], Awaitable[None]],
    ) -> None:
        self._store = store
        self._copier = copier
        self._devices = devices
        self._serve = serve
        self._served: dict[str, ModelSettings] = {}

    async def follow(self, assigned: Sequence[pb.FleetModel]) -> None:
        """Runs until all are served. A model's old version serves while the new one is copied."""
        wanted = {it.name: settings for it in assigned if (settings := self._settings(it))}
        pending = [model for model in assigned if model.name in wanted]
        ggufs = [gguf for model in pending for gguf in model.files.values()]
        self._expect(ggufs, True)
        await self._switch(wanted, {})
        backoff = Backoff(first=1, longest=60)
        while True:
            for model in list(pending):
                if await self._copy(model, backoff.failures >= _ROUNDS_BEFORE_THE_HUB):
                    await self._switch(wanted, {model.name: wanted[model.name]})
                    pending.remove(model)
                    log.info("ready to serve %s", model.name)
            if not pending:
                break
            await asyncio.sleep(backoff.fail())
        self._store.keep_only(ggufs)

    def _settings(self, model: pb.FleetModel) -> ModelSettings | None:
        """None for a model that this machine can't run."""
        files = {key: self._store.copies_of(it) for key, it in model.files.items() if it.parts}
        self._expect(model.files.values(), False)
        try:
            settings = manifests.read_settings(model, {k: it[0].path for k, it in files.items()})
        except InvalidArgument as error:
            log.error("can't run %s: %s", model.name, error)
            return None
        return settings if any(map(settings.runs_on, self._devices)) else None

    async def _copy(self, model: pb.FleetModel, may_ask_the_hub: bool) -> bool:
        copies = (it for gguf in model.files.values() for it in self._store.copies_of(gguf))
        if size := sum(it.file.size for it in copies if not it.path.exists()):
            log.info("getting %s, which has %.0f MB", model.name, size / 1e6)
        self._expect(model.files.values(), True)
        try:
            for _, gguf in sorted(model.files.items()):
                last_resorts = [HubSource(gguf)] if may_ask_the_hub else []
                for copy in self._store.copies_of(gguf):
                    await self._copier.copy(copy, last_resorts)
        except (LayawayError, OSError) as error:
            log.warning("can't copy %s, and will try again: %s", model.name, error)
            self._expect(model.files.values(), False)
            return False
        return True

    def _expect(self, ggufs: Iterable[pb.FleetGguf], growing: bool) -> None:
        self._copier.expect([it for gguf in ggufs for it in self._store.copies_of(gguf)], growing)

    async def _switch(
        self, wanted: dict[str, ModelSettings], ready: dict[str, ModelSettings]
    ) -> None:
        """An old version takes the new aliases, since its own may have gone to another model."""
        known = self._served | ready
        self._served = {
            name: known[name].model_copy(update={"aliases": settings.aliases})
            for name, settings in wanted.items()
            if name in known
        }
        await asyncio.shield(self._serve(self._served))
