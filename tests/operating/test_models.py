"""Adding, updating and removing models on a running server, and who may."""

import json
from contextlib import nullcontext
from dataclasses import replace

import grpc
import httpx2
import ollama
import pytest

from layaway.client import Client
from layaway.router.api.console.controls import CONTROLS
from layaway.router.fleet.overlay import AddedModel, Overlay
from layaway.router.requests.administration import authorize
from layaway.shared.errors import (
    ConfigurationError,
    FailedPrecondition,
    InvalidArgument,
    ModelNotFound,
    NotFound,
    PermissionDenied,
)
from layaway.shared.runtime.auth import PublicGate
from layaway.shared.runtime.listeners import is_direct, peer_host
from layaway.shared.settings import Settings
from layaway.v1 import router_pb2
from tests.support.ggufs import write_llama
from tests.support.scripted import scripted
from tests.support.stack import Process

GREEDY = {"temperature": 0, "max_tokens": 12}


@pytest.fixture(scope="module")
def server(tmp_path_factory, home):
    models = {"slow": scripted(step_seconds=0.01), "ruled": scripted()}
    settings = {
        "rules": [{"class": "code", "model": "ruled"}],
        "allow_origin": ["https://app.test"],
    }
    folder = tmp_path_factory.mktemp("serve")
    with Process(folder, "serve", "--device=cpu", models=models, env=home, **settings) as server:
        yield server


@pytest.fixture
def client(server):
    with Client(server.address) as client:
        yield client


def names(client):
    return [model.name for model in client.models()]


def test_a_hub_model_is_added_with_progress_updated_and_removed(hub, server, client, tmp_path):
    hub.publish("acme/tiny", {"tiny-Q8_0.gguf": write_llama(tmp_path / "1.gguf", seed=1)})
    steps = []
    assert client.add_model("acme/tiny", aliases=["t"], on_progress=steps.append) == "tiny"

    size = (tmp_path / "1.gguf").stat().st_size
    assert (size, size) in [
        (it.completed_bytes, it.total_bytes) for it in steps if "Down" in it.step
    ]
    assert [step.done for step in steps].index(True) == len(steps) - 1
    first = client.generate("Hi", model="t", **GREEDY).text

    hub.publish("acme/tiny", {"tiny-Q8_0.gguf": write_llama(tmp_path / "2.gguf", seed=2)})
    with client.stream("Hi", model="tiny", temperature=0, max_tokens=1500) as running:
        tokens = iter(running)
        begun = next(tokens).text
        client.update_model("acme/tiny")
        assert (begun + "".join(token.text for token in tokens)).startswith(first[:-1])
    assert client.generate("Hi", model="t", **GREEDY).text != first

    assert not client.remove_model("t").configured
    with pytest.raises(ModelNotFound):
        client.generate("Hi", model="tiny")


def test_a_removed_model_finishes_its_replies(server, client):
    with client.stream("Hi", model="slow", max_tokens=100) as running:
        tokens = iter(running)
        first = next(tokens)
        assert client.remove_model("slow").configured
        assert "slow" not in names(client)
        assert len(first.ids) + sum(len(token.ids) for token in tokens) == 100
    assert not client.reload().applied
    assert "slow" not in names(client)


def test_the_command_adds_a_file_by_a_relative_path(server, client, layaway, tiny_llama):
    address = f"--address={server.address}"
    said = layaway("models", "add", "mine=tiny.gguf", address, cwd=tiny_llama.parent)

    assert said == "mine is being served\n"
    kept = json.loads((server.folder / "state/router/models.json").read_text())
    assert kept == {"added": {"mine": {"source": str(tiny_llama), "aliases": []}}}
    assert layaway("models", "remove", "mine", address) == "mine is removed\n"


def test_ollamas_client_pulls_and_deletes(hub, server, client, tiny_llama):
    hub.publish("acme/pulled", {"pulled-Q8_0.gguf": tiny_llama})
    front_end, name = ollama.Client(server.url), "hf.co/acme/pulled:Q8_0"

    steps = list(front_end.pull(name, stream=True))
    assert steps[-1].status == "success"
    assert any(step.total and step.completed == step.total for step in steps)
    assert front_end.generate(name, "Hi", options={"num_predict": 2}).done
    assert front_end.delete(name).status == "success"
    for refused in (str(tiny_llama), "llama3"):
        with pytest.raises(ollama.ResponseError, match="isn't on the hub") as failure:
            front_end.pull(refused)
        assert failure.value.status_code == 400
    with pytest.raises(ollama.ResponseError) as failure:
        front_end.delete(name)
    assert failure.value.status_code == 404


