"""Inviting and revoking machines, and the two ports that a router opens for them.

Neither is the port that clients use, and neither has any of its calls. They stay closed until the
first invitation.
"""

import asyncio
import ipaddress
import logging
import socket
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from contextvars import Context
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import grpc
import psutil

from layaway.router.fleet.registry import Fleet
from layaway.router.joining.members import Members
from layaway.router.joining.ports import bind_fleet_port, identity_of
from layaway.router.joining.roster import Roster, new_identity
from layaway.router.joining.tokens import JoinToken
from layaway.shared import limits
from layaway.shared.errors import ConfigurationError, LayawayError
from layaway.shared.extras import needs_extra
from layaway.shared.runtime.listeners import is_loopback, peer_host
from layaway.v1 import fleet_pb2 as pb
from layaway.v1 import fleet_pb2_grpc, router_pb2

if TYPE_CHECKING:
    from layaway.router.joining.authority import Authority

log = logging.getLogger(__name__)

_INVITATION_SECONDS = 600
_USUAL_PORTS = {"join_port": 50052, "fleet_port": 50053}
_MAX_HOSTS = 8


class Membership:
    """It is also the servicer of EnrollmentService, FleetService and WeightsService."""

    _authority: "Authority"

    def __init__(self, fleet: Fleet, roster: Roster, folder: Path) -> None:
        self._fleet = fleet
        self._roster = roster
        self._folder = folder
        self._members = Members(fleet, roster, folder)
        self._servers: dict[str, grpc.aio.Server] = {}
        self._opening = asyncio.Lock()
        self._offering: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """A port that is taken keeps the machines out, but doesn't stop the server."""
        try:
            if self._roster.machines:
                await self._open()
        except LayawayError as error:
            log.error("joined machines can't connect: %s", error)

    async def close(self) -> None:
        if self._offering:
            self._offering.cancel()
            await asyncio.wait([self._offering])
        for server in self._servers.values():
            await server.stop(0)

    def models_changed(self) -> None:
        self._members.models_changed()
        if self._offering:
            self._offering.cancel()
        if self._servers:
            offering = self._members.origin.offer(self._fleet.settings)
            self._offering = asyncio.create_task(offering, context=Context())

    async def invite(self, seconds: int) -> router_pb2.InviteResponse:
        limits.check_size("the invitation", seconds, limits.MAX_INVITATION_SECONDS, "seconds")
        await self._open()
        seconds, hosts = seconds or _INVITATION_SECONDS, _hosts(self._fleet.settings.host)
        secret, port = self._roster.invite(seconds), self._roster.ports["join_port"]
        return router_pb2.InviteResponse(
            token=JoinToken(secret, self._authority.fingerprint, port, hosts).encode(),
            expires_unix_seconds=time.time() + seconds,
            addresses=hosts,
            loopback=all(map(is_loopback, hosts)),
        )

    def revoke(self, machine: str) -> None:
        self._members.expel(self._roster.revoke(machine))
        log.info("machine %s is revoked", machine)

    def summaries(self) -> list[router_pb2.MachineSummary]:
        hosts = {identity: each.host for identity, each in self._members.attending.items()}
        return [
            router_pb2.MachineSummary(name=name, address=hosts.get(identity, ""))
            for identity, name in self._roster.machines.items()
        ]

    async def Enroll(self, request: pb.EnrollRequest, call: Any) -> pb.EnrollResponse:
        self._roster.check_invitation(request.secret)
        identity = new_identity()
        certificate = self._authority.certify(request.signing_request, identity)
        name = self._roster.admit(request.secret, identity, request.name)
        log.info("machine %s has joined from %s", name, peer_host(call.peer()))
        port = self._roster.ports["fleet_port"]
        return pb.EnrollResponse(name=name, certificate=certificate, fleet_port=port)

    def Attend(self, request: pb.AttendRequest, call: Any) -> AsyncIterator[pb.AttendResponse]:
        host = peer_host(call.peer())
        return self._members.attend(identity_of(call), host, request, self._authority.tls)

    async def ReadChunk(self, request: pb.ReadChunkRequest, call: Any) -> pb.ReadChunkResponse:
        self._roster.name_of(identity_of(call))
        return pb.ReadChunkResponse(data=await self._members.origin.read(request))

    async def _open(self) -> None:
        # Most servers never invite anyone, and needn't load the library for certificates.
        with needs_extra("router"):
            from layaway.router.joining.authority import Authority

        async with self._opening:
            self._authority = Authority(self._folder)
            for setting in [each for each in _USUAL_PORTS if each not in self._servers]:
                server, port = self._bind(setting)
                if setting == "join_port":
                    fleet_pb2_grpc.add_EnrollmentServiceServicer_to_server(self, server)  # type: ignore[arg-type]
                else:
                    fleet_pb2_grpc.add_FleetServiceServicer_to_server(self, server)  # type: ignore[arg-type]
                    fleet_pb2_grpc.add_WeightsServiceServicer_to_server(self, server)  # type: ignore[arg-type]
                self._roster.keep_ports(self._roster.ports | {setting: port})
                # Its calls must not inherit the request that happened to open the port.
                await asyncio.create_task(server.start(), context=Context())
                self._servers[setting] = server
            if not self._offering:
                self.models_changed()

    def _bind(self, setting: str) -> tuple[grpc.aio.Server, int]:
        """The port that was set, or else the last one. Any will do until a machine relies on it."""
        settings, mutual = self._fleet.settings, setting == "fleet_port"
        bind = partial(bind_fleet_port, self._authority.tls, settings.host, mutual=mutual)
        chosen, last = getattr(settings, setting), self._roster.ports.get(setting)
        if fixed := chosen or (mutual and self._roster.machines and last):
            return bind(fixed)
        if chosen is None:
            with suppress(ConfigurationError):
                return bind(last or _USUAL_PORTS[setting])
        return bind(0)


def _hosts(listening_on: str) -> tuple[str, ...]:
    """For a wildcard, each interface's address and then the host's name, which outlasts them."""
    if listening_on not in ("0.0.0.0", "::"):
        return (listening_on,)
    families = {socket.AF_INET, *([socket.AF_INET6] if listening_on == "::" else [])}
    up = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    addresses = [
        each.address
        for name, interface in psutil.net_if_addrs().items()
        for each in interface
        if name in up and each.family in families
        if not (is_loopback(each.address) or ipaddress.ip_address(each.address).is_link_local)
    ]
    return (*addresses[:_MAX_HOSTS], socket.gethostname()) if addresses else ("127.0.0.1",)
