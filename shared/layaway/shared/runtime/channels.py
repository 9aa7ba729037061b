"""The calling side of gRPC between the services: channels, credentials and errors."""

import asyncio
from collections.abc import AsyncIterable, Awaitable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import grpc

from layaway.shared import errors
from layaway.shared.settings.server import ServerSettings

Request = TypeVar("Request")
Message = TypeVar("Message")

_CHANNEL_OPTIONS = (
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.min_reconnect_backoff_ms", 1000),
    ("grpc.max_reconnect_backoff_ms", 2000),
    # A peer whose machine vanished would otherwise keep its connection for a quarter of an hour.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
)
_BY_CODE = {kind.code.value: kind for kind in errors.LayawayError.__subclasses__()}
_BY_REASON = {
    kind.reason: kind for base in _BY_CODE.values() for kind in base.__subclasses__() if kind.reason
}


def open_channel(
    address: str, settings: ServerSettings | None = None, max_response_bytes: int = -1
) -> grpc.aio.Channel:
    """A channel to a worker or the scorer, with the TLS of `settings`, if any.

    By default responses have no size limit, since embeddings can be larger than their request.
    """
    options = (*_CHANNEL_OPTIONS, ("grpc.max_receive_message_length", max_response_bytes))
    if settings is None or not (settings.tls_ca and settings.tls_cert and settings.tls_key):
        return grpc.aio.insecure_channel(address, options)
    credentials = grpc.ssl_channel_credentials(
        read_pem(settings.tls_ca), read_pem(settings.tls_key), read_pem(settings.tls_cert)
    )
    name = settings.tls_server_name
    override = (("grpc.ssl_target_name_override", name),) if name else ()
    return grpc.aio.secure_channel(address, credentials, options + override)


def key_metadata(key: str | None) -> tuple[tuple[str, str], ...]:
    return (("authorization", f"Bearer {key}"),) if key else ()


def read_pem(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise errors.ConfigurationError(f"can't read {path}: {error.strerror}") from None


async def write_all(
    call: "grpc.aio.StreamUnaryCall[Request, Any]", parts: AsyncIterable[Request]
) -> None:
    """Writes a call's requests. gRPC's own iteration would report their errors as CANCELLED."""

    async def write() -> None:
        with suppress(asyncio.InvalidStateError, grpc.RpcError):
            async for part in parts:
                await call.write(part)
            await call.done_writing()

    def stop_writing(_: object) -> None:
        writing.cancel()

    # A server that refuses the stream ends the call early, and its status says why. A write that
    # failed after that would replace the status with "internal error".
    writing = asyncio.create_task(write())
    call.add_done_callback(stop_writing)
    (outcome,) = await asyncio.gather(writing, return_exceptions=True)
    if isinstance(outcome, Exception):
        raise outcome


async def shielded_read(reading: Awaitable[Message]) -> Message:
    """gRPC never frees the message that arrives for a cancelled read, so this read goes on.

    The end of its call ends it. If its caller has left by then, its error is dropped, not logged.
    """
    (outcome,) = await asyncio.shield(asyncio.gather(reading, return_exceptions=True))
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome


def error_from_rpc(error: grpc.RpcError) -> errors.LayawayError:
    """The error that the other side raised. An unknown code becomes the base class."""
    message = error.details() or error.code().name
    details: dict[str, str] = dict(error.trailing_metadata() or ())  # type: ignore[arg-type]
    if "x-layaway-context" in details:
        sizes = int(details["x-layaway-tokens"]), int(details["x-layaway-context"])
        index = int(details["x-layaway-input"]) if "x-layaway-input" in details else None
        return errors.TooLong(*sizes, details.get("x-layaway-context-limit"), index)
    if "grpc-retry-pushback-ms" in details:
        return errors.Overloaded(message, int(details["grpc-retry-pushback-ms"]) / 1000)
    if kind := _BY_REASON.get(details.get("x-layaway-reason", "")):
        return kind(message)
    return error_from_code(error.code().value[0], message)


def error_from_code(code: int, message: str) -> errors.LayawayError:
    return _BY_CODE.get(code, errors.LayawayError)(message)
