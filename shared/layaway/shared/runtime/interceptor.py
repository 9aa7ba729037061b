"""What every RPC passes through: the key, the limits on open calls, and errors to status codes."""

import asyncio
import logging
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import aclosing, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import grpc

from layaway.shared import limits
from layaway.shared.errors import DeadlineExceeded, LayawayError, Overloaded, drop_tracebacks
from layaway.shared.runtime.auth import REQUEST_ID, Gate, current_caller
from layaway.shared.runtime.channels import shielded_read
from layaway.shared.runtime.listeners import is_direct, peer_host
from layaway.shared.runtime.offload import offload_if_large
from layaway.shared.runtime.parsing import parse

log = logging.getLogger(__name__)

_STATUS = {status.value[0]: status for status in grpc.StatusCode}
# Clients drop the whole status when its trailers pass 8 KiB, and a character can take 12 bytes.
_MAX_ERROR_CHARACTERS = 600

Handler = Any
Call: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"


class Interceptor(grpc.aio.ServerInterceptor):
    """Servicers raise `LayawayError`, and find their caller in `current_caller`."""

    def __init__(self, gate: Gate, max_streams: int, rpc_gates: Mapping[str, Gate] = {}) -> None:
        self._gate = gate
        self._rpc_gates = rpc_gates
        self._max_streams = max_streams
        self._open = 0
        self._uploads: Counter[str] = Counter()
        self._max_uploads = min(limits.UPLOADS_PER_KEY, (max_streams + 1) // 2)
        self.idle = asyncio.Event()
        """Set while no call is open."""
        self.idle.set()

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Handler]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Handler:
        handler = await continuation(handler_call_details)
        if handler is None or handler_call_details.method.startswith("/grpc.health."):
            return handler
        kind = "_".join(
            "stream" if streams else "unary"
            for streams in (handler.request_streaming, handler.response_streaming)
        )
        method = getattr(handler, kind)
        rpc = handler_call_details.method.rpartition("/")[2]

        async def message(data: bytes) -> Any:
            deserialize = handler.request_deserializer
            return await offload_if_large(len(data), lambda: parse(data, deserialize))

        async def parsed(request: Any, call: Call) -> Any:
            # Parsing costs memory, so it waits until the caller has been admitted.
            if handler.request_streaming:
                return (await message(data) async for data in _unless_idle(call))
            return await message(request)

        async def unary(request: Any, call: Any) -> Any:
            return await method(await parsed(request, call), call)

        async def stream(request: Any, call: Any) -> None:
            # The generator is closed here, so that its slot doesn't wait for garbage collection.
            async with aclosing(method(await parsed(request, call), call)) as responses:
                async for response in responses:
                    await call.write(response)

        async def wrapped(request: Any, call: Any) -> Any:
            work = partial(stream if handler.response_streaming else unary, request, call)
            return await self._serve(rpc, call, handler.request_streaming, work)

        return handler._replace(request_deserializer=None, **{kind: wrapped})

    async def _serve(
        self, rpc: str, call: Call, uploads: bool, work: Callable[[], Awaitable[Any]]
    ) -> Any:
        self._open += 1
        self.idle.clear()
        outcome = "cancelled"
        trailers: tuple[tuple[str, str], ...] = ()
        try:
            headers = {k: v for k, v in call.invocation_metadata() or () if isinstance(v, str)}
            caller = self._rpc_gates.get(rpc, self._gate).admit(headers)
            current_caller.set(replace(caller, local=is_direct(peer_host(call.peer()), headers)))
            trailers = ((REQUEST_ID, caller.request_id),)
            call.set_trailing_metadata(trailers)
            if self._open > self._max_streams:
                raise Overloaded(f"{self._max_streams} calls are open, the limit (max_streams)")
            with self._uploading(caller.tenant) if uploads else nullcontext():
                response = await work()
            outcome = "ok"
            return response
        except LayawayError as error:
            outcome = error.code.name.lower()
            message = str(error)[:_MAX_ERROR_CHARACTERS]
            drop_tracebacks(error)
            await _abort(call, _STATUS[error.code], message, (*trailers, *error.details.items()))
        except (grpc.aio.BaseError, asyncio.InvalidStateError):
            log.debug("the caller left during a write")
        except Exception as error:
            outcome = "internal"
            log.exception("a call failed")
            message = f"{type(error).__name__}; see the log"
            await _abort(call, grpc.StatusCode.INTERNAL, message, trailers)
        finally:
            # An error's message may quote the request, so only its code is logged.
            log.debug("call ended", extra={"rpc": rpc, "outcome": outcome})
            self._open -= 1
            if not self._open:
                self.idle.set()
        return None

    @contextmanager
    def _uploading(self, tenant: str) -> Iterator[None]:
        """An upload can be kept open a byte at a time, so one key may have only some of them."""
        if self._uploads[tenant] >= self._max_uploads:
            raise Overloaded(f"{self._max_uploads} uploads are open for this key, the limit")
        self._uploads[tenant] += 1
        try:
            yield
        finally:
            self._uploads[tenant] -= 1


async def _unless_idle(call: Call) -> AsyncIterator[bytes]:
    """gRPC's own iterator would keep the last part of a refused upload, in a reference cycle."""
    seconds = limits.UPLOAD_IDLE_SECONDS
    while True:
        try:
            async with asyncio.timeout(seconds):
                data = await shielded_read(call.read())
        except TimeoutError:
            raise DeadlineExceeded(f"the upload's next part didn't come in {seconds} s") from None
        if not isinstance(data, bytes):
            return
        yield data


async def _abort(
    call: Call, status: grpc.StatusCode, message: str, trailers: tuple[tuple[str, str], ...]
) -> None:
    """gRPC keeps the exception that `abort` raises, and with it every frame that it passes.

    So it stops here. gRPC raises it again once the handler has returned.
    """
    try:
        await call.abort(status, message, trailers)
    except grpc.aio.AbortError as aborted:
        drop_tracebacks(aborted)
