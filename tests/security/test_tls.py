"""TLS on a router's ports, and mutual TLS behind it."""

import ssl
from contextlib import contextmanager

import grpc
import httpx2
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from layaway.client import Client
from layaway.v1.generation_pb2 import SaveStateRequest
from layaway.v1.router_pb2_grpc import RouterServiceStub
from layaway.v1.worker_pb2 import PullStateRequest
from layaway.v1.worker_pb2_grpc import WorkerServiceStub
from tests.support.calls import greedy, refused
from tests.support.certificates import write_certificates
from tests.support.keyed import SERVICE, USER, bearer, http, keyed_fleet
from tests.support.scripted import scripted
from tests.support.stack import Process, wait_until

NAME = "layaway.example"


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    return write_certificates(tmp_path_factory.mktemp("ours"), NAME)


@pytest.fixture(scope="module")
def foreign(tmp_path_factory):
    """The same name, from another authority."""
    return write_certificates(tmp_path_factory.mktemp("foreign"), NAME)


@pytest.fixture(scope="module")
def secured(tmp_path_factory, ours):
    models = {"plain": scripted(), "coder": scripted()}
    with keyed_fleet(tmp_path_factory.mktemp("tls"), models, **ours, tls_server_name=NAME) as fleet:
        yield fleet


@contextmanager
def channel_to(process, trusting, showing=None, name=NAME):
    identity = [showing[part].read_bytes() for part in ("tls_key", "tls_cert")] if showing else []
    credentials = grpc.ssl_channel_credentials(trusting["tls_ca"].read_bytes(), *identity)
    options = [("grpc.ssl_target_name_override", name), ("grpc.use_local_subchannel_pool", 1)]
    with grpc.secure_channel(process.address, credentials, options) as channel:
        yield channel


def check_health(channel):
    return health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=60)


def test_a_request_crosses_all_three_services_and_the_client_needs_no_certificate(secured, ours):
    with channel_to(secured.router, ours) as channel:
        answer = RouterServiceStub(channel).GenerateOnce(greedy("say(hi)"), metadata=bearer(USER))
    assert answer.result.text == "hi"
    assert answer.route.class_source == "classifier"


def test_a_worker_fetches_state_with_its_own_certificate(secured, ours):
    """It is its own peer here."""
    worker, key = secured.worker, bearer(SERVICE)
    with channel_to(worker, ours, ours) as channel:
        stub = WorkerServiceStub(channel)
        stub.GenerateOnce(greedy(session="s"), metadata=key)
        offer = stub.OfferState(SaveStateRequest(session="s"), metadata=key)
        pull = PullStateRequest(address=worker.address, ticket=next(offer).ticket)
        with refused("UNAVAILABLE", "Hostname"):
            list(stub.PullState(pull, metadata=key))
        pull.tls_server_name = NAME
        restored = list(stub.PullState(pull, metadata=key))[-1].restored
    assert restored.tokens
    assert not restored.rebuilt


def test_the_python_client_speaks_it(secured, ours):
    with Client(
        secured.router.address, api_key=USER, tls_ca=ours["tls_ca"], tls_server_name=NAME
    ) as client:
        assert [model.name for model in client.models()] == ["plain", "coder"]


def test_a_routers_http_is_https_and_still_needs_a_key(secured, ours):
    url = f"https://127.0.0.1:{secured.router.http_port}/v1/models"
    context = ssl.create_default_context(cafile=ours["tls_ca"])
    with httpx2.Client(verify=context, trust_env=False) as client:
        for headers, status in ((bearer(USER), 200), ([], 401)):
            assert (
                client.get(url, headers=headers, extensions={"sni_hostname": NAME}).status_code
                == status
            )
    with pytest.raises(httpx2.TransportError):
        http(secured.router, "GET", "/health")


@pytest.mark.parametrize("service", ["router", "worker", "scorer"])
def test_no_service_takes_grpc_in_the_clear(secured, service):
    with refused("UNAVAILABLE"):
        check_health(getattr(secured, service).channel)


@pytest.mark.parametrize("service", ["worker", "scorer"])
def test_an_internal_service_demands_a_certificate_from_its_authority(
    secured, ours, foreign, service
):
    process = getattr(secured, service)
    for showing in (None, foreign):
        with channel_to(process, ours, showing) as channel, refused("UNAVAILABLE"):
            check_health(channel)
    with channel_to(process, ours, ours) as channel:
        assert check_health(channel).status == health_pb2.HealthCheckResponse.SERVING
    assert http(process, "GET", "/health").status_code == 200


@pytest.mark.parametrize("fault", ["authority", "name"])
def test_a_router_refuses_a_worker_that_it_cannot_verify(tmp_path, secured, ours, foreign, fault):
    wrong = {"tls_ca": foreign["tls_ca"]} if fault == "authority" else {"tls_server_name": "other"}
    settings = ours | {"tls_server_name": NAME} | wrong
    router = Process(tmp_path, "router", worker=[secured.worker.address], **settings)
    router.start(wait=False)
    try:
        wait_until(lambda: "can't reach the worker" in router.log)
    finally:
        router.stop()
    assert ("CERTIFICATE_VERIFY_FAILED" if fault == "authority" else "Hostname") in router.log


def test_a_key_that_is_not_the_certificates_is_refused_at_start(tmp_path, ours, foreign):
    router = Process(tmp_path, "router", tls_cert=ours["tls_cert"], tls_key=foreign["tls_key"])
    assert router.start(wait=False).popen.wait(60) != 0
    assert "--tls-key" in router.log
    assert "Traceback" not in router.log
