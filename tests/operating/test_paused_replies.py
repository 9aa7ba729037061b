"""A change of a model cuts no reply, and alters none, while keys take turns at its slot."""

import signal
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack

import pytest

from layaway.client import Client
from tests.support.holds import held
from tests.support.routing import worker
from tests.support.scripted import scripted
from tests.support.stack import Process, wait_until

KEYS = {"keys": {name: {"key": name} for name in ("one", "two")}, "operator_key": "boss"}
TOKENS = 200


def model(source):
    return scripted(source, slots=1, step_seconds=0.01, shape=source)


def begin(stack, pool, server, key, name):
    """Returns at the first token, with the reply's whole length as a future."""
    client = stack.enter_context(Client(server.address, api_key=key, timeout=60))
    tokens = iter(client.stream("Hi", model=name, max_tokens=TOKENS, speculation=False))
    first = len(next(tokens).ids)
    return pool.submit(lambda: first + sum(len(token.ids) for token in tokens))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = {name: model(name) for name in ("updated", "removed")}
    folder = tmp_path_factory.mktemp("serve")
    with Process(folder, "serve", "--device=cpu", models=models, preload=True, **KEYS) as server:
        yield server


@pytest.mark.parametrize("name", ["updated", "removed"])
def test_a_paused_reply_finishes_on_the_model_that_began_it(server, name):
    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        boss = stack.enter_context(Client(server.address, api_key="boss"))
        boss.generate("Hi", model=name, max_tokens=1)
        with held():
            replies = [begin(stack, pool, server, key, name) for key in ("one", "two")]
            assert boss.status().waiting == 1
        if name == "removed":
            boss.remove_model(name)
        else:
            server.configure(models=server.settings["models"] | {name: model("new")})
            assert boss.reload().applied == ["models.updated"]
        assert [reply.result() for reply in replies] == [TOKENS, TOKENS]


def test_a_reply_on_weights_that_a_worker_has_replaced_is_not_paused(tmp_path):
    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        remote = worker(tmp_path, "w", {"m": model("old")}, preload=True, service_key="inner")
        stack.enter_context(remote)
        settings = {"worker": [remote.address], "service_key": "inner", **KEYS}
        router = stack.enter_context(Process(tmp_path / "router", "router", **settings))
        one, two, boss = (
            stack.enter_context(Client(router.address, api_key=key, timeout=60))
            for key in ("one", "two", "boss")
        )
        with one.stream("Hi", model="m", speculation=False) as endless:
            tokens = iter(endless)
            next(tokens)
            remote.configure(models={"m": model("new")})
            remote.popen.send_signal(signal.SIGHUP)
            wait_until(lambda: boss.status().workers[0].models[0].fingerprint == "new")
            boss.activate("m")

            rival = pool.submit(two.generate, "Hi", model="m", max_tokens=1)
            wait_until(lambda: boss.status().waiting or rival.done())

            assert not wait([rival], timeout=1).done
            assert [(it.running, it.waiting) for it in boss.status().keys[:2]] == [(1, 0), (0, 1)]
        assert rival.result().ids
