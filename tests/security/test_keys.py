"""Who may call what. RPCs and routes are enumerated, so a new one is tested without a word here."""

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2

from layaway.router.api.console.controls import CONTROLS
from layaway.router.api.console.routes import CONSOLE
from layaway.router.api.http_app import ROUTES
from layaway.v1 import generation_pb2 as pb
from layaway.v1 import router_pb2, scorer_pb2, worker_pb2
from tests.support.calls import refused, reply
from tests.support.keyed import OPERATOR, SERVICE, USER, As, bearer, http
from tests.support.scripted import scripted
from tests.support.stack import Process

FILES = {"router": router_pb2, "worker": worker_pb2, "scorer": scorer_pb2}
RPCS = [
    (name, f"/{service.full_name}/{method.name}")
    for name, file in FILES.items()
    for module in (file, reflection_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
]
KEYED_ROUTES = [
    (method, path.replace("{name:path}", "script"))
    for method, path, _ in ROUTES
    if path not in CONSOLE.public_paths
]
RIGHT = {"router": USER, "worker": SERVICE, "scorer": SERVICE}


def wrong_credentials(service):
    right = RIGHT[service]
    others = {USER, OPERATOR} if right == SERVICE else {SERVICE}
    keys = ["wrong", right[:-1], right + "x", right.upper(), *sorted(others)]
    return [
        [],
        *map(bearer, keys),
        [("authorization", "Bearer")],
        [("authorization", right)],
        [("authorization", f"Basic {right}")],
        [("x-api-key", "wrong")],
    ]


def status_of(process, rpc, metadata):
    """Sends one empty message, which every kind of RPC can take."""
    call = process.channel.stream_stream(rpc)(iter([b""]), metadata=metadata, timeout=60)
    try:
        next(call, None)
    except grpc.RpcError as error:
        return error.code().name
    call.cancel()
    return "OK"


@pytest.mark.parametrize(("service", "rpc"), RPCS)
def test_every_rpc_refuses_a_missing_or_wrong_key(fleet, service, rpc):
    process = getattr(fleet, service)
    for metadata in wrong_credentials(service):
        assert status_of(process, rpc, metadata) == "UNAUTHENTICATED", metadata
    admitted = status_of(process, rpc, bearer(RIGHT[service]))
    if rpc.endswith("/FetchState"):
        assert admitted == "UNAUTHENTICATED", "only a ticket opens it"
    else:
        assert admitted not in ("UNAUTHENTICATED", "UNIMPLEMENTED", "INTERNAL", "UNKNOWN")


@pytest.mark.parametrize("method", ["Generate", "GenerateOnce"])
def test_a_refused_key_is_not_logged_as_a_fault(fleet, method):
    rpc = f"/layaway.v1.RouterService/{method}"
    assert status_of(fleet.router, rpc, bearer("wrong")) == "UNAUTHENTICATED"
    assert status_of(fleet.router, rpc, bearer(USER)) != "UNAUTHENTICATED"
    assert "Traceback" not in fleet.router.log


@pytest.mark.parametrize(("method", "path"), [*KEYED_ROUTES, ("GET", "/no/such/route")])
def test_every_route_refuses_a_missing_or_wrong_key(fleet, method, path):
    for headers in wrong_credentials("router"):
        response = http(fleet.router, method, path, headers)
        assert response.status_code == 401, headers
        assert response.headers["www-authenticate"].startswith("Bearer")
    admitted = (200, 400, 404)
    for headers in (bearer(USER), [("x-api-key", USER)]):
        status = http(fleet.router, method, path, headers).status_code
        assert status in ((403,) if path in CONTROLS else admitted)
    assert http(fleet.router, method, path, bearer(OPERATOR)).status_code in admitted


@pytest.mark.parametrize("path", ["/status/", "//status", "/health/%2e%2e/status", "/metrics/x"])
def test_a_path_that_resembles_an_open_one_needs_a_key(fleet, path):
    assert http(fleet.router, "GET", path).status_code == 401


@pytest.mark.parametrize("service", FILES)
def test_health_and_metrics_need_no_key(fleet, service):
    process = getattr(fleet, service)
    answer = health_pb2_grpc.HealthStub(process.channel).Check(health_pb2.HealthCheckRequest())
    assert answer.status == health_pb2.HealthCheckResponse.SERVING
    for path in ("/health", "/health/live", "/metrics"):
        assert http(process, "GET", path).status_code == 200


@pytest.mark.parametrize("service", ["worker", "scorer"])
def test_an_internal_service_has_no_other_route(fleet, service):
    for method, path in [*KEYED_ROUTES, ("GET", "/")]:
        assert http(getattr(fleet, service), method, path).status_code == 404


def test_the_consoles_page_is_open_and_tells_nothing_of_the_fleet(fleet):
    (worker,) = As(USER, fleet.router).GetStatus(router_pb2.GetStatusRequest()).workers
    page = http(fleet.router, "GET", "/")
    assert page.status_code == 200
    assert worker.name not in page.text


@pytest.mark.parametrize("rpc", ["Load", "Activate", "Deactivate", "Unload", "Drain"])
def test_lifecycle_and_drain_need_the_operators_key(fleet, rpc):
    user, operator = As(USER, fleet.router), As(OPERATOR, fleet.router)
    (worker,) = user.GetStatus(router_pb2.GetStatusRequest()).workers
    reply(user, model="script")
    request = router_pb2.WorkerModelRequest(worker=worker.name, model="script")
    if rpc == "Drain":
        request = router_pb2.DrainRequest(worker=worker.name, undo=True)

    with refused("PERMISSION_DENIED", rpc, "operator"):
        getattr(user, rpc)(request)
    getattr(operator, rpc)(request)


def test_only_the_operator_reaches_state_by_its_id_or_restores_it_as_another(fleet):
    user = As(USER, fleet.router)
    with refused("PERMISSION_DENIED", "operator"):
        list(user.SaveState(pb.SaveStateRequest(conversation=0)))
    with refused("PERMISSION_DENIED", "keep_identity"):
        user.RestoreState(iter([pb.RestoreStateRequest(keep_identity=True)]))


@pytest.fixture(scope="module")
def keyless(tmp_path_factory):
    with Process(
        tmp_path_factory.mktemp("keyless"), "serve", "--device=cpu", models={"m": scripted()}
    ) as server:
        yield server


@pytest.mark.parametrize(("method", "path"), KEYED_ROUTES)
def test_a_page_of_another_origin_cannot_use_a_keyless_server(keyless, method, path):
    rebound = f"site.example:{keyless.http_port}"
    for headers in (
        {"origin": "https://site.example", "content-type": "text/plain"},
        {"origin": "null"},
        {"origin": f"http://{rebound}", "host": rebound},
        {"host": rebound},
    ):
        response = http(keyless, method, path, headers.items())
        assert response.status_code == 403, headers
        assert "access-control-allow-origin" not in response.headers
    assert http(keyless, "GET", "/status", [("origin", keyless.url)]).status_code == 200


def test_the_workers_of_serve_take_only_their_own_router_even_with_no_key_set(keyless):
    reply(keyless.stub)
    (worker,) = keyless.stub.GetStatus(router_pb2.GetStatusRequest()).workers
    with grpc.insecure_channel(worker.address) as channel, refused("UNAUTHENTICATED"):
        channel.unary_unary("/layaway.v1.WorkerService/GetInfo")(b"")
