"""Runs a route's handler: reads the body, answers errors, and cancels when the client leaves."""

import asyncio
from contextlib import AsyncExitStack
from dataclasses import dataclass

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from layaway.router.api.http.errors import BadRequest, ErrorEncoder, error_response, public_error
from layaway.router.api.http.protocol import Call, Handler
from layaway.router.requests.gateway import Gateway
from layaway.shared import limits
from layaway.shared.runtime.auth import current_caller

BODY_SECONDS = 60
"""An upload that stalls would otherwise hold its place among the open requests for ever."""


@dataclass(frozen=True, slots=True)
class Endpoint:
    handler: Handler
    encode_error: ErrorEncoder
    gateway: Gateway

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, caller = Request(scope, receive), current_caller.get()
        try:
            body = await _read_body(request) if request.method in ("POST", "DELETE") else b""
        except ClientDisconnect:
            return
        except BadRequest as error:
            await error_response(error, self.encode_error)(scope, receive, send)
            return
        # Resources close outside the task, so that a disconnect can't interrupt their closing.
        async with AsyncExitStack() as resources, asyncio.TaskGroup() as tasks:
            path, query = request.path_params, request.query_params
            call = Call(self.gateway, caller, request.headers, path, query, body, resources)
            answering = tasks.create_task(self._answer(call, scope, receive, send))
            watching = tasks.create_task(_cancel_on_disconnect(receive, answering))
            answering.add_done_callback(lambda _: watching.cancel())

    async def _answer(self, call: Call, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response = await self.handler(call)
            await response(scope, receive, send)
        except Exception as error:
            await error_response(public_error(error), self.encode_error)(scope, receive, send)


async def _read_body(request: Request) -> bytes:
    _check_length(int(request.headers.get("content-length", 0)))
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in request.stream():
                body += chunk
                _check_length(len(body))
    except TimeoutError:
        raise BadRequest(f"the body didn't arrive in {BODY_SECONDS} s", status=408) from None
    return bytes(body)


def _check_length(length: int) -> None:
    if length > limits.MESSAGE_BYTES:
        message = f"the body has {length} bytes or more; the limit is {limits.MESSAGE_BYTES}"
        raise BadRequest(message, status=413)


async def _cancel_on_disconnect(receive: Receive, work: asyncio.Task[None]) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    work.cancel()