def test_what_cant_be_served_changes_nothing(client, tmp_path):
    before = names(client)
    (tmp_path / "folder.gguf").mkdir()
    (tmp_path / "text.gguf").write_text("no model at all, but some words")
    for source in ("", "os:system", "relative.gguf", "https://a.test/m.gguf", "/lib/model.so"):
        with pytest.raises(InvalidArgument, match="neither a hub id"):
            client.add_model(source, name="x")
    for folder in (tmp_path, tmp_path / "folder.gguf"):
        with pytest.raises(InvalidArgument, match="neither a hub id"):
            client.add_model(str(folder))
    with pytest.raises(InvalidArgument, match="can't be named"):
        client.add_model("acme/x", name="a\x1b[0m")
    with pytest.raises(InvalidArgument, match="the limit is 32"):
        client.add_model("acme/x", aliases=[f"a{n}" for n in range(33)])
    with pytest.raises(FailedPrecondition, match="already means the model ruled"):
        client.add_model("acme/x", aliases=["ruled"])
    with pytest.raises(FailedPrecondition, match="rules: there is no model 'ruled'"):
        client.remove_model("ruled")
    with pytest.raises(FailedPrecondition, match="GGUF"):
        client.add_model(str(tmp_path / "text.gguf"))
    with pytest.raises(NotFound, match="acme/absent"):
        client.add_model("acme/absent")
    assert names(client) == before


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "https://app.test"},
        {"origin": "https://other.test"},
        {"origin": "null"},
        {"host": "app.test", "origin": "http://app.test"},
        {"x-forwarded-for": "192.0.2.1"},
    ],
)
def test_without_keys_no_other_page_or_proxy_changes_the_models(server, headers):
    for method, path in (("POST", "pull"), ("DELETE", "delete")):
        url, body = f"{server.url}/api/{path}", {"model": "acme/absent"}
        assert httpx2.request(method, url, json=body, headers=headers).status_code == 403
    for path in CONTROLS:
        assert httpx2.post(server.url + path, json={}, headers=headers).status_code == 403


def test_the_servers_own_page_may_and_a_grpc_proxy_may_not(server):
    url, own = f"{server.url}/api/delete", {"origin": server.url}
    assert httpx2.request("DELETE", url, json={"model": "x"}, headers=own).status_code == 404
    with pytest.raises(grpc.RpcError, match="only from its own machine"):
        server.stub.Reload(router_pb2.ReloadRequest(), metadata=[("forwarded", "for=192.0.2.1")])


@pytest.mark.parametrize(
    ("peer", "direct"),
    [
        ("ipv4:127.0.0.1:1", True),
        ("ipv6:%5B::1%5D:1", True),
        ("ipv6:%5B::ffff:127.0.0.1%5D:1", True),
        ("ipv4:192.0.2.1:1", False),
        ("ipv6:%5B::ffff:192.0.2.1%5D:1", False),
        ("unknown", False),
    ],
)
def test_only_loopback_counts_as_this_machine(peer, direct):
    assert is_direct(peer_host(peer), {}) == direct


@pytest.mark.parametrize(
    ("keys", "shown", "local", "allowed"),
    [
        ({}, "", True, True),
        ({}, "", False, False),
        ({"api_key": ["user"]}, "user", True, False),
        ({"api_key": ["user"], "operator_key": "boss"}, "user", True, False),
        ({"api_key": ["user"], "operator_key": "boss"}, "boss", False, True),
    ],
)
def test_who_may_change_a_server(keys, shown, local, allowed):
    caller = replace(PublicGate(Settings(**keys)).admit({"x-api-key": shown}), local=local)
    with nullcontext() if allowed else pytest.raises(PermissionDenied, match="--operator-key"):
        authorize("AddModel", caller)


def test_the_configuration_wins_over_what_was_added_and_the_file_names_no_code(tmp_path):
    added = {name: AddedModel(source=f"acme/{name}") for name in ("same", "alias", "new")}
    Overlay(added=added).write(tmp_path)
    configured = Settings(models={"same": {"source": "same.gguf", "aliases": ["alias"]}})

    models = Overlay.read(tmp_path).over(configured).models
    assert {name: it.source for name, it in models.items()} == {
        "same": "same.gguf",
        "new": "acme/new",
    }

    (tmp_path / "models.json").write_text(
        '{"added": {"m": {"source": "a", "backend": "os:abort"}}}'
    )
    with pytest.raises(ConfigurationError, match="it is damaged"):
        Overlay.read(tmp_path)
