"""Binds a server's two ports."""

import contextlib
import ipaddress
import socket
import ssl
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from urllib.parse import unquote

import grpc
import uvicorn
from starlette.types import ASGIApp

from layaway.shared.errors import ConfigurationError
from layaway.shared.limits import MESSAGE_BYTES
from layaway.shared.runtime.upgrades import UpgradeDecliningProtocol
from layaway.shared.settings.server import ServerSettings

_GRPC_OPTIONS = (
    ("grpc.max_receive_message_length", MESSAGE_BYTES),
    ("grpc.max_send_message_length", -1),
    # Otherwise a second server on the port starts without complaint, and takes half the calls.
    ("grpc.so_reuseport", 0),
    # Clients may ping through a long, silent prefill.
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
    ("grpc.keepalive_permit_without_calls", 1),
    # A client that vanished without closing its connection gives up its slot.
    ("grpc.keepalive_time_ms", 60_000),
)
_PROXY_HEADERS = ("forwarded", "via", "x-forwarded-for", "x-forwarded-host", "x-real-ip")
_LONGEST_AGE_MS = 3_600_000


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


@lru_cache(256)
def is_loopback(host: str) -> bool:
    try:
        # A socket that takes both families shows IPv4 callers with this prefix.
        return ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return host == "localhost"


def is_direct(host: str, headers: Mapping[str, str]) -> bool:
    """Whether a caller is on this machine. Behind a local proxy, every caller seems to be."""
    return is_loopback(host) and not any(name in headers for name in _PROXY_HEADERS)


def peer_host(peer: str) -> str:
    """The IP address in gRPC's name for a caller, such as `ipv6:%5B::1%5D:4242`."""
    host = unquote(peer).partition(":")[2].rpartition(":")[0].strip("[]")
    return host.removeprefix("::ffff:") if "." in host else host


def bind_grpc(
    settings: ServerSettings,
    interceptors: Sequence[grpc.aio.ServerInterceptor],
    internal: bool,
    credentials: grpc.ServerCredentials | None,
    flag: str = "--grpc-port",
    own_options: Mapping[str, int] = {},
) -> tuple[grpc.aio.Server, int]:
    # A trial bind comes first: gRPC doesn't say why a bind failed, and reports success when it
    # has bound only one of a name's addresses.
    _listen(settings.host, settings.grpc_port, flag).close()
    options = list({**dict(_GRPC_OPTIONS), **own_options}.items())
    if settings.drain_delay and not internal:
        # gRPC cancels calls that arrive just as it stops. So clients are asked to reconnect often
        # enough that their load balancer has sent them elsewhere by then. Open calls go on.
        age = max(1000, round(settings.drain_delay * 1000 / 2))
        options.append(("grpc.max_connection_age_ms", min(age, _LONGEST_AGE_MS)))
    server = grpc.aio.server(interceptors=interceptors, options=options)
    address = join_address(settings.host, settings.grpc_port)
    try:
        if credentials is None:
            return server, server.add_insecure_port(address)
        return server, server.add_secure_port(address, credentials)
    except RuntimeError:
        hint = ", or gRPC can't use --tls-cert and --tls-key" if credentials else ""
        raise ConfigurationError(f"can't listen on {address}: it is in use{hint}") from None


class HttpServer(uvicorn.Server):
    def __init__(self, app: ASGIApp, settings: ServerSettings, tls: ssl.SSLContext | None) -> None:
        self.socket = _listen(settings.host, settings.http_port, "--http-port")
        self.port: int = self.socket.getsockname()[1]
        config = uvicorn.Config(
            app,
            interface="asgi3",
            lifespan="off",
            log_config=None,
            access_log=False,
            http=UpgradeDecliningProtocol,
            ws="none",
            proxy_headers=False,
            # Longer than clients keep an idle connection, so that they are the ones to close it.
            timeout_keep_alive=75,
            timeout_graceful_shutdown=round(settings.drain_timeout),
            ssl_context_factory=(lambda *_: tls) if tls else None,
        )
        super().__init__(config)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leaves signals to `server.run`, which drains first."""
        yield


def _listen(host: str, port: int, flag: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, dualstack_ipv6=host == "::")
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (")[0]
        raise ConfigurationError(
            f"can't listen on {join_address(host, port)}: {cause}; choose another --host or {flag}"
        ) from None
