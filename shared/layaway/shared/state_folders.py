"""Gives each server on a machine a state folder of its own, and the same one after a restart.

The default folders are `state/DEVICE`, then `state/2/DEVICE` and so on. In each, a file names the
server that used it last, and that server keeps the file locked while it runs.
"""

import fcntl
import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path

from pydantic import BaseModel

from layaway.shared.folders import cache_dir
from layaway.shared.settings import Settings

log = logging.getLogger(__name__)

_OWNER_FILE = "owner"


class _Owner(BaseModel):
    address: str
    sources: list[str]

    @property
    def port(self) -> str:
        return self.address.rpartition(":")[2]

    def likeness(self, other: "_Owner") -> tuple[bool, bool, bool]:
        return self.address == other.address, self.port == other.port, self.sources == other.sources


def claim_state_dir(settings: Settings, device: str) -> Path:
    """The `state_dir` for this device. A default one is this process's until it exits."""
    if settings.state_dir:
        return settings.state_dir
    first = cache_dir() / "state"
    sources = sorted(model.source for model in settings.models.values())
    owner = _Owner(address=f"{settings.host}:{settings.grpc_port}", sources=sources)
    # A folder that can't be written or locked is used as it is, and its store reports the errors.
    with suppress(OSError):
        record = owner.model_dump_json()
        for each, same_port in _candidates(first, device, owner):
            if _lock(each / device, record):
                if each != first:
                    log.info("using %s, as %s is another server's", each / device, first / device)
                return each
            if same_port and settings.grpc_port:
                # This start will likely find its port taken, and its record would mislead the next.
                record = ""
    return first


def _candidates(first: Path, device: str, owner: _Owner) -> Iterator[tuple[Path, bool]]:
    """Those last used at this address, on this port or with these models, then those with no owner.

    Each comes with whether it was last used on this port.
    """
    likeness = {}
    for each in (first, *sorted(first.glob("[0-9]*"))):
        with suppress(OSError, ValueError):
            last = _Owner.model_validate_json((each / device / _OWNER_FILE).read_bytes())
            likeness[each] = owner.likeness(last)
    alike = [each for each in likeness if any(likeness[each])]
    for each in sorted(alike, key=likeness.__getitem__, reverse=True):
        yield each, likeness[each][1]
    for number in count(1):
        if (each := first if number == 1 else first / str(number)) not in likeness:
            yield each, False


def _lock(folder: Path, record: str) -> bool:
    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.mkdir(mode=0o700, exist_ok=True)
    file = os.open(folder / _OWNER_FILE, os.O_WRONLY | os.O_CREAT, 0o600)
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(file)
        return False
    if record:
        os.ftruncate(file, os.write(file, record.encode()))
    return True
