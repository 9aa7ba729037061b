"""What a token and a joined machine's certificate are good for, on a server of the test's own."""

import asyncio
import json
import os
import signal
from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace

import grpc
import pytest

from layaway.client import Client
from layaway.router.fleet.link import Link
from layaway.router.joining.authority import ROUTER_IDENTITY
from layaway.router.joining.machine.enrollment import enroll, tls_of
from layaway.router.joining.ports import expecting
from layaway.router.joining.tokens import JoinToken
from layaway.shared.errors import (
    PermissionDenied,
    Unauthenticated,
    Unavailable,
    Unimplemented,
)
from layaway.v1 import fleet_pb2, fleet_pb2_grpc, router_pb2, router_pb2_grpc, worker_pb2
from layaway.v1.generation_pb2 import SaveStateRequest
from tests.support.holds import held
from tests.support.machines import JoinedMachine
from tests.support.scripted import scripted
from tests.support.stack import Process, free_ports, wait_until

KEYS = {"api_key": ["users-key"], "operator_key": "operators-key", "service_key": "services-key"}


@pytest.fixture(scope="module")
def site(tmp_path_factory, tiny_llama):
    """`honest` is a real machine. The tests play others, with certificates from real tokens."""
    folder = tmp_path_factory.mktemp("trust")
    table = {"source": tiny_llama, "draft": tiny_llama, "threads": 1, "library": "/lib/own.so"}
    models = {"tiny": table, "own": scripted()}
    ports = dict(zip(("join_port", "fleet_port"), free_ports(2), strict=True))
    with ExitStack() as stack:
        server = Process(folder, "serve", "--device=cpu", models=models, **KEYS, **ports)
        stack.enter_context(server)
        boss = stack.enter_context(Client(server.address, api_key="operators-key"))
        token = boss.invite().token
        honest = JoinedMachine(folder / "honest").start(token)
        stack.callback(honest.stop)
        wait_until(lambda: honest.serves(boss, "tiny"))
        yield SimpleNamespace(**locals())


@pytest.fixture
async def member(site, tmp_path):
    """A machine that has enrolled and is attending, with no workers."""
    enrolled = await enroll(JoinToken.decode(site.boss.invite().token), tmp_path, "member")
    links = []

    def connect(address, identity, key=None):
        links.append(Link(address, key, expecting(tls_of(tmp_path), identity)))
        return links[-1]

    router = connect(f"127.0.0.1:{enrolled.port}", ROUTER_IDENTITY)
    request = fleet_pb2.AttendRequest(worker_key="k" * 16, weights_port=site.server.http_port)
    call = router.fleet.Attend(request)
    assignment = (await call.read()).assignment
    (peer,) = [
        each for each in assignment.peers if each.address != f"127.0.0.1:{request.weights_port}"
    ]
    chunk = fleet_pb2.ReadChunkRequest(sha256=assignment.models[0].files["source"].parts[0].sha256)
    yield SimpleNamespace(name=enrolled.name, **locals())
    for each in links:
        await each.close()


async def test_a_used_expired_or_altered_token_is_refused(site, tmp_path):
    short = JoinToken.decode(site.boss.invite(seconds=1).token)
    good = JoinToken.decode(site.boss.invite().token)
    await asyncio.sleep(1)
    for token, message in [
        (JoinToken.decode(site.token), "has been used"),
        (short, "has expired"),
        (replace(good, secret=bytes(16)), "has been used"),
        (replace(good, authority=bytes(32)), "isn't the one that made this token"),
    ]:
        with pytest.raises(PermissionDenied, match=message):
            await enroll(token, tmp_path, "refused")

    assert "refused" not in [machine.name for machine in site.boss.status().machines]
    assert (await enroll(good, tmp_path, "honest")).name == "honest-2"


def test_a_users_key_neither_invites_nor_revokes_nor_changes_models(site):
    with Client(site.server.address, api_key="users-key") as user:
        for call in (
            user.invite,
            user.reload,
            lambda: user.revoke("honest"),
            lambda: user.add_model("/absent.gguf"),
            lambda: user.update_model("tiny"),
            lambda: user.remove_model("tiny"),
        ):
            with pytest.raises(PermissionDenied):
                call()


async def test_a_machine_is_sent_no_key_path_or_code(site, member, tiny_llama):
    (model,) = member.assignment.models
    assert (model.name, json.loads(model.settings)) == ("tiny", {})
    assert set(model.files) == {"source", "draft"}
    files = [path for path in site.honest.folder.rglob("*") if path.is_file()]
    received = member.assignment.SerializeToString() + b"".join(it.read_bytes() for it in files)
    for secret in ("users-key", "operators-key", "services-key", "own.so", str(tiny_llama.parent)):
        assert secret.encode() not in received


