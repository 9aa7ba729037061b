"""What the console shows of the fleet, and the operator's controls."""

import re
import signal

import httpx2
import psutil
import pytest
from playwright.sync_api import expect

from layaway.client import Client
from layaway.router.api.console.controls import CONTROLS
from tests.support.browser import MARKUP, assert_plain_and_fitting, bearer, open_view, status
from tests.support.hub import Hub
from tests.support.machines import JoinedMachine
from tests.support.scripted import scripted
from tests.support.stack import Process
from tests.support.stand_in import StandIn


@pytest.fixture(scope="module")
def server(tmp_path_factory, tiny_llama):
    folder = tmp_path_factory.mktemp("operating")
    models = {
        "toy": scripted("toy", weight_bytes=256 << 20),
        "broken": scripted("broken", refuses_device=MARKUP),
    }
    with Hub() as hub, StandIn(models=[MARKUP]) as upstream:
        hub.publish("acme/tiny", {"tiny-Q8_0.gguf": tiny_llama})
        settings = {
            "env": hub.variables(folder / "hf") | {"LAYAWAY_CACHE_DIR": str(folder / "cache")},
            "upstream": [{"url": upstream.url, "name": "gpu-box"}],
            "memory_budget": "1GiB",
            "api_key": "user",
            "operator_key": "operator",
        }
        with Process(folder, "serve", "--device=cpu", models=models, **settings) as server:
            server.upstream = upstream
            yield server


@pytest.fixture
def operator(server):
    with Client(server.address, api_key="operator") as client:
        yield client


@pytest.fixture
def page(visit, server, size):
    return visit(server, "operator", size)


def card(page, view, name):
    return open_view(page, view).get_by_role("article", name=name, exact=True)


def press(scope, name):
    button = scope.get_by_role("button", name=name, exact=True)
    expect(button).to_be_enabled()
    button.press("Enter")


def notice(page):
    return page.locator(".notice p").last


@pytest.mark.parametrize("name", ["Workers", "Models"])
def test_tab_reaches_every_control(page, name):
    controls = open_view(page, name).locator("button:enabled:visible, input:visible")
    controls.first.focus()
    reached = set()
    for _ in range(2 * controls.count()):
        reached.add(controls.evaluate_all("(all) => all.indexOf(document.activeElement)"))
        page.keyboard.press("Tab")
    assert reached - {-1} == set(range(controls.count()))


def test_a_model_is_loaded_and_unloaded_and_memory_follows(page, operator):
    operator.unload("toy", worker="cpu")
    worker = card(page, "Workers", "cpu")
    press(worker, "Load toy on cpu")
    expect(notice(page)).to_have_text("Loaded toy on cpu.")
    expect(worker.locator(".replica", has_text="toy").locator(".pill")).to_have_text("active")
    expect(worker.locator(".figures")).to_contain_text("256 MiB of 1.0 GiB")
    expect(worker.locator(".meter i")).to_have_attribute("style", re.compile(r"width: 25(\.\d+)?%"))
    expect(page.locator("#summary")).to_contain_text("256 MiB in use")
    expect(worker.get_by_role("button", name="Unload toy on cpu")).to_be_focused()

    model = card(page, "Models", "toy")
    press(model, "Unload toy on cpu")
    expect(model.locator(".pill")).to_have_text("cold")

    broken = card(page, "Models", "broken")
    press(broken, "Load broken on cpu")
    expect(page.locator(".notice.failed")).to_contain_text(MARKUP)
    expect(broken.locator(".error")).to_contain_text(MARKUP)
    assert_plain_and_fitting(page)
    press(page.locator(".notice.failed"), "Dismiss")
    expect(page.locator(".notice.failed")).to_have_count(0)


