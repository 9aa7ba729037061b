"""The gRPC ports of a fleet. Each serves only its own services, over TLS from the authority."""

import uuid
from collections.abc import Mapping
from typing import Any

import grpc

from layaway.shared.runtime.auth import Caller
from layaway.shared.runtime.certificates import Certificates
from layaway.shared.runtime.interceptor import Interceptor
from layaway.shared.runtime.listeners import bind_grpc
from layaway.shared.settings.server import ServerSettings

_MAX_CALLS = 4096
_OPTIONS = {
    "grpc.max_receive_message_length": 64 << 10,
    # A machine that has vanished soon stops being named to its peers.
    "grpc.keepalive_time_ms": 5000,
    "grpc.http2.ping_timeout_ms": 10_000,
    "grpc.http2.max_pings_without_data": 0,
}


class _NoKeys:
    """No key means anything here. A caller is known by its certificate, or by its token."""

    def admit(self, headers: Mapping[str, str]) -> Caller:
        return Caller(operator=False, request_id=uuid.uuid4().hex)


def bind_fleet_port(
    tls: ServerSettings, host: str, port: int, *, mutual: bool = True
) -> tuple[grpc.aio.Server, int]:
    settings = tls.model_copy(update={"host": host, "grpc_port": port})
    credentials = Certificates(settings, internal=mutual).grpc_credentials()
    flag = "--fleet-port" if mutual else "--join-port"
    interceptors = [Interceptor(_NoKeys(), _MAX_CALLS)]
    return bind_grpc(settings, interceptors, True, credentials, flag, _OPTIONS)


def identity_of(call: "grpc.aio.ServicerContext[Any, Any]") -> str:
    """The name in the caller's certificate, which the handshake has verified."""
    names = call.auth_context().get("x509_subject_alternative_name", ())
    return next(iter(names), b"").decode()


def expecting(tls: ServerSettings, identity: str) -> ServerSettings:
    """For a connection that only the holder of that identity can answer."""
    return tls.model_copy(update={"tls_server_name": identity})
