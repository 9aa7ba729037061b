"""Runs a joined machine: its workers, its copies of the models, and its call to the router."""

import asyncio
import hashlib
import logging
import os
import signal
import socket
from collections.abc import Sequence
from contextlib import suppress
from itertools import cycle
from pathlib import Path

import uvloop

from layaway.router.fleet.devices import LocalDevice
from layaway.router.fleet.link import Link
from layaway.router.joining.authority import ROUTER_IDENTITY
from layaway.router.joining.machine.copying import Copier
from layaway.router.joining.machine.enrollment import Enrollment, enroll, tls_of
from layaway.router.joining.machine.models import MachineModels
from layaway.router.joining.machine.sources import FleetSource
from layaway.router.joining.machine.store import WeightStore
from layaway.router.joining.machine.workers import MachineWorkers
from layaway.router.joining.ports import bind_fleet_port, expecting
from layaway.router.joining.tokens import JoinToken
from layaway.shared.errors import InvalidArgument, LayawayError, PermissionDenied
from layaway.shared.folders import cache_dir
from layaway.shared.runtime.listeners import is_loopback, join_address
from layaway.shared.runtime.systemd import notify_systemd
from layaway.shared.settings import Settings
from layaway.shared.state_folders import claim_state_dir
from layaway.v1 import fleet_pb2 as pb
from layaway.v1 import fleet_pb2_grpc

log = logging.getLogger(__name__)

_STATE_FOLDER = "machine"
_SILENCE_SECONDS = 5
_REDIAL_SECONDS = 0.5


def join(token: JoinToken | None, settings: Settings, devices: Sequence[LocalDevice]) -> None:
    """Runs until SIGTERM or SIGINT, or until the machine is revoked, which is raised."""
    folder = claim_state_dir(settings, _STATE_FOLDER) / _STATE_FOLDER
    settings = settings.model_copy(update={"state_dir": folder})

    async def main() -> None:
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        assert task
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, task.cancel)
        loop.add_signal_handler(signal.SIGHUP, log.info, "there is nothing to reload here")
        with suppress(asyncio.CancelledError):
            enrollment = await enroll(token, folder, settings.name or socket.gethostname())
            await Machine(enrollment, folder, settings, devices).run()

    uvloop.run(main())


class Machine:
    def __init__(
        self,
        enrollment: Enrollment,
        folder: Path,
        settings: Settings,
        devices: Sequence[LocalDevice],
    ) -> None:
        self._enrollment = enrollment
        self._tls = tls_of(folder)
        host = _listening_host(enrollment.hosts)
        self._workers = MachineWorkers(settings, devices, host, self._tls)
        # Its unused copies are deleted, so it shares the folder with no other process.
        own = hashlib.sha256(os.fsencode(folder.absolute())).hexdigest()[:12]
        store = WeightStore(cache_dir().absolute() / "fleet" / own)
        self._copier = Copier(store, self._tls)
        names = [device.name for device in devices]
        self._models = MachineModels(store, self._copier, names, self._workers.set_models)
        self._server, self._port = bind_fleet_port(self._tls, host, settings.fleet_port or 0)
        fleet_pb2_grpc.add_WeightsServiceServicer_to_server(self._copier, self._server)  # type: ignore[arg-type]
        self._assigned: list[pb.FleetModel] | None = None
        self._following: asyncio.Task[None] | None = None
        self._problem = ""

    async def run(self) -> None:
        await self._server.start()
        try:
            await self._workers.start()
            notify_systemd("READY=1")
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._workers.keep_running())
                await self._stay_connected(tasks)
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        finally:
            notify_systemd("STOPPING=1")
            await self._server.stop(0)
            await self._workers.stop()

    async def _stay_connected(self, tasks: asyncio.TaskGroup) -> None:
        """Tries the router's addresses in turn, and stays with one for as long as it works."""
        for host in cycle(self._enrollment.hosts):
            while await self._attend(join_address(host, self._enrollment.port), tasks):
                await asyncio.sleep(_REDIAL_SECONDS)
            await asyncio.sleep(_REDIAL_SECONDS)

    async def _attend(self, address: str, tasks: asyncio.TaskGroup) -> bool:
        """One call, until it breaks. Returns whether the router answered."""
        link = Link(address, None, expecting(self._tls, ROUTER_IDENTITY))
        request = pb.AttendRequest(
            workers=self._workers.ports, worker_key=self._workers.key, weights_port=self._port
        )
        try:
            with link.call(link.fleet.Attend, request) as call:
                answers = aiter(call)
                while answer := await asyncio.wait_for(anext(answers, None), _SILENCE_SECONDS):
                    if not self._copier.router:
                        log.info("joined %s as %s", address, self._enrollment.name)
                        self._copier.router, self._problem = FleetSource(link), ""
                    if answer.HasField("assignment"):
                        await self._take(answer.assignment, tasks)
        except (PermissionDenied, InvalidArgument):
            raise
        except (LayawayError, TimeoutError) as error:
            if not self._problem:
                self._problem = str(error) or "it is silent"
                log.warning("can't reach %s, and will keep trying: %s", address, self._problem)
        finally:
            answered, self._copier.router = bool(self._copier.router), None
            # Without the router, this machine wouldn't hear that a peer has been revoked.
            await self._copier.set_peers(())
            await link.close()
        return answered

    async def _take(self, assignment: pb.Assignment, tasks: asyncio.TaskGroup) -> None:
        await self._copier.set_peers(assignment.peers)
        if (models := list(assignment.models)) != self._assigned:
            if self._following:
                self._following.cancel()
                await asyncio.wait([self._following])
            self._assigned = models
            self._following = tasks.create_task(self._models.follow(models))


def _listening_host(router_hosts: Sequence[str]) -> str:
    """Every address, since the machine's own may change. Only loopback if the router is there."""
    if is_loopback(router_hosts[0]):
        return "::1" if ":" in router_hosts[0] else "127.0.0.1"
    return "::" if any(":" in host for host in router_hosts) else "0.0.0.0"
