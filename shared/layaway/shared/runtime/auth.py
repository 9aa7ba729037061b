"""Who is calling, and whether they may."""

import hmac
import re
import uuid
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, replace
from hashlib import blake2b
from typing import Protocol

from layaway.shared.errors import ConfigurationError, PermissionDenied, Unauthenticated
from layaway.shared.settings.keys import OPERATOR, KeyTerms
from layaway.shared.settings.server import ServerSettings

REQUEST_ID = "x-request-id"
TENANT = "x-layaway-tenant"
CALL_ID = "x-layaway-call-id"
SHARE = "x-layaway-share"

_DEFAULT_TERMS = KeyTerms()


@dataclass(frozen=True, slots=True)
class Caller:
    tenant: str = ""
    """Owns sessions and cached state. It is derived from the key, and empty without keys."""
    operator: bool = True
    request_id: str = ""
    """The caller's own name for its request, for logs. It need not be unique."""
    call_id: str = ""
    """The router's unique id for the request, by which it finds it in a worker's status."""
    local: bool = False
    """It came straight from this machine, and from no web page but the server's own."""
    key_name: str = ""
    """What the status and the metrics call its key. Only routers know it, and its terms."""
    terms: KeyTerms = _DEFAULT_TERMS
    share: str = ""
    """Whose share the router counts the request towards. A worker shows it to other routers."""

    def require_operator(self, action: str) -> None:
        if not self.operator:
            raise PermissionDenied(
                f"{action} needs the operator's key: give the server's --operator-key as your key"
            )

    def metadata(self) -> tuple[tuple[str, str], ...]:
        """What a router adds to the calls that it makes for this caller."""
        return (
            (REQUEST_ID, self.request_id),
            (TENANT, self.tenant),
            (CALL_ID, self.call_id),
            (SHARE, self.share),
        )


current_caller: ContextVar[Caller] = ContextVar("caller")
"""Set for the whole of each call, so that logs carry its request id."""


class Gate(Protocol):
    def admit(self, headers: Mapping[str, str]) -> Caller:
        """Takes HTTP headers or gRPC metadata, with lower-case names. Raises Unauthenticated."""


class PublicGate:
    """Checks a router's callers. Each key is a tenant; with no keys, everyone is the operator."""

    def __init__(self, settings: ServerSettings) -> None:
        self._keys = _key_table(settings)

    def replace_keys(self, settings: ServerSettings) -> None:
        """Calls that are open go on. It refuses to leave a server that had keys with none."""
        keys = _key_table(settings)
        if self._keys and not keys:
            raise ConfigurationError(
                "the new settings have no key, which would open the server to everyone; "
                "restart it if you mean that"
            )
        self._keys = keys

    @property
    def callers(self) -> list[Caller]:
        """One for each key, or the one that everyone is when there are no keys."""
        return list(self._keys.values()) or [Caller()]

    @property
    def open(self) -> bool:
        return not self._keys

    def admit(self, headers: Mapping[str, str]) -> Caller:
        if self.open:
            return Caller(request_id=_request_id(headers))
        presented = _presented_key(headers)
        matches = [key for key in self._keys if hmac.compare_digest(key, presented)]
        if not matches:
            raise Unauthenticated("the API key is wrong")
        return replace(self._keys[presented], request_id=_request_id(headers))


class InternalGate:
    """For workers and the scorer: admits only routers, and trusts the tenant that they send."""

    def __init__(self, settings: ServerSettings) -> None:
        self._key = _digest(settings.credential) if settings.credential else None

    def admit(self, headers: Mapping[str, str]) -> Caller:
        if self._key and not hmac.compare_digest(self._key, _presented_key(headers)):
            raise Unauthenticated("the key is not the router's (--service-key)")
        return Caller(
            tenant=headers.get(TENANT, ""),
            request_id=_request_id(headers),
            call_id=headers.get(CALL_ID, ""),
            share=headers.get(SHARE, ""),
        )


def _key_table(settings: ServerSettings) -> dict[bytes, Caller]:
    """By the key's digest. A key that is both in `api_key` and in a table has the table's name."""
    table = {}

    def add(key: str, name: str, terms: KeyTerms = _DEFAULT_TERMS) -> None:
        digest = _digest(key)
        table[digest] = Caller(digest[:16].hex(), name == OPERATOR, key_name=name, terms=terms)

    for number, key in enumerate(settings.api_keys, 1):
        add(key, f"api_key:{number}")
    for name, named in settings.keys.items():
        add(named.key, name, KeyTerms(**named.model_dump(exclude={"key"})))
    if settings.operator_key:
        add(settings.operator_key, OPERATOR)
    return table


def _digest(key: str) -> bytes:
    """Keys are compared as digests, so that timing doesn't reveal a key's length."""
    return blake2b(key.encode(errors="replace"), digest_size=32).digest()


def _presented_key(headers: Mapping[str, str]) -> bytes:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    key = token.strip() if scheme.lower() == "bearer" else headers.get("x-api-key")
    if not key:
        raise Unauthenticated("this server needs a key: send 'authorization: Bearer KEY'")
    return _digest(key)


def _request_id(headers: Mapping[str, str]) -> str:
    """The caller's request id if it is safe to put in logs and headers, or else a new one."""
    given = headers.get(REQUEST_ID, "")
    return given if re.fullmatch(r"[A-Za-z0-9._:-]{1,64}", given) else uuid.uuid4().hex