async def test_a_certificate_makes_no_call_of_a_client_or_an_operator(site, member):
    for port in site.ports.values():
        link = member.connect(f"127.0.0.1:{port}", ROUTER_IDENTITY, "operators-key")
        invite = router_pb2_grpc.RouterServiceStub(link._channel).Invite
        with pytest.raises(Unimplemented):
            await link.ask(invite, router_pb2.InviteRequest())
    joining = member.connect(f"127.0.0.1:{site.ports['join_port']}", ROUTER_IDENTITY)
    with pytest.raises(Unimplemented):
        await joining.ask(joining.weights.ReadChunk, member.chunk)


async def test_a_certificate_opens_no_other_worker_and_passes_for_no_other_machine(site, member):
    site.boss.generate("Hi", model="tiny", device="honest/cpu", session="s", max_tokens=2)
    address = site.honest.worker(site.boss).address
    for key in (None, "services-key", "k" * 16):
        link = member.connect(address, member.peer.identity, key)
        with pytest.raises(Unauthenticated):
            await link.ask(link.worker.GetInfo, worker_pb2.GetInfoRequest())
        for method, request in (
            (link.worker.SaveState, SaveStateRequest(session="s")),
            (link.worker.OfferState, SaveStateRequest(session="s")),
            (link.worker.FetchState, worker_pb2.FetchStateRequest()),
        ):
            with pytest.raises(Unauthenticated), link.call(method, request) as call:
                await call.read()

    posing = member.connect(member.peer.address, ROUTER_IDENTITY)
    with pytest.raises(Unavailable, match=r"(?i)hostname|peer name"):
        await posing.ask(posing.weights.ReadChunk, member.chunk)


async def test_weights_need_a_certificate(site, member):
    credentials = grpc.ssl_channel_credentials(
        (site.honest.credentials / "authority.crt").read_bytes()
    )
    router = f"127.0.0.1:{site.ports['fleet_port']}", ROUTER_IDENTITY
    for address, name in (router, (member.peer.address, member.peer.identity)):
        options = [("grpc.ssl_target_name_override", name), ("grpc.enable_http_proxy", 0)]
        async with grpc.aio.secure_channel(address, credentials, options) as channel:
            with pytest.raises(grpc.RpcError) as refusal:
                await fleet_pb2_grpc.WeightsServiceStub(channel).ReadChunk(member.chunk)
        assert refusal.value.code() is grpc.StatusCode.UNAVAILABLE


async def test_revoking_reaches_connections_that_are_open(site, member, tiny_llama):
    peer = member.connect(member.peer.address, member.peer.identity)
    for link in (member.router, peer):
        assert (
            await link.ask(link.weights.ReadChunk, member.chunk)
        ).data == tiny_llama.read_bytes()

    site.boss.revoke(member.name)

    for call in (member.call, member.router.fleet.Attend(member.request)):
        with pytest.raises(grpc.RpcError, match="has been revoked"):
            while await call.read():
                pass
    with pytest.raises(PermissionDenied):
        await member.router.ask(member.router.weights.ReadChunk, member.chunk)
    with pytest.raises(PermissionDenied):
        async with asyncio.timeout(60):
            while True:  # The peer hears of it on a call of its own.
                await peer.ask(peer.weights.ReadChunk, member.chunk)


def test_a_killed_worker_is_restarted_and_a_revoked_machines_reply_goes_on_elsewhere(site):
    boss, honest = site.boss, site.honest
    killed = honest.worker(boss).pid
    os.kill(killed, signal.SIGKILL)
    wait_until(lambda: honest.worker(boss).pid not in (0, killed) and honest.serves(boss, "tiny"))

    boss.drain("cpu")
    options = {"model": "tiny", "max_tokens": 2000, "ignore_eos": True}
    with held() as release, boss.stream("Hi", **options) as running:
        tokens = iter(running)
        written = len(next(tokens).ids)
        # Frozen, it can't stop by itself, so it is the router that must end the call.
        frozen = [honest.popen.pid, honest.worker(boss).pid]
        for pid in frozen:
            os.kill(pid, signal.SIGSTOP)
        release()
        boss.drain("cpu", undo=True)
        boss.revoke("honest")
        assert written + sum(len(token.ids) for token in tokens) == 2000
    assert [attempt.worker for attempt in running.reply.timings.attempts] == ["honest/cpu", "cpu"]
    assert honest.worker(boss) is None
    assert site.server.metric("layaway_router_failovers_total", cause="drained") == 1

    for pid in frozen:
        os.kill(pid, signal.SIGCONT)
    assert honest.popen.wait(30) == 4
    assert honest.start().popen.wait(30) == 4
    assert honest.log.count("error: this machine has been revoked") == 2
