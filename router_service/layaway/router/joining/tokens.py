"""The token that `layaway invite` prints: where the router is, how to know it, and a secret."""

import base64
import secrets
import struct
import zlib
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Self

from layaway.shared.errors import InvalidArgument

_PREFIX = "layaway1"
_SECRET_BYTES = 16
_FIELDS = struct.Struct(f">{_SECRET_BYTES}s32sH")


def new_secret() -> bytes:
    return secrets.token_bytes(_SECRET_BYTES)


@dataclass(frozen=True)
class JoinToken:
    secret: bytes = field(repr=False)
    authority: bytes
    """The SHA-256 of the authority's certificate, which is also the one that the router shows."""
    port: int
    hosts: tuple[str, ...]

    def encode(self) -> str:
        """Only letters and digits, so that it needs no quotes and a double click selects it."""
        body = _FIELDS.pack(self.secret, self.authority, self.port) + ",".join(self.hosts).encode()
        checked = body + zlib.crc32(body).to_bytes(4)
        return _PREFIX + base64.b32encode(checked).decode().rstrip("=").lower()

    @classmethod
    def decode(cls, text: str) -> Self:
        """A terminal may have broken it over lines."""
        text = "".join(text.split())
        letters = text.removeprefix(_PREFIX)
        with suppress(ValueError, struct.error):
            body = base64.b32decode(letters + "=" * (-len(letters) % 8), casefold=True)[:-4]
            secret, authority, port = _FIELDS.unpack_from(body)
            token = cls(secret, authority, port, tuple(body[_FIELDS.size :].decode().split(",")))
            if token.encode() == text:
                return token
        raise InvalidArgument(
            "the token is damaged; copy the whole of what `layaway invite` printed"
        )