def test_a_worker_is_drained_and_resumed(page, server):
    worker = card(page, "Workers", "cpu")
    press(worker, "Drain cpu")
    expect(notice(page)).to_have_text("Drained cpu.")
    expect(worker.locator("header .pill")).to_have_text("drained")
    expect(page.locator("#summary")).to_contain_text("1/2 available")
    assert status(server, "user")["workers"][0]["health"] == "draining"
    press(worker, "Resume cpu")
    expect(page.locator("#summary")).to_contain_text("2/2 available")


def test_long_commands_leave_connections_for_the_status_and_the_chat(visit, server, operator):
    operator.unload("toy", worker="cpu")
    page, held = visit(server, "operator"), []
    page.route("**/console/*", lambda route: held.append(route))
    view = open_view(page, "Workers")
    for name in ("Drain cpu", "Drain gpu-box", "Load toy on cpu", "Load broken on cpu"):
        press(view, name)
    press(view, "Invite a machine")
    expect(notice(page)).to_contain_text("Invite: 4 commands are under way")
    assert not any(route.request.url.endswith("Invite") for route in held)


def test_a_restart_is_shown_with_its_cause(page, server, operator):
    operator.activate("toy", worker="cpu")
    before = operator.status().workers[0]
    psutil.Process(before.pid).kill()
    worker = card(page, "Workers", "cpu")
    expect(worker.locator(".figures dd").nth(1)).to_have_text(str(before.restarts + 1))
    expect(worker.locator(".outages > p")).to_contain_text("was ended by a signal (Killed)")
    expect(worker.locator(".outages p")).to_have_count(len(before.outages) + 1)
    expect(page.locator("#summary")).to_contain_text(f"{before.restarts + 1} restart")


def test_a_model_is_added_and_removed(page, operator):
    form = open_view(page, "Models").get_by_role("form")
    source = form.get_by_label("Hub id")
    source.fill(MARKUP)
    source.press("Enter")
    expect(notice(page)).to_contain_text("<b>bold</b> &amp;' is neither a hub id")
    source.fill("acme/absent")
    press(form, "Add model")
    expect(notice(page)).to_contain_text("acme/absent")

    source.fill("acme/tiny")
    form.get_by_label("Name").fill("<b>new</b>")
    press(form, "Add model")
    expect(notice(page)).to_have_text("Added <b>new</b>.")
    expect(page.locator(".notice.failed")).to_have_count(0)
    expect(source).to_have_value("")
    assert operator.generate("Hi", model="<b>new</b>", max_tokens=1).route.worker == "cpu"

    model = card(page, "Models", "<b>new</b>")
    press(model, "Remove <b>new</b>")
    expect(page.get_by_role("dialog").get_by_role("heading")).to_have_text("Remove <b>new</b>?")
    assert_plain_and_fitting(page)
    page.keyboard.press("Escape")
    expect(page.locator("dialog")).to_have_count(0)
    assert "<b>new</b>" in operator.status().own_models
    press(model, "Remove <b>new</b>")
    press(page.get_by_role("dialog"), "Remove")
    expect(model).to_have_count(0)
    assert "<b>new</b>" not in operator.status().own_models


def test_adding_a_model_can_be_cancelled(visit, server):
    page = visit(server, "operator")
    held = []
    page.route("**/console/AddModel", lambda route: held.append(route))
    form = open_view(page, "Models").get_by_role("form")
    form.get_by_label("Hub id").fill("acme/tiny")
    press(form, "Add model")
    expect(form.get_by_role("button", name="Add model")).to_be_disabled()
    with page.expect_event("requestfailed"):
        press(form, "Cancel")
    expect(form.get_by_role("button", name="Add model")).to_be_enabled()
    expect(page.locator(".notice")).to_have_count(0)


