"""Reads a running server's configuration again, and applies what can change without a restart."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from typing import Any

from prometheus_client import Counter

from layaway.shared.errors import ConfigurationError, FailedPrecondition, LayawayError
from layaway.shared.runtime.certificates import TLS_FILES, Certificates, read_pems
from layaway.shared.settings import Settings
from layaway.shared.settings.source import SettingsSource

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Reloaded:
    """Settings by their keys in the file. Values are left out, because some are secret."""

    applied: list[str]
    need_restart: list[str]


class Reloader:
    def __init__(
        self,
        settings: Settings,
        source: SettingsSource,
        reloadable: Collection[str],
        reconfigure: Callable[[Settings], Awaitable[Collection[str]]],
        certificates: Certificates,
        reloads: Counter | None,
    ) -> None:
        self.asked = asyncio.Event()
        """Set it to ask for a reload without waiting for the outcome."""
        self._running = settings
        self._source = source
        self._reloadable = reloadable
        self._reconfigure = reconfigure
        self._certificates = certificates
        self._lock = asyncio.Lock()
        self._counts = {it: reloads.labels(it) for it in ("ok", "failed")} if reloads else {}

    async def follow(self, interval: float) -> None:
        """Runs for ever, reloading when asked or, with an `interval`, when a file has changed."""
        seen: object = None
        while True:
            try:
                await asyncio.wait_for(self.asked.wait(), interval or None)
            except TimeoutError:
                before, seen = seen, await asyncio.to_thread(self._contents)
                if seen == before or seen == (self._running, self._certificates.pems):
                    continue
            self.asked.clear()
            try:
                await self.reload()
            except LayawayError as error:
                # A hub that was down may be back at the next look.
                seen = seen if isinstance(error, FailedPrecondition) else None
                self._source.report(str(error))
            except Exception as error:
                log.exception("the reload failed")
                self._source.report(repr(error))
            else:
                self._source.report("")

    async def reload(self) -> Reloaded:
        async with self._lock:
            try:
                outcome = await self._apply(await asyncio.to_thread(self._source.read))
            except LayawayError as error:
                log.error("the reload changed nothing: %s", error)
                self._count("failed")
                raise
        self._count("ok")
        log.info("reloaded: %s", ", ".join(outcome.applied) or "nothing to apply")
        if outcome.need_restart:
            log.warning("these need a restart: %s", ", ".join(outcome.need_restart))
        return outcome

    async def _apply(self, wanted: Settings) -> Reloaded:
        """Whatever can fail comes before anything is changed."""
        running = self._running
        fields = {*self._reloadable, *(TLS_FILES if _same_kind_of_tls(running, wanted) else ())}
        settings = running.model_copy(update={name: getattr(wanted, name) for name in fields})
        pems = read_pems(settings)
        held_back = await self._reconfigure(settings)
        renewed = ["certificates"] if self._certificates.replace(settings, pems) else []
        self._running = settings
        return Reloaded(
            applied=[it for it in _differences(running, settings) if it not in held_back] + renewed,
            need_restart=list(dict.fromkeys([*_differences(settings, wanted), *held_back])),
        )

    def _count(self, outcome: str) -> None:
        if counter := self._counts.get(outcome):
            counter.inc()

    def _contents(self) -> object:
        try:
            settings = self._source.read()
            return settings, read_pems(settings)
        except ConfigurationError as error:
            return str(error)


def _same_kind_of_tls(old: Settings, new: Settings) -> bool:
    return all(bool(getattr(old, name)) == bool(getattr(new, name)) for name in TLS_FILES)


def _differences(old: Settings, new: Settings) -> list[str]:
    keys = []
    for name, field in Settings.model_fields.items():
        before, after = getattr(old, name), getattr(new, name)
        if name == "models":
            keys += [f"models.{each}" for each in _changed_entries(before, after)]
        elif before != after:
            keys.append(field.alias or name)
    return keys


def _changed_entries(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    return [name for name in old | new if old.get(name) != new.get(name)]
