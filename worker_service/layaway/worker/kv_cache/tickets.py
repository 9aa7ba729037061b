"""The tickets with which another worker fetches a state that a router moves to it."""

import asyncio
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from layaway.shared.errors import Unauthenticated
from layaway.worker.kv_cache.export import StateExport

TICKET = "x-layaway-ticket"
"""The metadata that carries a ticket."""


class Tickets:
    """A ticket opens one state, once. It ends when it expires, or when its state is closed."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._unused: dict[str, StateExport] = {}

    @contextmanager
    def issue(self, export: StateExport) -> Iterator[str]:
        ticket = secrets.token_urlsafe(32)

        def expire() -> None:
            if self._unused.pop(ticket, None):
                export.close()

        expiry = asyncio.get_running_loop().call_later(self._seconds, expire)
        self._unused[ticket] = export
        try:
            yield ticket
        finally:
            expiry.cancel()
            expire()

    def check(self, headers: Mapping[str, str]) -> None:
        if headers.get(TICKET) not in self._unused:
            raise Unauthenticated("the ticket is missing, wrong, used or expired")

    def redeem(self, headers: Mapping[str, str]) -> StateExport:
        self.check(headers)
        return self._unused.pop(headers[TICKET])