def test_a_machine_is_invited_joins_and_is_revoked(page, tmp_path):
    workers = open_view(page, "Workers")
    press(workers, "Invite a machine")
    dialog = page.get_by_role("dialog")
    expect(dialog).to_contain_text("works on its own machine only")
    token = dialog.locator("code").inner_text().removeprefix("layaway join ")
    assert_plain_and_fitting(page)
    press(dialog, "Close")

    machine = JoinedMachine(tmp_path / "laptop").start(token)
    try:
        entry = workers.get_by_role("list", name="Machines").get_by_role("listitem")
        expect(entry).to_contain_text("laptop127.0.0.1connected")
        press(entry, "Revoke laptop")
        press(dialog, "Revoke")
        expect(entry).to_have_count(0)
        assert machine.popen.wait(60) != 0
    finally:
        machine.stop()


def test_a_machine_that_was_stopped_is_told_from_one_that_died(visit, server, operator, tmp_path):
    page = visit(server, "user")
    worker = card(page, "Workers", "attic/cpu")
    health, summary = worker.locator("header .pill"), page.get_by_role("group", name="Workers")
    machine = JoinedMachine(tmp_path / "attic").start(operator.invite().token)
    try:
        expect(health).to_have_text("ready")
        machine.stop(signal.SIGKILL)
        expect(health).to_have_text("down")
        expect(summary.locator(".error")).to_contain_text("1 down")

        machine.start()
        expect(health).to_have_text("ready")
        assert machine.stop(signal.SIGINT) == 0
        expect(health).to_have_text("stopped")
        expect(summary).to_contain_text("2/3 available1 stopped")
        expect(summary.locator(".error")).to_have_count(0)
        expect(page.locator("#roster a", has_text="attic").locator(".pill")).to_have_text("stopped")
    finally:
        machine.stop()
        operator.revoke("attic")


def test_an_upstream_is_shown_as_one_with_its_outages(page, server):
    worker = card(page, "Workers", "gpu-box")
    expect(worker.get_by_text("upstream · vLLM", exact=True)).to_be_visible()
    expect(worker.locator(".replica b")).to_have_text(MARKUP)
    expect(worker).not_to_contain_text("Memory")
    expect(worker.get_by_role("button")).to_have_text(["Drain"])

    server.upstream.stop()
    try:
        expect(worker.locator("header .pill")).to_have_text("down")
        expect(page.locator("#summary")).to_contain_text("1 down")
        expect(page.locator("#models-view .replica", has_text="gpu-box")).to_contain_text("down")
    finally:
        server.upstream.start()
    expect(worker.locator("header .pill")).to_have_text("ready")
    expect(worker.locator(".outages > p")).to_contain_text("upstream gpu-box")
    assert_plain_and_fitting(page)
    model = card(page, "Models", MARKUP)
    expect(model.locator(".replica b")).to_have_text("gpu-box")
    expect(model.get_by_role("button")).to_have_count(0)


def test_a_users_key_sees_no_control_and_is_refused_each(visit, server, size):
    page = visit(server, "user", size)
    for name in ("Workers", "Models"):
        view = open_view(page, name)
        expect(view).to_contain_text("toy")
        expect(view.locator("button, input")).to_have_count(0)
    expect(page.locator("#summary h2")).to_have_text(["Workers", "Load"])
    body = {"worker": "cpu", "model": "toy", "source": "acme/tiny", "machine": "laptop"}
    for path in CONTROLS:
        refusal = httpx2.post(server.url + path, json=body, headers=bearer("user"))
        assert (refusal.status_code, "operator's key" in refusal.text) == (403, True)


def test_without_keys_only_the_servers_own_machine_sees_the_controls(visit, tmp_path):
    with Process(tmp_path, "serve", "--device=cpu", models={"toy": scripted("toy")}) as server:
        own = open_view(visit(server), "Workers")
        expect(own.get_by_role("button", name="Drain cpu")).to_be_visible()
        proxied = visit(server, extra_http_headers={"x-forwarded-for": "192.0.2.1"})
        for name in ("Workers", "Models"):
            view = open_view(proxied, name)
            expect(view).to_contain_text("its controls work only on its own machine")
            expect(view.locator("button, input")).to_have_count(0)
