"""GenerateOnce and GenerateBatch, which routers and workers both build on their Generate."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import aclosing
from typing import Any

from layaway.shared import limits
from layaway.shared.errors import InvalidArgument, LayawayError, drop_tracebacks
from layaway.shared.runtime.streams import stream_of
from layaway.v1 import generation_pb2 as pb

Events = AsyncGenerator[pb.GenerateResponse, None]
Emit = Callable[[pb.GenerateResponse], None]


def events_of(write: Callable[[Emit], Coroutine[Any, Any, pb.Result]]) -> Events:
    """`write` runs in a task of its own, so a client that stops reading holds no slot.

    What waits for such a client is one reply at most, which the model's context bounds.
    """

    async def to_the_end(emit: Emit) -> pb.GenerateResponse:
        return pb.GenerateResponse(result=await write(emit))

    return stream_of(to_the_end)


async def whole_reply(events: Events) -> pb.GenerateOnceResponse:
    whole = pb.GenerateOnceResponse()
    async with aclosing(events):
        async for event in events:
            add_event(whole, event)
    return whole


def add_event(whole: pb.GenerateOnceResponse, event: pb.GenerateResponse) -> None:
    if event.HasField("route"):
        whole.route.CopyFrom(event.route)
    elif event.HasField("result"):
        whole.result.CopyFrom(event.result)
    whole.logprobs.extend(event.token.logprobs)
    whole.traces.extend(event.token.traces)


async def batch_of_replies(
    batch: pb.GenerateBatchRequest, generate: Callable[[pb.GenerateRequest], Events]
) -> pb.GenerateBatchResponse:
    """The members run at once as ordinary requests, so a prefix they share is computed once."""
    if not batch.requests:
        raise InvalidArgument("requests is empty; give at least one")
    limits.check_size("requests", len(batch.requests), limits.BATCH_REQUESTS, "entries")

    async def item(member: pb.GenerateRequest) -> pb.BatchItem:
        try:
            return pb.BatchItem(reply=await whole_reply(generate(member)))
        except LayawayError as error:
            drop_tracebacks(error)
            return pb.BatchItem(error=pb.Error(code=error.code, message=str(error)))

    async with asyncio.TaskGroup() as group:
        items = [group.create_task(item(member)) for member in batch.requests]
    return pb.GenerateBatchResponse(items=[each.result() for each in items])
