"""A server's certificate, which can be renewed while it listens."""

import ssl
from typing import NamedTuple

import grpc

from layaway.shared.errors import ConfigurationError
from layaway.shared.runtime.channels import read_pem
from layaway.shared.settings.server import ServerSettings

TLS_FILES = ("tls_cert", "tls_key", "tls_ca")


class Pems(NamedTuple):
    certificate: bytes
    key: bytes
    authority: bytes | None


def read_pems(settings: ServerSettings) -> Pems | None:
    """None without TLS. It refuses files that don't go together, as halfway through a renewal."""
    if not (settings.tls_cert and settings.tls_key):
        return None
    authority = read_pem(settings.tls_ca) if settings.tls_ca else None
    pems = Pems(read_pem(settings.tls_cert), read_pem(settings.tls_key), authority)
    trial = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        trial.load_cert_chain(settings.tls_cert, settings.tls_key, password="")
    except OSError:
        raise ConfigurationError("--tls-cert and --tls-key aren't a PEM pair") from None
    try:
        if settings.tls_ca:
            trial.load_verify_locations(settings.tls_ca)
    except OSError:
        raise ConfigurationError("--tls-ca isn't a PEM certificate") from None
    return pems


class Certificates:
    """New connections get the latest. Those that are open keep the one that they began with."""

    def __init__(self, settings: ServerSettings, internal: bool) -> None:
        self.pems = self._in_grpc = read_pems(settings)
        self.http: ssl.SSLContext | None = None
        if settings.tls_cert and not internal:
            # An internal service has only probes and metrics on HTTP, and they hold no secret.
            self.http = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            self.http.load_cert_chain(settings.tls_cert, settings.tls_key)
        self._mutual = internal and settings.tls_ca is not None

    def grpc_credentials(self) -> grpc.ServerCredentials | None:
        if self.pems is None:
            return None
        return grpc.dynamic_ssl_server_credentials(
            self._configuration(self.pems),
            self._renewal,  # type: ignore[arg-type]
            self._mutual,
        )

    def replace(self, settings: ServerSettings, pems: Pems | None) -> bool:
        """Returns whether they differ from those in use."""
        renewed, self.pems = pems != self.pems, pems
        if renewed and self.http and settings.tls_cert:
            self.http.load_cert_chain(settings.tls_cert, settings.tls_key)
        return renewed

    def _renewal(self) -> grpc.ServerCertificateConfiguration | None:
        """gRPC calls this before each handshake. None keeps what it has."""
        before, self._in_grpc = self._in_grpc, (pems := self.pems)
        return self._configuration(pems) if pems and pems != before else None

    def _configuration(self, pems: Pems) -> grpc.ServerCertificateConfiguration:
        return grpc.ssl_server_certificate_configuration(
            [(pems.key, pems.certificate)], pems.authority if self._mutual else None
        )
