"""Who is in the fleet, and who has been invited."""

import hashlib
import re
import secrets
from collections.abc import Callable
from itertools import count
from pathlib import Path
from time import monotonic

from pydantic import BaseModel

from layaway.router.joining.tokens import new_secret
from layaway.shared import limits
from layaway.shared.errors import FailedPrecondition, NotFound, PermissionDenied
from layaway.shared.folders import read_record, write_private
from layaway.shared.text import join_names

_NAME_CHARACTERS = 48


class _Saved(BaseModel):
    machines: dict[str, str] = {}
    ports: dict[str, int] = {}


class Roster:
    """Machines are saved before a change counts. Invitations end with the process."""

    def __init__(self, folder: Path, clock: Callable[[], float] = monotonic) -> None:
        self._path = folder / "machines.json"
        self._saved = read_record(self._path, _Saved) or _Saved()
        self._clock = clock
        self._expiries: dict[bytes, float] = {}
        """By the hash of each invitation's secret, so that a look-up's timing reveals nothing."""

    @property
    def machines(self) -> dict[str, str]:
        """Each machine's name, by the identity in its certificate."""
        return self._saved.machines

    @property
    def ports(self) -> dict[str, int]:
        """Where the router listened last, by setting. Machines look for it there."""
        return self._saved.ports

    def invite(self, seconds: float) -> bytes:
        now = self._clock()
        self._expiries = {key: at for key, at in self._expiries.items() if at > now}
        if len(self._expiries) >= limits.MAX_INVITATIONS:
            raise FailedPrecondition(f"{len(self._expiries)} invitations are open, the limit")
        secret = new_secret()
        self._expiries[_digest(secret)] = now + seconds
        return secret

    def check_invitation(self, secret: bytes) -> None:
        if self._expiries.get(_digest(secret), 0) <= self._clock():
            raise PermissionDenied(
                "the token has been used or has expired, or the server has restarted since; "
                "run `layaway invite` again"
            )

    def admit(self, secret: bytes, identity: str, wanted_name: str) -> str:
        """Uses up the invitation, and returns the machine's name."""
        self.check_invitation(secret)
        if len(self.machines) >= limits.MAX_MACHINES:
            raise FailedPrecondition(f"{len(self.machines)} machines have joined, the limit")
        stem = re.sub(r"[^A-Za-z0-9._-]", "-", wanted_name[:_NAME_CHARACTERS]) or "machine"
        names = (stem if number == 1 else f"{stem}-{number}" for number in count(1))
        name = next(each for each in names if each not in self.machines.values())
        self._save(machines=self.machines | {identity: name})
        del self._expiries[_digest(secret)]
        return name

    def name_of(self, identity: str) -> str:
        if identity not in self.machines:
            raise PermissionDenied("this machine has been revoked; it needs a new token to join")
        return self.machines[identity]

    def revoke(self, name: str) -> str:
        """Returns its identity."""
        identities = {each: identity for identity, each in self.machines.items()}
        if (revoked := identities.pop(name, None)) is None:
            names = join_names(identities) or "none"
            raise NotFound(f"there is no machine {name!r}; those that have joined are {names}")
        self._save(machines={identity: each for each, identity in identities.items()})
        return revoked

    def keep_ports(self, ports: dict[str, int]) -> None:
        self._save(ports=ports)

    def _save(self, **changes: object) -> None:
        saved = self._saved.model_copy(update=changes)
        write_private(self._path, saved.model_dump_json(indent=1).encode())
        self._saved = saved


def new_identity() -> str:
    return f"{secrets.token_hex(12)}.machine.layaway.internal"


def _digest(secret: bytes) -> bytes:
    return hashlib.sha256(secret).digest()
