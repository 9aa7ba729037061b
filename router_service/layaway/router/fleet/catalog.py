"""The settings that a router runs with: its configuration, and the models that commands added."""

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TypeVar

from layaway.router.fleet.overlay import AddedModel, Overlay
from layaway.router.fleet.pulls import pull
from layaway.shared import limits
from layaway.shared.errors import FailedPrecondition, LayawayError, ModelNotFound, Overloaded
from layaway.shared.matching import plain_name
from layaway.shared.settings import Settings
from layaway.shared.settings.models import ModelSettings
from layaway.shared.text import join_names
from layaway.v1.router_pb2 import ModelProgress

Entry = TypeVar("Entry")
OnProgress = Callable[[ModelProgress], None]


class Catalog:
    """A change is fetched, checked and saved before it is applied, so a failure leaves no trace.

    `folder` is None for `layaway router`, whose workers have their models from elsewhere.
    """

    def __init__(
        self,
        configured: Settings,
        folder: Path | None,
        check: Callable[[Settings], None],
        apply: Callable[[Settings], Awaitable[None]],
    ) -> None:
        """`check` raises ConfigurationError for settings that the router can't run with."""
        self._check = check
        self._apply = apply
        self._configured = configured
        self._folder = folder
        self._overlay = Overlay.read(folder) if folder else Overlay()
        self.settings = self._overlay.over(configured)
        self._lock = asyncio.Lock()
        self._pulls = 0

    async def reconfigure(self, configured: Settings) -> None:
        settings = self._overlay.over(configured)
        self._check(settings)
        for name, model in settings.models.items() if self._folder else ():
            if model != self.settings.models.get(name):
                try:
                    await pull(name, model)
                except LayawayError as error:
                    raise type(error)(f"models.{name}: {error}") from None
        await self._commit(lambda overlay: overlay, configured)

    async def add(self, name: str, model: AddedModel, on_progress: OnProgress) -> None:
        """A model that is already served from this source is updated."""
        self._require_own_models()
        served = self.settings.models.get(name)
        if served and served.source == model.source and {*model.aliases} <= {*served.aliases}:
            await self.update(name, on_progress)
            return
        restores = (was := self._overlay.removed.get(name)) and was.source == model.source

        def add(overlay: Overlay) -> Overlay:
            self._require_free(name, *model.aliases)
            if restores and not model.aliases:
                return overlay.but(removed=_without(overlay.removed, name))
            if len(overlay.added) >= limits.MAX_ADDED_MODELS:
                raise FailedPrecondition(f"{len(overlay.added)} models were added, the limit")
            return overlay.but(added=overlay.added | {name: model})

        self._check(add(self._overlay).over(self._configured))
        await self._pull(name, model.table(), on_progress, refresh=False)
        await self._commit(add)

    async def update(self, name: str, on_progress: OnProgress) -> None:
        fingerprint = await self._pull(name, self.settings.models[name], on_progress, refresh=True)
        await self._commit(lambda it: it.but(revisions=it.revisions | {name: fingerprint}))

    async def remove(self, name: str) -> bool:
        """Returns whether the configuration names it."""

        def remove(overlay: Overlay) -> Overlay:
            table = self._configured.models.get(name)
            return Overlay(
                added=_without(overlay.added, name),
                removed=overlay.removed | ({name: table} if table else {}),
                revisions=_without(overlay.revisions, name),
            )

        await self._commit(remove)
        return name in self._configured.models

    def name_of(self, model: str) -> str:
        self._require_own_models()
        if name := self.settings.name_of(model) or self.settings.name_of(plain_name(model)):
            return name
        raise ModelNotFound(
            f"this server has no model {model!r} of its own; it has "
            f"{join_names(self.settings.models) or 'none'}"
        )

    def _require_own_models(self) -> None:
        if self._folder is None:
            raise FailedPrecondition(
                "this router runs no models itself; change its workers' configuration, and "
                "send them SIGHUP"
            )

    def _require_free(self, *names: str) -> None:
        for owner, model in self.settings.models.items():
            if taken := {owner, *model.aliases}.intersection(names):
                raise FailedPrecondition(
                    f"{min(taken)} already means the model {owner}; remove it, or use NAME=MODEL"
                )

    async def _pull(
        self, name: str, model: ModelSettings, on_progress: OnProgress, refresh: bool
    ) -> str:
        if self._pulls >= limits.MAX_PULLS:
            raise Overloaded(f"{self._pulls} models are being fetched, the limit")
        self._pulls += 1
        try:
            on_progress(ModelProgress(model=name, step="Looking for the model"))
            return (await pull(name, model, on_progress, refresh=refresh)).fingerprint
        finally:
            self._pulls -= 1

    async def _commit(
        self, change: Callable[[Overlay], Overlay], configured: Settings | None = None
    ) -> None:
        """It runs to its end, even if the caller leaves."""

        async def commit() -> None:
            async with self._lock:
                overlay, base = change(self._overlay), configured or self._configured
                settings = overlay.over(base)
                self._check(settings)
                if self._folder and overlay.added != self._overlay.added:
                    await asyncio.to_thread(overlay.write, self._folder)
                self._overlay, self._configured, self.settings = overlay, base, settings
                await self._apply(settings)

        await asyncio.shield(commit())


def _without(entries: dict[str, Entry], name: str) -> dict[str, Entry]:
    return {key: entry for key, entry in entries.items() if key != name}
