"""Streams replies in a protocol's own framing, and keeps the connection alive while they wait."""

import asyncio
import json
from time import monotonic
from typing import Protocol

from starlette.types import Receive, Scope, Send

from layaway.router.api.http.errors import public_error
from layaway.router.api.http.generation import generate
from layaway.router.api.http.protocol import Call, Json, worker_header
from layaway.shared.errors import LayawayError
from layaway.v1 import generation_pb2 as pb

KEEP_ALIVE_SECONDS = 3.0
"""The longest silence. Of the common clients, httpx gives up soonest, after 5 seconds."""

SSE = "text/event-stream; charset=utf-8"
SSE_COMMENT = b": keep-alive\n\n"
SSE_DONE = b"data: [DONE]\n\n"
NDJSON = "application/x-ndjson"

json_line = json.JSONEncoder(separators=(",", ":")).encode
"""Escapes all but ASCII, because some clients also end a line at U+2028 or U+0085."""


def sse_event(data: Json, name: str = "") -> bytes:
    line = f"data: {json_line(data)}\n\n"
    return (f"event: {name}\n{line}" if name else line).encode()


def ndjson_line(data: Json) -> bytes:
    return f"{json_line(data)}\n".encode()


class StreamEncoder(Protocol):
    """A protocol's bytes for one response: `encode` for each event, then `finish` or `fail`."""

    media_type: str

    def encode(self, index: int, event: pb.GenerateResponse) -> bytes:
        """The first bytes commit the response to status 200, so a route should give none."""

    def keep_alive(self) -> bytes:
        """What its clients take for a sign of life. It may come before any event, even a route."""

    def finish(self) -> bytes: ...

    def fail(self, error: LayawayError) -> bytes: ...


class StreamedResponse:
    """Holds its headers until the first output or keep-alive.

    A failure before then is raised, and so gets its own status. A later one ends the stream.
    """

    def __init__(self, call: Call, encoder: StreamEncoder, *requests: pb.GenerateRequest) -> None:
        self._events = generate(call, requests)
        self._encoder = encoder
        self._workers: dict[int, str] = {}
        self._started = False
        self._written_at = monotonic()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # One task for the whole stream costs less than a timeout around each event.
        keeping_alive = asyncio.create_task(self._keep_alive(send))
        try:
            await self._write(send, await self._relay(send), more=False)
        finally:
            keeping_alive.cancel()

    async def _relay(self, send: Send) -> bytes:
        """Returns the bytes that end the stream."""
        try:
            async for index, event in self._events:
                if not self._started and event.HasField("route"):
                    self._workers[index] = event.route.worker
                if data := self._encoder.encode(index, event):
                    await self._write(send, data)
            return self._encoder.finish()
        except Exception as error:
            if not self._started:
                raise
            return self._encoder.fail(public_error(error))

    async def _keep_alive(self, send: Send) -> None:
        while True:
            if (left := self._written_at + KEEP_ALIVE_SECONDS - monotonic()) > 0:
                await asyncio.sleep(left)
            else:
                await self._write(send, self._encoder.keep_alive())

    async def _write(self, send: Send, data: bytes, more: bool = True) -> None:
        self._written_at = monotonic()
        if not self._started:
            self._started = True
            await send({"type": "http.response.start", "status": 200, "headers": self._headers()})
        await send({"type": "http.response.body", "body": data, "more_body": more})

    def _headers(self) -> list[tuple[bytes, bytes]]:
        headers = {
            "content-type": self._encoder.media_type,
            "cache-control": "no-cache",
            "x-accel-buffering": "no",
        }
        if self._workers:
            headers |= worker_header(*(name for _, name in sorted(self._workers.items())))
        return [(name.encode(), value.encode()) for name, value in headers.items()]
