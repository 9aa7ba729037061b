"""State moves straight between workers on a ticket, or through the router where it can't."""

import asyncio
import socket
from array import array
from contextlib import AsyncExitStack, asynccontextmanager
from types import SimpleNamespace
from uuid import uuid4

import grpc
import pytest

from layaway.router import metrics
from layaway.router.fleet.link import Link
from layaway.router.kv.transfer import transfer
from layaway.shared.errors import NotFound, Overloaded, Unauthenticated
from layaway.v1 import generation_pb2 as pb
from layaway.v1 import router_pb2, worker_pb2, worker_pb2_grpc
from layaway.worker.kv_cache.conversation import CacheKey, KvConversation, KvFormat, Snapshot
from layaway.worker.kv_cache.export import ExportBudget, StateExport, Transfers
from layaway.worker.kv_cache.tickets import TICKET, Tickets
from tests.support import ggufs
from tests.support.calls import model_status, refused, reply, save
from tests.support.keyed import SERVICE, As, bearer
from tests.support.routing import fleet, worker
from tests.support.scripted import scripted
from tests.worker.test_checkpoints import BRANCHES, CHAT, EXACT, check_branch

STORY = "x" * 1000


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """The target holds no key, so only a ticket can get it into the source."""
    folder = tmp_path_factory.mktemp("pair")
    hybrid = ggufs.write_delta_net(folder / "hybrid.gguf", context=16384)
    models = {
        "m": scripted(token_bytes=30_000),
        "hybrid": {"source": hybrid, "chat_template": ggufs.THINKING_TEMPLATE, **EXACT},
    }
    source = worker(folder, "source", models, service_key=SERVICE)
    target = worker(folder, "target", models)
    with fleet(folder, [source, target], service_key=SERVICE) as router:
        yield SimpleNamespace(router=router, source=source, target=target, own=As(SERVICE, source))


@pytest.fixture
def session(pair):
    """The name of a session of 30 MB, the only conversation on the source."""
    pair.router.stub.ClearState(pb.ClearStateRequest(all=True))
    reply(pair.own, STORY, session=(name := uuid4().hex))
    return name


@pytest.fixture
def slow_reader(pair):
    """A stub of the source whose window never grows, so that no state is sent before it is read."""
    options = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    with grpc.insecure_channel(pair.source.address, options) as channel:
        yield worker_pb2_grpc.WorkerServiceStub(channel)


def offer(pair, session):
    call = pair.own.OfferState(pb.SaveStateRequest(session=session))
    return call, next(call).ticket


def fetch(stub, ticket):
    return stub.FetchState(worker_pb2.FetchStateRequest(), metadata=[(TICKET, ticket)])


def test_a_hybrids_checkpoints_move_past_the_router(pair):
    router = pair.router
    router.stub.ClearState(pb.ClearStateRequest(all=True))
    for branch in BRANCHES:
        fields = {"cache_salt": branch, "session": branch, "device": "source"}
        reply(router.stub, model="hybrid", messages=CHAT, **fields)
    saved = sum(len(save(pair.own, "hybrid", branch)) for branch in BRANCHES)
    reported = sum(each.bytes for each in model_status(pair.own, "hybrid").conversations)
    assert reported == pytest.approx(saved, rel=0.2)

    router.stub.Drain(router_pb2.DrainRequest(worker="source"))
    try:
        assert router.metric("layaway_router_transfer_bytes_total", path="direct") == saved
        assert router.metric("layaway_router_transfer_bytes_total", path="relayed") == 0
        for branch in BRANCHES:
            check_branch(router.stub, "hybrid", *BRANCHES[branch], branch)
    finally:
        router.stub.Drain(router_pb2.DrainRequest(worker="source", undo=True))


def test_a_ticket_opens_its_one_state_once_and_nothing_else(pair, session):
    reply(pair.own, "Another", session="another")
    call, ticket = offer(pair, session)
    for metadata in ([(TICKET, ticket)], [("authorization", f"Bearer {ticket}")]):
        with refused("UNAUTHENTICATED"):
            next(
                pair.source.stub.SaveState(
                    pb.SaveStateRequest(session="another"), metadata=metadata
                )
            )
    with refused("UNAUTHENTICATED", "ticket"):
        next(fetch(pair.source.stub, ticket[:-1]))

    chunks = fetch(pair.source.stub, ticket)
    assert b"".join(chunk.data for chunk in chunks) == save(pair.own, "m", session)
    assert list(call) == []
    with refused("UNAUTHENTICATED", "used"):
        next(fetch(pair.source.stub, ticket))


