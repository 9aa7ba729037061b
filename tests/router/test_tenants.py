"""What each key may do and see."""

import grpc
import pytest
from google.protobuf import message_factory

from layaway.v1 import generation_pb2 as pb
from layaway.v1 import router_pb2, router_pb2_grpc, worker_pb2, worker_pb2_grpc
from tests.support.calls import greedy, refused, reply, restore, save
from tests.support.routing import status
from tests.support.scripted import scripted
from tests.support.stack import Process

METHODS = list(router_pb2.DESCRIPTOR.services_by_name["RouterService"].methods)
SECRET = "My secret plan has many steps. " * 10


class Keyed:
    """A stub that shows a key."""

    def __init__(self, server, key, *more):
        self._stub = router_pb2_grpc.RouterServiceStub(server.channel)
        self._metadata = (("authorization", f"Bearer {key}"), *more) if key else ()
        self.stub = self

    def __getattr__(self, name):
        method = getattr(self._stub, name)
        return lambda request, **options: method(request, metadata=self._metadata, **options)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    keys = {"api_key": ["first", "second"], "operator_key": "operator"}
    folder = tmp_path_factory.mktemp("tenants")
    with Process(folder, "serve", models={"m": scripted()}, **keys) as server:
        yield server


@pytest.mark.parametrize("method", METHODS, ids=lambda method: method.name)
def test_every_rpc_refuses_a_missing_or_wrong_key(server, method):
    request = message_factory.GetMessageClass(method.input_type)()
    for key in (None, "wrong"):
        with refused("UNAUTHENTICATED", "key"):
            call = getattr(Keyed(server, key), method.name)
            list(call(iter([request]) if method.client_streaming else request))


@pytest.mark.parametrize("name", ["Load", "Activate", "Deactivate", "Unload", "Drain"])
def test_lifecycle_calls_need_the_operators_key(server, name):
    request = router_pb2.WorkerModelRequest(worker="cpu")
    if name == "Drain":
        request = router_pb2.DrainRequest(worker="cpu", undo=True)
    with refused("PERMISSION_DENIED", name, "operator"):
        getattr(Keyed(server, "first"), name)(request)
    getattr(Keyed(server, "operator"), name)(request)


def test_one_key_cannot_read_clear_reuse_or_see_anothers_conversation(server):
    first = Keyed(server, "first", ("x-request-id", "mine-1"))
    second = Keyed(server, "second", ("x-layaway-tenant", ""))
    operator = Keyed(server, "operator")
    reply(first, SECRET, session="s")
    assert "request_id=mine-1" in server.log

    assert not status(second).decisions
    assert status(first).decisions[0].request_id == "mine-1"
    assert status(operator).decisions[0].request_id == "mine-1"
    assert not status(second).workers[0].models[0].conversations
    assert second.Route(greedy(SECRET, session="s")).route.candidates[0].cached_tokens == 0
    with refused("NOT_FOUND"):
        save(second, "m", "s")
    with refused("PERMISSION_DENIED"):
        list(second.SaveState(pb.SaveStateRequest(conversation=1)))
    assert second.ClearState(pb.ClearStateRequest(all=True)).cleared == 0
    assert reply(second, SECRET, session="s").usage.reused_tokens == 0
    assert reply(first, SECRET, session="s").usage.reused_tokens > 200


def test_only_an_operators_payload_is_trusted(server):
    user, operator = Keyed(server, "first"), Keyed(server, "operator")
    reply(user, "Another plan. " * 10, session="t")
    state = save(user, "m", "t")
    assert restore(user, "m", state, session="u").rebuilt
    assert not restore(operator, "m", state, session="u").rebuilt
    with refused("PERMISSION_DENIED", "keep_identity"):
        restore(user, "m", state, keep_identity=True)


def test_a_child_takes_no_key_but_its_routers(server):
    operator = Keyed(server, "operator")
    reply(operator)
    with grpc.insecure_channel(status(operator).workers[0].address) as channel:
        stub = worker_pb2_grpc.WorkerServiceStub(channel)
        with refused("UNAUTHENTICATED"):
            stub.GetInfo(
                worker_pb2.GetInfoRequest(), metadata=[("authorization", "Bearer operator")]
            )
