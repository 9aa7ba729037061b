"""Tells every waiter on the event loop that something has changed."""

import asyncio
from collections.abc import Callable
from contextlib import suppress


class Changes:
    def __init__(self) -> None:
        self.next = asyncio.Event()
        """Set by the next change. To miss none, save it before you read the state."""

    def notify(self) -> None:
        self.next.set()
        self.next = asyncio.Event()

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self.next.wait()


async def wait_for(event: asyncio.Event, seconds: float | None) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
