"""Turns the `--worker` and `--scorer` settings into addresses, as they change."""

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable, Collection, Sequence
from typing import TypeAlias

from layaway.shared.runtime.listeners import join_address
from layaway.shared.settings.router import DNS_PREFIX

log = logging.getLogger(__name__)

Resolver: TypeAlias = Callable[[str, int], Awaitable[Collection[str]]]
"""From a name and a port to `HOST:PORT` addresses. Raises OSError."""

_LOOKUP_TIMEOUT = 5
_NO_ADDRESS = (socket.EAI_NONAME, socket.EAI_NODATA)
"""DNS works, and says that the name has no address. So it is for a Service with no ready pod."""


async def system_resolver(name: str, port: int) -> Collection[str]:
    found = await asyncio.get_running_loop().getaddrinfo(name, port, type=socket.SOCK_STREAM)
    return {join_address(str(address[0]), port) for *_, address in found}


class Discovery:
    def __init__(self, targets: Sequence[str], resolver: Resolver) -> None:
        self._resolver = resolver
        self._names: dict[str, list[str]] = {}
        self._failing: set[str] = set()
        self.retarget(targets)

    def retarget(self, targets: Sequence[str]) -> None:
        """A name that stays keeps its last answer."""
        self._static = [each for each in targets if not each.startswith(DNS_PREFIX)]
        names = [each.removeprefix(DNS_PREFIX) for each in targets if each not in self._static]
        self._names = {name: self._names.get(name, []) for name in names}

    @property
    def changes(self) -> bool:
        return bool(self._names)

    async def addresses(self) -> list[str]:
        await asyncio.gather(*map(self._look_up, self._names))
        found = (address for addresses in self._names.values() for address in addresses)
        return list(dict.fromkeys([*self._static, *found]))

    async def _look_up(self, target: str) -> None:
        """A failure keeps the last answer: an outage of DNS is no outage of what it names."""
        name, _, port = target.rpartition(":")
        try:
            async with asyncio.timeout(_LOOKUP_TIMEOUT):
                self._names[target] = sorted(await self._resolver(name, int(port)))
        except (OSError, UnicodeError) as error:
            if isinstance(error, socket.gaierror) and error.errno in _NO_ADDRESS:
                self._names[target] = []
            if target not in self._failing:
                log.warning("can't resolve %s, and will keep trying: %s", name, error)
            self._failing.add(target)
        else:
            self._failing.discard(target)
