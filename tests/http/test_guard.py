"""Keys, origins, limits and request ids; and what HTTP says when the workers fail."""

import json
import socket

import httpx2
import openai
import pytest

from layaway.router.api.console.controls import CONTROLS
from layaway.router.api.console.routes import CONSOLE
from layaway.router.api.http.origins import Origins
from layaway.router.api.http_app import ROUTES
from layaway.shared import limits
from layaway.shared.errors import ConfigurationError, PermissionDenied
from layaway.shared.settings import Settings
from tests.support.scripted import scripted
from tests.support.stack import Process, wait_until

CHAT = "/v1/chat/completions"
FRIEND = "https://app.example"
ALICE, BOB = ({"authorization": f"Bearer {key}"} for key in ("key-a", "key-b"))


def saying(text, **fields):
    return {"messages": [{"role": "user", "content": text}], **fields}


@pytest.fixture(scope="module")
def keyed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keyed")
    (folder / "bad.gguf").write_bytes(b"garbage")
    models = {
        "toy": scripted(step_seconds=0.005, ctx=100_000),
        "bad": {"source": folder / "bad.gguf"},
    }
    settings = {"api_key": ["key-a", "key-b"], "operator_key": "key-o", "allow_origin": FRIEND}
    with (
        Process(folder, "serve", "--device=cpu", models=models, max_streams=8, **settings) as stack,
        httpx2.Client(base_url=stack.url, timeout=60) as client,
    ):
        yield client


@pytest.mark.parametrize(
    ("method", "path"), [route[:2] for route in ROUTES if route[1] not in CONSOLE.public_paths]
)
def test_every_route_refuses_a_missing_or_wrong_key(keyed, method, path):
    path = path.replace("{name:path}", "toy")
    for headers in ({}, {"authorization": "Bearer wrong"}, {"x-api-key": "key-"}):
        response = keyed.request(method, path, headers=headers)
        assert response.status_code == 401
        assert response.json()["error"]
        if not path.startswith(("/v1/messages", "/api/")):  # These have errors of their own.
            assert response.json()["error"]["code"] == "invalid_api_key"
        assert response.headers["x-request-id"]
    admitted = (403,) if path in CONTROLS else (200, 400)
    assert keyed.request(method, path, headers=ALICE).status_code in admitted


@pytest.mark.parametrize("path", ["/", "/health", "/health/live", "/metrics"])
def test_probes_metrics_and_the_page_need_no_key(keyed, path):
    assert keyed.get(path).status_code == 200


def test_one_key_doesnt_get_the_cache_of_another_through_a_prompt_cache_key(keyed):
    def cached(headers):
        body = {"input": "private " * 30, "max_output_tokens": 1, "prompt_cache_key": "shared"}
        usage = keyed.post("/v1/responses", json=body, headers=headers).json()["usage"]
        return usage["input_tokens_details"]["cached_tokens"]

    cached(ALICE)
    assert cached(ALICE) > 200 > cached({"authorization": "Bearer key-o"})


def test_one_key_sees_neither_the_cache_nor_the_decisions_of_another(keyed):
    def cached(headers):
        reply = keyed.post(CHAT, json=saying("secret " * 30, max_tokens=1), headers=headers)
        return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    def seen_by(headers):
        return {d["request_id"] for d in keyed.get("/status", headers=headers).json()["decisions"]}

    cached(ALICE)
    assert cached(ALICE | {"x-request-id": "alices"}) > 0
    assert cached(BOB) == 0
    assert "alices" in seen_by(ALICE) - seen_by(BOB)


def test_a_request_id_is_kept_only_when_it_is_safe(http):
    def answered(given):
        return http.get("/v1/models", headers={"x-request-id": given}).headers["x-request-id"]

    assert answered("trace-1") == "trace-1"
    assert answered("<b> x").isalnum()


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "https://other.example"},
        {"origin": "null"},
        {"origin": "http://127.0.0.1:1"},
        {"host": "rebound.example", "origin": "http://rebound.example"},
        {"host": "localhost.other.example"},
    ],
)
def test_a_page_of_another_origin_cant_use_a_keyless_server(http, headers):
    response = http.post(CHAT, json=saying("say(x)"), headers=headers)
    assert response.status_code == 403
    assert "access-control-allow-origin" not in response.headers


