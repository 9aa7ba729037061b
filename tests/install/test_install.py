"""Each way to install Layaway gives something that works, with the checkout out of reach."""

import json
import re
import zipfile

import httpx2
import pytest

from layaway.v1 import router_pb2, scorer_pb2
from tests.install.environments import Environment, requirements, run, write_floors
from tests.support.calls import refused, reply
from tests.support.stack import ROOT, Process

QUESTION = "What is the capital of France?"
CODING = "Write a Python function that sorts a list."
PACKAGES = ("cli", "client", "router", "scorer", "shared", "v1", "worker")


def chat(environment, server):
    address = {"LAYAWAY_ADDRESS": server.address}
    options = ("--temperature", 0, "--max-tokens", 12)
    return run(environment.layaway, "chat", *options, QUESTION, **address)


def check_serve(environment, model):
    with environment.process("serve", model, threads=1, ctx=512) as server:
        assert "Paris" in chat(environment, server)
        body = {
            "messages": [{"role": "user", "content": QUESTION}],
            "temperature": 0,
            "guided_choice": ["Paris", "Rome"],
        }
        answer = httpx2.post(f"{server.url}/v1/chat/completions", json=body, timeout=120).json()
        assert answer["choices"][0]["message"]["content"] == "Paris"
        assert "<title>Layaway" in httpx2.get(server.url).text
    assert "Traceback" not in server.log
    options = ("--state", CODING, "--devices", "cpu", "--laya", "off", "--json")
    assert json.loads(run(environment.layaway, "route", *options))["class"] == "code"


def test_the_wheel_holds_every_file_of_the_packages_and_no_other(wheel):
    names = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    tracked = run("git", "-C", ROOT, "ls-files", "-co", "--exclude-standard").splitlines()
    matches = (re.fullmatch(r"\w+/(layaway/.+)", path) for path in tracked)

    assert names == {match[1] for match in matches if match}
    assert names >= {
        "layaway/router/api/console/static/console.html",
        "layaway/scorer/classifier/built_in.npz",
        "layaway/v1/router.proto",
        "layaway/worker/native/llama.cmake",
        *(f"layaway/{package}/py.typed" for package in PACKAGES),
    }


def test_the_wheel_serves_with_every_dependency_at_its_floor(tmp_path, wheel, with_llama, smol):
    named = requirements("server", "router", "scorer", "worker")
    floors = write_floors(tmp_path / "floors.txt", named)
    environment = Environment(tmp_path / "env", f"{wheel}[all]", "-c", floors, *with_llama)

    for package in PACKAGES:
        environment.import_all(package)
    check_serve(environment, smol)


def test_a_git_url_serves_with_the_latest_dependencies(tmp_path, with_llama, smol):
    # The pip that comes with Python 3.11 refuses a URL with no host.
    url = f"layaway[all] @ git+{ROOT.as_uri().replace('file://', 'file://localhost')}"
    check_serve(Environment(tmp_path / "env", url, *with_llama), smol)


@pytest.fixture(scope="module")
def worker(tmp_path_factory, wheel, with_llama, smol):
    environment = Environment(tmp_path_factory.mktemp("worker"), f"{wheel}[worker]", *with_llama)
    environment.import_all("worker")
    with environment.process("worker", smol, threads=1, ctx=512) as process:
        yield process


@pytest.fixture(scope="module")
def router(tmp_path_factory, wheel, worker):
    environment = Environment(tmp_path_factory.mktemp("router"), f"{wheel}[router]")
    environment.import_all("router")
    assert not environment.has("llama_cpp")
    with environment.process("router", worker=[worker.address]) as process:
        yield process


def test_the_worker_extra_alone_replies(worker):
    assert "Paris" in reply(worker.stub, QUESTION).text


def test_the_worker_extra_alone_serves_and_names_what_inviting_needs(worker, tmp_path, smol):
    server = Process(tmp_path, "serve", smol, threads=1, ctx=512, env={"PYTHONPATH": ""})
    server.command[0] = worker.command[0]
    with server:
        assert "Paris" in reply(server.stub, QUESTION).text
        with refused("FAILED_PRECONDITION", "needs the extra 'router'"):
            server.stub.Invite(router_pb2.InviteRequest())


def test_the_router_extra_alone_relays(router):
    assert "Paris" in reply(router.stub, QUESTION).text


def test_the_scorer_extra_alone_classifies(tmp_path, wheel):
    environment = Environment(tmp_path / "env", f"{wheel}[scorer]")
    environment.import_all("scorer")

    assert not environment.has("llama_cpp")
    with environment.process("scorer") as scorer:
        request = scorer_pb2.ClassifyRequest(text=CODING)
        assert scorer.stub.Classify(request, timeout=60).request_class == "code"


def test_the_client_alone_needs_no_compiler_and_chats(tmp_path, wheel, router):
    environment = Environment(tmp_path / "env", wheel, "--only-binary", ":all:", PATH="")
    environment.import_all("client")

    assert not any(map(environment.has, ("llama_cpp", "numpy", "starlette")))
    assert "Paris" in chat(environment, router)
    with pytest.raises(AssertionError, match="needs the extra 'router'"):
        run(environment.layaway, "router")
