"""Follows an upstream: whether it answers, and which models it has."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from time import monotonic

from layaway.shared import limits
from layaway.shared.changes import Changes
from layaway.shared.errors import LayawayError, ModelNotFound, ModelUnavailable, Unimplemented
from layaway.shared.settings import Settings
from layaway.shared.settings.models import ModelSettings
from layaway.shared.settings.upstream import UpstreamSettings
from layaway.worker.upstream.connection import Connection
from layaway.worker.upstream.dialects.base import Dialect, Listing, UpstreamModel
from layaway.worker.upstream.dialects.openai import OpenAiDialect
from layaway.worker.upstream.dialects.recognition import recognise
from layaway.worker.upstream.names import served_name
from layaway.worker.upstream.replica import UpstreamReplica

log = logging.getLogger(__name__)

_CHECK_SECONDS = 2
_CHECK_SECONDS_WHILE_DOWN = 0.5


class Catalogue:
    """Its replicas outlive an outage, so that requests for them wait rather than find no model."""

    def __init__(self, upstream: UpstreamSettings, settings: Settings) -> None:
        self.connection = Connection(upstream)
        self.dialect: Dialect = OpenAiDialect(self.connection)
        self.replicas: dict[str, UpstreamReplica] = {}
        self.outage = ""
        """Why the upstream can't be used now."""
        self.changes = Changes()
        self._upstream = upstream
        self._settings = settings
        self._inspected: dict[str, tuple[Listing, UpstreamModel | None]] = {}
        self._deadlines: set[asyncio.Timeout] = set()
        self._checking = asyncio.Lock()
        self._checked_at = 0.0

    def replica(self, name: str) -> UpstreamReplica:
        if name in ("", "auto") and self.replicas:
            return next(iter(self.replicas.values()))
        if name not in self.replicas:
            raise ModelNotFound(f"upstream {self._upstream.name} has no model {name[:80]!r}")
        return self.replicas[name]

    async def follow(self) -> None:
        while True:
            await asyncio.sleep(_CHECK_SECONDS_WHILE_DOWN if self.outage else _CHECK_SECONDS)
            await self.check()

    async def check(self) -> None:
        """Callers that wait together share the next check."""
        asked_at = monotonic()
        async with self._checking:
            if self._checked_at > asked_at:
                return
            self._checked_at = monotonic()
            try:
                with self.connection.reading():
                    await self._read_models()
            except TimeoutError:
                self._note_silence()
            except LayawayError as error:
                self._set_outage(str(error))
            else:
                self._set_outage("")

    @asynccontextmanager
    async def exchange(self) -> AsyncIterator[asyncio.Timeout]:
        """Surrounds a request to the upstream. Whoever hears from it moves the deadline on."""
        seconds = self._upstream.timeout
        if self.outage:
            raise self.connection.failure("is down")
        try:
            async with asyncio.timeout(seconds) as deadline:
                self._deadlines.add(deadline)
                try:
                    with self.connection.reading():
                        yield deadline
                finally:
                    self._deadlines.remove(deadline)
        except TimeoutError:
            silent = f"sent nothing for {seconds:g} s, the limit (timeout)"
            raise self.connection.failure("stopped answering" if self.outage else silent) from None

    async def _read_models(self) -> None:
        patience = self._settings.stall_timeout
        async with asyncio.timeout(patience):
            if not self._inspected:
                self.dialect = await recognise(self.connection, self._upstream)
            listings = await self.dialect.list_models()
        inspected = {}
        for listing in filter(_has_usable_id, listings[: limits.MAX_UPSTREAM_MODELS]):
            known = self._inspected.get(listing.id)
            if not known or known[0] != listing:
                async with asyncio.timeout(patience):
                    known = listing, await self._inspect(listing)
            inspected[listing.id] = known
        if inspected != self._inspected or not inspected:
            self._serve([model for _, model in inspected.values() if model])
            self._inspected = inspected

    async def _inspect(self, listing: Listing) -> UpstreamModel | None:
        try:
            return await self.dialect.inspect(listing)
        except (Unimplemented, ModelUnavailable) as error:
            log.warning("the model %s is left out: %s", listing.id, error)
            return None

    def _serve(self, models: list[UpstreamModel]) -> None:
        upstream, replicas = self._upstream, dict[str, UpstreamReplica]()
        for model in models:
            name, vouched = served_name(model.id, upstream, self._settings)
            if name in replicas:
                log.warning("the model %s is left out: another is served as %s", model.id, name)
                continue
            shape = ", ".join(filter(None, (f"on {self.dialect.name}", model.shape)))
            model = replace(
                model,
                # Routers mix a model of no stated shape with any other.
                shape="" if vouched or not (model.loaded or model.shape) else shape,
                slots=upstream.slots or model.slots,
                context=upstream.ctx or model.context,
                capabilities=frozenset(upstream.capabilities or model.capabilities),
            )
            settings = self._settings.models.get(name) or ModelSettings(source=model.id)
            replicas[name] = self.replicas.get(name) or UpstreamReplica(name, model, settings)
            replicas[name].update(model)
        if replicas.keys() != self.replicas.keys():
            log.info("%s serves %s", self.dialect.name, ", ".join(replicas) or "no model")
        self.replicas = replicas
        self.changes.notify()

    def _note_silence(self) -> None:
        """A server that is only busy is left to its requests' own time limit."""
        patience = self._settings.stall_timeout
        busy = self._deadlines and not self.dialect.answers_while_busy
        if busy or monotonic() - self.connection.heard_at < patience:
            return
        self._set_outage(f"upstream {self._upstream.name} hasn't answered for {patience:g} s")
        for deadline in self._deadlines:
            if not deadline.expired():
                deadline.reschedule(0)

    def _set_outage(self, outage: str) -> None:
        if outage:
            # What comes back may be another server, and has nothing cached.
            self._inspected = {}
            for replica in self.replicas.values():
                replica.forget_conversations()
        if outage != self.outage:
            log.log(logging.WARNING if outage else logging.INFO, "%s", outage or "it is back")
            self.outage = outage
            self.changes.notify()


def _has_usable_id(listing: Listing) -> bool:
    """Names reach logs, terminals and metric labels."""
    return listing.id.isprintable() and 0 < len(listing.id) <= limits.NAME_CHARACTERS