@pytest.mark.parametrize("host", ["localhost:1", "127.0.0.1:1", "[::1]:1", "app.localhost"])
def test_the_servers_own_page_can(http, host):
    headers = {"host": host, "origin": f"http://{host}"}
    assert http.post(CHAT, json=saying("say(x)"), headers=headers).status_code == 200


def test_only_an_allowed_origin_is_granted_cors_and_it_still_needs_its_key(keyed):
    asking = {"access-control-request-method": "POST", "access-control-request-headers": "x-a"}
    granted = keyed.options(CHAT, headers=asking | {"origin": FRIEND})
    assert granted.headers["access-control-allow-origin"] == FRIEND
    assert granted.headers["access-control-allow-headers"] == "x-a"
    assert keyed.options(CHAT, headers=asking | {"origin": f"{FRIEND}.org"}).status_code == 403
    refused = keyed.get("/v1/models", headers={"origin": FRIEND})
    assert (refused.status_code, refused.headers["access-control-allow-origin"]) == (401, FRIEND)


def test_an_allowed_origin_is_read_as_a_browser_would_write_it():
    origins = Origins(Settings(allow_origin="HTTPS://App.Example:443/"))
    origins.check({"host": "app.example", "origin": FRIEND})
    with pytest.raises(PermissionDenied):
        origins.check({"host": "localhost", "origin": "http://app.example"})
    with pytest.raises(ConfigurationError, match="scheme://host"):
        Origins(Settings(allow_origin="app.example"))


def test_a_body_over_the_limit_is_refused_before_it_is_sent(stack):
    with socket.create_connection(("127.0.0.1", stack.http_port), timeout=30) as connection:
        length = limits.MESSAGE_BYTES + 1
        connection.sendall(f"POST {CHAT} HTTP/1.1\r\ncontent-length: {length}\r\n\r\n".encode())
        assert b" 413 " in connection.recv(64)


def test_a_body_of_unstated_length_is_refused_at_the_limit(http):
    response = http.post(CHAT, content=(b" " * (1 << 20) for _ in range(17)))
    assert response.status_code == 413
    assert str(limits.MESSAGE_BYTES) in response.json()["error"]["message"]


def test_requests_beyond_the_open_limit_are_refused_until_one_leaves(keyed):
    head = f"POST {CHAT} HTTP/1.1\r\nx-api-key: key-a\r\ncontent-length: 9\r\n"
    held = [socket.create_connection(("127.0.0.1", keyed.base_url.port)) for _ in range(8)]
    try:
        for connection in held:
            connection.sendall(head.encode() + b"expect: 100-continue\r\n\r\n")
            assert b" 100 " in connection.recv(64)
        refused = keyed.get("/v1/models", headers=BOB)
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert keyed.get("/health").status_code == 200
    finally:
        for connection in held:
            connection.close()
    wait_until(lambda: keyed.get("/v1/models", headers=BOB).status_code == 200)


def test_a_broken_model_is_the_servers_fault_and_not_worth_retrying(keyed):
    response = keyed.post(CHAT, json=saying("Hi", model="bad", stream=True), headers=ALICE)
    assert (response.status_code, response.headers["x-should-retry"]) == (503, "false")


def test_systemone_says_so_when_laya_is_off(keyed):
    body = {"state": "x", "questions": {"q": {"type": "noul", "instructions": "Is it?"}}}
    response = keyed.post("/v1/systemone", json=body, headers=ALICE)
    assert response.status_code == 503
    assert "laya" in response.json()["detail"].lower()


def test_a_failure_after_the_first_token_ends_the_stream_with_an_error(keyed):
    sdk = openai.OpenAI(base_url=str(keyed.base_url.join("/v1")), api_key="key-a", max_retries=0)
    stream = sdk.chat.completions.create(model="toy", stream=True, **saying("fail(20)"))
    assert next(stream).choices[0].delta.role == "assistant"
    with pytest.raises(openai.APIError) as raised:
        list(stream)
    assert "server_error" in json.dumps(raised.value.body)
