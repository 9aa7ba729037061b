"""How a machine turns a token into a certificate, and what it keeps for later starts."""

import asyncio
import hashlib
import ssl
from pathlib import Path

import grpc
from pydantic import BaseModel

from layaway.router.joining.authority import ROUTER_IDENTITY, new_signing_request
from layaway.router.joining.tokens import JoinToken
from layaway.shared.errors import ConfigurationError, LayawayError, PermissionDenied, Unavailable
from layaway.shared.folders import read_record, write_private
from layaway.shared.runtime.channels import error_from_rpc
from layaway.shared.runtime.listeners import join_address
from layaway.shared.settings.server import ServerSettings
from layaway.v1 import fleet_pb2, fleet_pb2_grpc

_RECORD = "fleet.json"
_SECONDS = 10
_HEAD_START_SECONDS = 0.25


class Enrollment(BaseModel):
    name: str
    hosts: list[str]
    """The router's addresses, the one that answered first."""
    port: int
    token_hash: str
    """A service that is restarted with its first command line shows the same token again."""


def tls_of(folder: Path) -> ServerSettings:
    return ServerSettings(
        tls_cert=folder / "machine.crt",
        tls_key=folder / "machine.key",
        tls_ca=folder / "authority.crt",
    )


async def enroll(token: JoinToken | None, folder: Path, name: str) -> Enrollment:
    """With no token, or the one that it joined with, it is what `folder` holds."""
    kept = read_record(folder / _RECORD, Enrollment)
    if token is None:
        if kept is None:
            raise ConfigurationError(
                "this machine hasn't joined a server; run `layaway invite` on the server, "
                "and give its token here"
            )
        return kept
    token_hash = hashlib.sha256(token.secret).hexdigest()
    if kept and kept.token_hash == token_hash:
        return kept

    host, authority = await _find_router(token)
    key, signing_request = new_signing_request()
    # A folder that can't be written must show before the token is spent.
    write_private(folder / "machine.key.new", key)
    request = fleet_pb2.EnrollRequest(
        secret=token.secret, signing_request=signing_request, name=name
    )
    answer = await _ask(join_address(host, token.port), authority, request)
    hosts = list(dict.fromkeys([host, *token.hosts]))
    joined = Enrollment(
        name=answer.name, hosts=hosts, port=answer.fleet_port, token_hash=token_hash
    )
    (folder / "machine.key.new").replace(folder / "machine.key")
    write_private(folder / "machine.crt", answer.certificate)
    write_private(folder / "authority.crt", authority)
    write_private(folder / _RECORD, joined.model_dump_json(indent=1).encode())
    return joined


async def _find_router(token: JoinToken) -> tuple[str, bytes]:
    """The first of the token's addresses that shows the pinned certificate, and that as PEM."""

    async def attempt(place: int, host: str) -> tuple[str, bytes]:
        await asyncio.sleep(place * _HEAD_START_SECONDS)
        shown = await asyncio.wait_for(_certificate_at(host, token.port), _SECONDS)
        if hashlib.sha256(shown).digest() != token.authority:
            raise PermissionDenied(f"the server at {host} isn't the one that made this token")
        return host, ssl.DER_cert_to_PEM_cert(shown).encode()

    attempts = [asyncio.create_task(attempt(*each)) for each in enumerate(token.hosts)]
    failure: LayawayError = Unavailable(
        f"can't reach port {token.port} of {', '.join(token.hosts)}; the server must be running "
        "with a --host that this machine can reach, and no firewall in the way"
    )
    try:
        for outcome in asyncio.as_completed(attempts):
            try:
                return await outcome
            except PermissionDenied as error:
                failure = error
            except (OSError, ValueError):
                continue
    finally:
        for each in attempts:
            each.cancel()
    raise failure


async def _certificate_at(host: str, port: int) -> bytes:
    """Nothing is sent over this connection. The caller checks what it showed against the pin."""
    unverified = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    unverified.check_hostname, unverified.verify_mode = False, ssl.CERT_NONE
    unverified.set_alpn_protocols(["h2"])
    _, writer = await asyncio.open_connection(host, port, ssl=unverified)
    certificate: bytes = writer.get_extra_info("ssl_object").getpeercert(binary_form=True)
    writer.transport.abort()
    return certificate


async def _ask(
    address: str, authority: bytes, request: fleet_pb2.EnrollRequest
) -> fleet_pb2.EnrollResponse:
    options = [("grpc.ssl_target_name_override", ROUTER_IDENTITY), ("grpc.enable_http_proxy", 0)]
    credentials = grpc.ssl_channel_credentials(authority)
    async with grpc.aio.secure_channel(address, credentials, options) as channel:
        try:
            stub = fleet_pb2_grpc.EnrollmentServiceStub(channel)
            return await stub.Enroll(request, timeout=_SECONDS)
        except grpc.RpcError as error:
            raise error_from_rpc(error) from None
