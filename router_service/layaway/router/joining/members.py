"""The joined machines that are connected: their workers, and what each is assigned."""

import logging
import re
from collections.abc import AsyncGenerator, Collection
from dataclasses import dataclass
from pathlib import Path

from layaway.router.fleet.joined import JoinedWorker
from layaway.router.fleet.registry import Fleet
from layaway.router.joining.manifests import can_be_shared
from layaway.router.joining.origin import Origin
from layaway.router.joining.ports import expecting
from layaway.router.joining.roster import Roster
from layaway.shared import limits
from layaway.shared.changes import Changes, wait_for
from layaway.shared.errors import Aborted, InvalidArgument
from layaway.shared.runtime.listeners import join_address
from layaway.shared.settings.server import ServerSettings
from layaway.v1 import fleet_pb2 as pb

log = logging.getLogger(__name__)

_HEARTBEAT_SECONDS = 1


@dataclass(frozen=True, eq=False)
class Attendance:
    host: str
    weights_port: int


class Members:
    def __init__(self, fleet: Fleet, roster: Roster, folder: Path) -> None:
        self._changes = Changes()
        self.origin = Origin(folder, self._changes.notify)
        self.attending: dict[str, Attendance] = {}
        """By identity, in the order in which they connected."""
        self._fleet = fleet
        self._roster = roster
        self._workers: dict[str, dict[str, JoinedWorker]] = {}
        """By identity, and then by device."""

    async def attend(
        self, identity: str, host: str, request: pb.AttendRequest, tls: ServerSettings
    ) -> AsyncGenerator[pb.AttendResponse, None]:
        """A machine's new call takes the place of its old one, whose connection may be dead."""
        name = self._roster.name_of(identity)
        _check_attendance(request)
        self.attending.pop(identity, None)
        self.attending[identity] = attendance = Attendance(host, request.weights_port)
        credentials = expecting(tls, identity).model_copy(
            update={"service_key": request.worker_key}
        )
        self._keep_workers(identity, request.workers.keys(), "its machine no longer offers it")
        for device, port in request.workers.items():
            self._worker(identity, device).dial(join_address(host, port), credentials)
        log.info("machine %s is at %s", name, host)
        self._changes.notify()
        try:
            sent: pb.Assignment | None = None
            while self._roster.name_of(identity) and self.attending.get(identity) is attendance:
                changed, latest = self._changes.next, self._assignment(identity)
                yield pb.AttendResponse(assignment=None if latest == sent else latest)
                sent = latest
                await wait_for(changed, _HEARTBEAT_SECONDS)
            raise Aborted("this machine has connected again")
        finally:
            if self.attending.get(identity) is attendance:
                self._leave(identity)

    def expel(self, identity: str) -> None:
        """Ends its calls. Its peers stop serving it once they have their new assignments."""
        self._leave(identity)
        self._keep_workers(identity, (), "its machine was revoked")
        del self._workers[identity]

    def models_changed(self) -> None:
        for workers in self._workers.values():
            for worker in workers.values():
                worker.limit_to(self._aliases())

    def _worker(self, identity: str, device: str) -> JoinedWorker:
        workers = self._workers[identity]
        if device not in workers:
            workers[device] = self._fleet.join(f"{self._roster.name_of(identity)}/{device}")
            workers[device].limit_to(self._aliases())
        return workers[device]

    def _keep_workers(self, identity: str, devices: Collection[str], otherwise: str) -> None:
        workers = self._workers.setdefault(identity, {})
        for device in workers.keys() - set(devices):
            workers.pop(device).dismiss(otherwise)

    def _leave(self, identity: str) -> None:
        self.attending.pop(identity, None)
        for worker in self._workers.get(identity, {}).values():
            worker.stop_dialling()
        self._changes.notify()

    def _aliases(self) -> dict[str, list[str]]:
        settings = self._fleet.settings
        shared = (name for name, model in settings.models.items() if can_be_shared(model))
        return {name: settings.aliases_of(name) for name in shared}

    def _assignment(self, identity: str) -> pb.Assignment | None:
        """Each machine asks the one before it first, so weights pass along a chain."""
        if self.origin.models is None:
            return None
        order = list(self.attending)
        place = order.index(identity)
        assignment = pb.Assignment(models=self.origin.models)
        for other in (*reversed(order[:place]), *order[place + 1 :]):
            peer = self.attending[other]
            address = join_address(peer.host, peer.weights_port)
            assignment.peers.add(identity=other, address=address, earlier=other in order[:place])
        return assignment


def _check_attendance(request: pb.AttendRequest) -> None:
    limits.check_size("workers", len(request.workers), limits.MAX_MACHINE_WORKERS, "entries")
    if not all(re.fullmatch(r"[\w@+,-]{1,128}", it, re.ASCII) for it in request.workers):
        raise InvalidArgument("workers must be listed by their devices, such as cuda0")
    if not all(0 < port < 1 << 16 for port in (request.weights_port, *request.workers.values())):
        raise InvalidArgument("each port must be from 1 to 65535")
    if not re.fullmatch(r"[!-~]{16,256}", request.worker_key):
        raise InvalidArgument("worker_key must have 16 to 256 printable ASCII characters")
