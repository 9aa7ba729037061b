"""The fleet's private certificate authority.

The router shows the authority's own certificate, so a token that pins one pins both. A machine's
certificate names only its identity and can sign nothing. The roster, and not an expiry date, says
whether it still counts.
"""

from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from layaway.shared.errors import ConfigurationError, InvalidArgument
from layaway.shared.folders import write_private
from layaway.shared.runtime.channels import read_pem
from layaway.shared.settings.server import ServerSettings

ROUTER_IDENTITY = "router.layaway.internal"

_PEM = serialization.Encoding.PEM
_LIFE = timedelta(days=30 * 365)
_CLOCK_ERROR = timedelta(days=2)


class Authority:
    """It is made in `folder` when first needed."""

    def __init__(self, folder: Path) -> None:
        certificate, key = folder / "authority.crt", folder / "authority.key"
        if not certificate.exists():
            new = ec.generate_private_key(ec.SECP256R1())
            write_private(key, _key_pem(new))
            write_private(certificate, _certify(new.public_key(), ROUTER_IDENTITY, new))
        try:
            loaded = serialization.load_pem_private_key(read_pem(key), None)
            pinned = x509.load_pem_x509_certificate(read_pem(certificate))
        except ValueError:
            raise ConfigurationError(f"the fleet's authority in {folder} is damaged") from None
        assert isinstance(loaded, ec.EllipticCurvePrivateKey)
        self._key = loaded
        self.fingerprint = pinned.fingerprint(hashes.SHA256())
        self.tls = ServerSettings(tls_cert=certificate, tls_key=key, tls_ca=certificate)

    def certify(self, signing_request: bytes, identity: str) -> bytes:
        """Takes nothing from the request but its key."""
        try:
            request = x509.load_pem_x509_csr(signing_request)
            key = request.public_key() if request.is_signature_valid else None
        except (ValueError, UnsupportedAlgorithm):
            key = None
        if not (isinstance(key, ec.EllipticCurvePublicKey) and key.curve.name == "secp256r1"):
            raise InvalidArgument("signing_request must be PEM, signed with a P-256 key")
        return _certify(key, identity, self._key)


def new_signing_request() -> tuple[bytes, bytes]:
    """A machine's private key and its request, both as PEM."""
    key = ec.generate_private_key(ec.SECP256R1())
    request = x509.CertificateSigningRequestBuilder().subject_name(x509.Name([]))
    return _key_pem(key), request.sign(key, hashes.SHA256()).public_bytes(_PEM)


def _certify(
    key: ec.EllipticCurvePublicKey, identity: str, signer: ec.EllipticCurvePrivateKey
) -> bytes:
    now, is_authority = datetime.now(UTC), identity == ROUTER_IDENTITY
    constraints = x509.BasicConstraints(is_authority, path_length=0 if is_authority else None)
    uses = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
    return (
        x509.CertificateBuilder()
        .subject_name(_name(identity))
        .issuer_name(_name(ROUTER_IDENTITY))
        .public_key(key)
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - _CLOCK_ERROR)
        .not_valid_after(now + _LIFE)
        .add_extension(constraints, critical=True)
        .add_extension(x509.ExtendedKeyUsage(uses), critical=False)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(identity)]), critical=False)
        .sign(signer, hashes.SHA256())
        .public_bytes(_PEM)
    )


def _name(identity: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, identity)])


def _key_pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
