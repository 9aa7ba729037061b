"""Keeps the work on one caller's large input from stalling everyone else's streams.

A thread alone isn't enough: Python can't switch threads inside one call to native code, such as
converting a list. So work that is sent here must also take long lists in `slices`.
"""

import asyncio
import contextvars
from collections.abc import Callable, Iterator, MutableSequence, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import TypeVar

from layaway.shared.runtime.auth import Caller, current_caller

T = TypeVar("T")

_LARGE_BYTES = 64 << 10
_SLICE = 8192


async def offload(work: Callable[[], T]) -> T:
    """Runs `work` on the thread of the caller's key, so that one key takes one core at most."""
    thread = _thread_of(current_caller.get(Caller()).tenant)
    return await asyncio.wrap_future(thread.submit(contextvars.copy_context().run, work))


async def offload_if_large(size: int, work: Callable[[], T]) -> T:
    """Work on a few bytes costs less than changing threads, so it runs at once."""
    return await offload(work) if size > _LARGE_BYTES else work()


def slices(items: Sequence[T]) -> Iterator[Sequence[T]]:
    for start in range(0, len(items), _SLICE):
        yield items[start : start + _SLICE]


def entries(items: Sequence[T]) -> Iterator[T]:
    """The items one by one, with a chance to switch threads after each slice."""
    for part in slices(items):
        yield from part


def extend(field: MutableSequence[T], items: Sequence[T]) -> None:
    """Fills a repeated field. Protobuf would convert all of a list, or a generator, in one call."""
    for part in slices(items):
        field.extend(part)


@lru_cache(64)
def _thread_of(tenant: str) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "offload")
