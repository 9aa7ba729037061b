"""Turns work that reports as it goes into a stream."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


async def stream_of(
    work: Callable[[Callable[[T], None]], Coroutine[Any, Any, T]],
) -> AsyncGenerator[T, None]:
    """What `work` emits, and then what it returns.

    It has a task of its own, so a slow reader doesn't hold it up. Closing the stream cancels it.
    """
    emitted: asyncio.Queue[T | None] = asyncio.Queue()
    running = asyncio.create_task(work(emitted.put_nowait))
    running.add_done_callback(lambda _: emitted.put_nowait(None))
    try:
        while (item := await emitted.get()) is not None:
            yield item
        yield running.result()
    finally:
        running.cancel()
        await asyncio.gather(running, return_exceptions=True)
