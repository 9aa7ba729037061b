"""Where a router is, how to reach it, and what its errors mean."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypedDict

import grpc

from layaway.shared.errors import ConfigurationError, LayawayError, Unavailable
from layaway.shared.runtime.channels import error_from_rpc, key_metadata, read_pem

DEFAULT_ADDRESS = "127.0.0.1:50051"
DEFAULT_RESUME_WAIT = 30.0

_LOOPBACK = re.compile(r"(localhost|127\.[\d.]+|\[::1\]):")
_NOT_CONNECTED = re.compile("failed to connect|errors resolving|DNS resolution", re.IGNORECASE)
_CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 2000),
    ("grpc.use_local_subchannel_pool", 1),
    # A DNS name is looked up again soon after its router is lost, and not only every 30 s.
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    # A router whose machine has vanished closes no connection, so only a ping can tell.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
)


class CallArguments(TypedDict):
    metadata: tuple[tuple[str, str], ...]
    timeout: float | None


class Connection:
    """Each argument that is None takes its `LAYAWAY_*` variable."""

    def __init__(
        self,
        address: str | Sequence[str] | None,
        api_key: str | None,
        tls: bool | None,
        tls_ca: str | Path | None,
        tls_server_name: str | None,
        timeout: float | None,
        resume_wait: float = DEFAULT_RESUME_WAIT,
    ) -> None:
        self.addresses = _read_addresses(address or _variable("ADDRESS")) or [DEFAULT_ADDRESS]
        self.resume_wait = resume_wait
        # On the server's machine, the variable may list several keys.
        key = _variable("API_KEY").partition(",")[0].strip() if api_key is None else api_key
        if not (key.isascii() and key.isprintable()):
            raise ConfigurationError("the API key must be printable ASCII, with no newline")
        self.arguments = CallArguments(metadata=key_metadata(key), timeout=timeout)

        authority = tls_ca or _variable("TLS_CA")
        if tls is None:
            tls = bool(authority) or _variable("TLS").lower() in ("1", "true", "yes", "on")
        self.credentials = None
        if tls:
            roots = read_pem(Path(authority).expanduser()) if authority else None
            self.credentials = grpc.ssl_channel_credentials(roots)
        self._server_name = tls_server_name or _variable("TLS_SERVER_NAME")

    def options(self, address: str) -> list[tuple[str, int | str]]:
        """Those of the channel to one of the addresses."""
        proxy = ("grpc.enable_http_proxy", int(not _LOOPBACK.match(address)))
        name = [("grpc.ssl_target_name_override", self._server_name)] if self._server_name else []
        return [*_CHANNEL_OPTIONS, proxy, *name]

    def error(self, failure: grpc.RpcError) -> LayawayError:
        """A failed call's status, as the `LayawayError` of that name."""
        error = error_from_rpc(failure)
        return Unavailable(self._explain(str(error))) if never_connected(failure) else error

    @contextmanager
    def errors(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as failure:
            raise self.error(failure) from None

    def _explain(self, details: str) -> str:
        if re.search("handshake|ssl|certificate|peer name", details, re.IGNORECASE):
            hint = "TLS failed; check that the server has it, and the authority and server name"
        elif "refused" in details.lower():
            hint = "nothing listens there; start one with `layaway serve`"
        elif re.search("resolving|DNS", details):
            hint = "the name doesn't resolve"
        else:
            hint = "check that this is its gRPC port, and whether it uses TLS"
        return f"can't reach a router at {' or '.join(self.addresses)}: {hint}"


def never_connected(failure: grpc.RpcError) -> bool:
    unavailable = failure.code() is grpc.StatusCode.UNAVAILABLE
    return unavailable and bool(_NOT_CONNECTED.search(failure.details() or ""))


def _variable(name: str) -> str:
    return os.environ.get(f"LAYAWAY_{name}", "").strip()


def _read_addresses(given: str | Sequence[str]) -> list[str]:
    if isinstance(given, str):
        # In gRPC's own lists of IP addresses, the commas belong to one target.
        given = [given] if given.startswith(("ipv4:", "ipv6:")) else given.split(",")
    return [_check_address(address.strip()) for address in given if address.strip()]


def _check_address(address: str) -> str:
    if address.lower().startswith(("http://", "https://")):
        raise ConfigurationError(
            f"the address {address!r} is a URL; give the gRPC port, as in {DEFAULT_ADDRESS}"
        )
    has_port = ":" in address.rpartition("]")[2]
    return address if has_port else f"{address}:{DEFAULT_ADDRESS.rpartition(':')[2]}"
