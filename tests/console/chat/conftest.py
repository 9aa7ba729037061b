import httpx2
import pytest

from tests.support import pictures
from tests.support.browser import bearer, status
from tests.support.chat import PATIENT, TOY, Chat
from tests.support.scripted import scripted
from tests.support.stack import Process, wait_until


@pytest.fixture(scope="session")
def server(tmp_path_factory, smol):
    """Its keys are "key" and "other". The model `held` steps only while the file `gate` exists."""
    folder = tmp_path_factory.mktemp("chat")
    (gate := folder / "gate").touch()
    text = {"lacks": ["vision"]}
    short = {"sampling": {"max_tokens": 4}}
    models = {
        TOY: scripted("toy", ctx=100_000, **text),
        "held": scripted("held", ctx=100_000, step_seconds=0.02, step_gate=gate, **text),
        "small": scripted("small", ctx=256, **text),
        "brief": scripted("brief", settings=short, **text),
        "embedder": scripted("embedder", lacks=["streaming", "vision"]),
        "smol": {"source": smol, "ctx": 2048, "threads": 1, **short},
        "seeing": {
            "source": pictures.write_qwen(folder / "qwen.gguf", context=8192),
            "projector": pictures.write_qwen_projector(folder / "mmproj.gguf"),
            "threads": 1,
            **short,
        },
    }
    settings = {"models": models, "api_key": ["key", "other"], **PATIENT}
    with Process(folder, "serve", "--device=cpu", **settings) as process:
        process.gate = gate
        start_worker(process)
        yield process


def models_of(server):
    return status(server, "key")["workers"][0]["models"]


def start_worker(server):
    """Until a worker has read its models, the status doesn't say what they can do."""
    body = {"model": TOY, "prompt": "say()"}
    url = f"{server.url}/v1/completions"
    httpx2.post(url, json=body, headers=bearer("key"), timeout=120).raise_for_status()
    wait_until(lambda: all(model["capabilities"] for model in models_of(server)))


@pytest.fixture
def gate(server):
    """Closed, so the model `held` writes nothing until it is touched."""
    # An earlier test's reply would stop at the gate, and with it the device's other models.
    wait_until(lambda: not any(model["work"] for model in models_of(server)))
    server.gate.unlink()
    yield server.gate
    server.gate.touch()


@pytest.fixture
def chat(visit, server, size):
    """At each size."""
    return Chat(visit(server, "key", size, permissions=["clipboard-read", "clipboard-write"]))


@pytest.fixture
def desk(visit, server):
    """At the desktop's size alone, for what doesn't depend on the layout."""
    return Chat(visit(server, "key"))
