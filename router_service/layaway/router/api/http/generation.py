"""Generates one reply or several at once, as events or whole."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from layaway.router.api.http.protocol import Call
from layaway.shared import limits
from layaway.shared.replies import add_event
from layaway.v1 import generation_pb2 as pb

IndexedEvents = AsyncGenerator[tuple[int, pb.GenerateResponse], None]
"""Each with the index of its request."""

_SESSION_HEADERS = (
    *("session-id", "session_id"),  # Codex
    *("x-session-id", "x-session-affinity"),  # opencode
    "x-claude-code-session-id",
)


async def collect(call: Call, *requests: pb.GenerateRequest) -> list[pb.GenerateOnceResponse]:
    replies = [pb.GenerateOnceResponse() for _ in requests]
    async for index, event in generate(call, requests):
        add_event(replies[index], event)
    return replies


def generate(call: Call, requests: Sequence[pb.GenerateRequest]) -> IndexedEvents:
    for request in requests:
        request.prompt_cache_key = _prompt_cache_key(call, request)
    events = _one(call, 0, requests[0]) if len(requests) == 1 else _several(call, requests)
    call.resources.push_async_callback(events.aclose)
    return events


def _prompt_cache_key(call: Call, request: pb.GenerateRequest) -> str:
    """The body's key, or else the client's session header. It is only a hint, so a long one is cut.

    That header never becomes `session`. An agent runs several conversations under one id, and a
    session keeps only its latest.
    """
    keys = (request.prompt_cache_key, *map(call.headers.get, _SESSION_HEADERS))
    return next(filter(None, keys), "")[: limits.NAME_CHARACTERS]


async def _one(call: Call, index: int, request: pb.GenerateRequest) -> IndexedEvents:
    async with aclosing(call.gateway.generate(request, call.caller)) as events:
        async for event in events:
            yield index, event


async def _several(call: Call, requests: Sequence[pb.GenerateRequest]) -> IndexedEvents:
    """They run at once, so that a prompt they share is computed once. One failure ends them all."""
    queue: asyncio.Queue[tuple[int, pb.GenerateResponse] | Exception | None] = asyncio.Queue(64)

    async def relay(index: int, request: pb.GenerateRequest) -> None:
        try:
            async with aclosing(_one(call, index, request)) as events:
                async for item in events:
                    await queue.put(item)
            await queue.put(None)
        except Exception as error:
            await queue.put(error)

    tasks = [asyncio.create_task(relay(*each)) for each in enumerate(requests)]
    try:
        for _ in tasks:
            while (item := await queue.get()) is not None:
                if isinstance(item, Exception):
                    raise item
                yield item
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