def test_clearing_a_conversation_withdraws_its_offer(pair, session, slow_reader):
    (unused_call, unused), (begun_call, begun) = offer(pair, session), offer(pair, session)
    next(chunks := fetch(slow_reader, begun))
    pair.own.ClearState(pb.ClearStateRequest(session=session))
    assert list(unused_call) == list(begun_call) == []
    with refused("UNAUTHENTICATED"):
        next(fetch(slow_reader, unused))
    with refused("NOT_FOUND", "withdrawn"):
        list(chunks)


async def test_a_conversation_that_is_cleared_while_it_is_copied_is_not_sent():
    transfers, budget = Transfers(), ExportBudget(1000, wait_seconds=60)

    def track(covers):
        async def copy():
            transfers.withdraw(covers)
            return snapshot(10)

        return transfers.track(budget.export(None, copy))

    async with track(lambda key: False) as export:
        assert not export.closed.is_set()
    with pytest.raises(NotFound, match="cleared"):
        await track(lambda key: True).__aenter__()
    assert budget.held_bytes == 0


def test_clearing_a_conversation_ends_its_relay(pair, session, slow_reader):
    (held,) = model_status(pair.own, "m").conversations
    request = pb.SaveStateRequest(conversation=held.id)
    next(chunks := slow_reader.SaveState(request, metadata=bearer(SERVICE)))
    pair.own.ClearState(pb.ClearStateRequest(session=session))
    with refused("NOT_FOUND", "withdrawn"):
        list(chunks)


@pytest.mark.parametrize("address", ["", "localhost", "unix:/no/such/socket", "a:1,b:2"])
def test_a_peer_is_a_host_and_a_port(pair, address):
    with refused("INVALID_ARGUMENT", "HOST:PORT"):
        next(pair.target.stub.PullState(worker_pb2.PullStateRequest(address=address, ticket="t")))


@asynccontextmanager
async def links(pair):
    source, target = (Link(each.address, SERVICE) for each in (pair.source, pair.target))
    try:
        yield source, target
    finally:
        await asyncio.gather(source.close(), target.close())


@pytest.mark.parametrize("obstacle", ["a released source", "a released target", "no route"])
async def test_the_router_relays_what_cannot_move_directly(pair, session, obstacle):
    (held,) = model_status(pair.own, "m").conversations
    relayed = metrics.TRANSFER_BYTES.labels("relayed")._value
    before = relayed.get()
    async with links(pair) as (source, target):
        unknown = source._channel.unary_stream("/layaway.v1.WorkerService/New", lambda _: b"")
        with socket.socket() as deaf:
            deaf.bind(("127.0.0.1", 0))
            if obstacle == "a released source":
                source.worker.OfferState = unknown
            elif obstacle == "a released target":
                target.worker.PullState = unknown
            else:
                source.address = f"127.0.0.1:{deaf.getsockname()[1]}"
            await transfer("m", held.id, source, target, "drain")
        assert not target.can_pull_from(source)
    state = save(pair.own, "m", session)
    assert save(pair.target.stub, "m", session) == state
    assert relayed.get() - before == len(state)


async def test_a_conversation_that_has_gone_does_not_count_against_the_direct_path(pair):
    async with links(pair) as (source, target):
        with pytest.raises(NotFound):
            await transfer("m", 1, source, target, "drain")
        assert target.can_pull_from(source)
        target.address = "another-machine.invalid:50051"
        assert not target.can_pull_from(source)
        assert source.can_pull_from(target)


def snapshot(size):
    conversation = KvConversation(CacheKey("", bytes(16)), array("i", [1]))
    return Snapshot(KvFormat("f", "f", "s"), conversation, bytes(size))


async def test_a_ticket_ends_with_its_time_or_its_offer():
    tickets, late = Tickets(seconds=0.01), StateExport(snapshot(10))
    with tickets.issue(StateExport(snapshot(10))) as cancelled:
        tickets.check({TICKET: cancelled})
    with tickets.issue(late) as expired:
        await late.closed.wait()
        for ticket in (cancelled, expired):
            with pytest.raises(Unauthenticated):
                tickets.redeem({TICKET: ticket})


async def test_saves_hold_at_most_the_budget_and_a_state_for_each_key():
    budget, held = ExportBudget(250_000, wait_seconds=60), []

    async def copy():
        return snapshot(100_000)

    async def read_slowly():
        async with budget.export("greedy", copy):
            held.append(budget.held_bytes)
            await asyncio.sleep(0.01)

    await asyncio.gather(*(read_slowly() for _ in range(20)))
    assert len(held) == 20
    assert max(held) < 350_000

    budget = ExportBudget(250_000, wait_seconds=0.01)
    async with AsyncExitStack() as unread:
        for key in ("greedy", "greedy", "greedy", "another"):
            await unread.enter_async_context(budget.export(key, copy))
        with pytest.raises(Overloaded, match="state_memory"):
            await unread.enter_async_context(budget.export("greedy", copy))
    assert budget.held_bytes == 0
