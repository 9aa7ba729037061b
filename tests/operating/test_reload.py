"""SIGHUP and `layaway reload`."""

import signal
import socket
import ssl

import httpx2
import pytest

from layaway.client import Client
from layaway.router.fleet.settings_checks import check_serve
from layaway.router.server import Router
from layaway.shared.errors import (
    ConfigurationError,
    FailedPrecondition,
    NotFound,
    PermissionDenied,
    Unauthenticated,
    Unavailable,
)
from layaway.shared.settings import Settings
from layaway.shared.settings.loading import load_settings
from tests.support.certificates import write_certificates
from tests.support.routing import worker
from tests.support.scripted import scripted
from tests.support.stack import Process, wait_until

MODELS = {"a": scripted("a", step_seconds=0.01), "b": scripted("b")}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    keys = {"api_key": ["old"], "operator_key": "boss"}
    folder = tmp_path_factory.mktemp("serve")
    with Process(folder, "serve", "--device=cpu", models=MODELS, **keys) as server:
        yield server


@pytest.fixture
def boss(server):
    before = server.settings
    with Client(server.address, api_key="boss") as client:
        yield client
    server.settings = before
    server.configure()


def test_models_keys_and_rules_change_under_a_running_reply(server, boss, layaway):
    with Client(server.address, api_key="old") as user:
        with pytest.raises(PermissionDenied):
            user.reload()
        running = user.stream("Hi", model="a", max_tokens=400)
        tokens = iter(running)
        written = len(next(tokens).ids)

        models = MODELS | {"a": scripted("a", ctx=512)}
        keys = {"api_key": None, "keys": {"editor": {"key": "new"}}}
        server.configure(models=models, rules=[{"model": "b"}], max_queue=7, **keys)
        said = layaway("reload", f"--address={server.address}", "--api-key=boss")

        applied, restart = (set(line.split(": ")[1].split(", ")) for line in said.splitlines())
        assert (applied, restart) == ({"models.a", "rules", "api_key", "keys"}, {"max_queue"})
        with pytest.raises(Unauthenticated):
            user.models()
        assert written + sum(len(token.ids) for token in tokens) == 400
    with Client(server.address, api_key="new") as user:
        assert user.context("a") == 512
        assert user.generate("Hi", max_tokens=1).route.model == "b"


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"api_kye": "x"}, "did you mean api_key"),
        ({"rules": [{"model": "absent"}]}, "no model 'absent'"),
        ({"models": MODELS | {"c": {"source": "/absent.gguf"}}}, "models.c: no model at"),
        ({"api_key": None, "operator_key": None}, "open the server to everyone"),
    ],
)
def test_a_bad_file_changes_nothing(server, boss, mistake, message):
    server.configure(**{"operator_key": "usurper", "keys": None} | mistake)
    with pytest.raises((FailedPrecondition, NotFound), match=message):
        boss.reload()
    assert [model.name for model in boss.models()] == ["a", "b"]


def test_sighup_reloads_a_worker_and_a_router(tmp_path):
    """The router is told of one worker, and then of the other instead."""
    one, two = (worker(tmp_path, name, {"m": scripted()}) for name in ("one", "two"))
    with (
        one,
        two,
        Process(tmp_path, "router", worker=[one.address]) as router,
        Client(router.address) as client,
    ):
        two.configure(models={"m": scripted(), "more": scripted("more")})
        two.popen.send_signal(signal.SIGHUP)
        router.configure(worker=[two.address])
        router.popen.send_signal(signal.SIGHUP)

        wait_until(lambda: "more" in [model.name for model in client.models()])
        wait_until(lambda: "reloaded: worker" in router.log)
        assert {client.generate("Hi", max_tokens=1).route.worker for _ in range(4)} == {"two"}
        with pytest.raises(FailedPrecondition, match="runs no models itself"):
            client.add_model("acme/tiny")

        router.config.write_text("worker = [")
        router.popen.send_signal(signal.SIGHUP)
        wait_until(lambda: "the reload changed nothing" in router.log)
        assert router.metric("layaway_router_reloads_total", outcome="failed") == 1
        assert two.metric("layaway_worker_reloads_total", outcome="ok") == 1
        assert client.generate("Hi", model="more", max_tokens=1).route.worker == "two"


def test_renewed_certificates_and_keys_are_noticed_and_systemd_is_told(tmp_path, monkeypatch):
    tls = write_certificates(tmp_path / "tls", "127.0.0.1")
    authority = tls.pop("tls_ca")
    old_authority = tmp_path / "old.crt"
    old_authority.write_bytes(authority.read_bytes())
    (tmp_path / "api-keys").write_text("first\n")
    monkeypatch.chdir(tmp_path)  # A socket's path must be short.
    settings = {"keys_dir": tmp_path, "reload_interval": 0.05, **tls}
    router = Process(tmp_path, "router", env={"NOTIFY_SOCKET": "notify"}, **settings)

    def models(key, trusted):
        with Client(router.address, api_key=key, tls_ca=trusted) as client:
            return client.models()

    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind("notify")
        systemd.settimeout(60)
        router.start(wait=False)
        try:
            assert systemd.recv(64) == b"READY=1"
            assert models("first", old_authority) == []

            write_certificates(tmp_path / "tls", "127.0.0.1")
            wait_until(lambda: "reloaded: certificates" in router.log)
            (tmp_path / "api-keys").write_text("second\r\nthird\r\n")
            wait_until(lambda: "reloaded: api_key" in router.log)

            assert models("third", authority) == []
            with pytest.raises(Unauthenticated):
                models("first", authority)
            with pytest.raises(Unavailable, match="TLS failed"):
                models("second", old_authority)
            trust = ssl.create_default_context(cafile=authority)
            assert httpx2.get(
                f"https://127.0.0.1:{router.http_port}/health", verify=trust
            ).is_success
        finally:
            router.stop()
        assert systemd.recv(64) == b"STOPPING=1"


def test_a_folder_with_no_key_is_refused(tmp_path):
    with pytest.raises(FailedPrecondition, match="has no key"):
        load_settings({"keys_dir": str(tmp_path)}, environment={})


async def test_a_server_that_started_with_no_model_says_that_one_needs_a_restart():
    settings = Settings(worker=["127.0.0.1:1"])
    changed = Settings(worker=settings.workers, models=MODELS)
    with pytest.raises(ConfigurationError, match="models need a restart"):
        await Router(settings, local=[]).reconfigure(changed)


def test_a_rule_keeps_its_model_once_machines_have_joined():
    elsewhere = {"a": scripted(settings={"devices": ["cuda0"]})}
    settings = Settings(models=elsewhere, rules=[{"model": "a", "device": "cuda0"}])
    check_serve(settings, [], has_machines=True)
    with pytest.raises(ConfigurationError, match="there is no model 'a'"):
        check_serve(settings.model_copy(update={"models": {}}), [], has_machines=True)
