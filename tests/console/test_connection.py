"""Signing in and out, and what the console says when the server doesn't answer."""

import re
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest
from playwright.sync_api import expect

from layaway.client import Client
from tests.support.browser import DESKTOP, PHONE, bearer, connection, open_view, sign_in
from tests.support.scripted import scripted
from tests.support.stack import Process, wait_until

KEYS = {"annika": {"key": "secret-key"}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = {"m": scripted(ctx=10**6, slots=2, step_seconds=0.01)}
    folder = tmp_path_factory.mktemp("connection")
    with Process(folder, "serve", "--device=cpu", models=models, keys=KEYS, max_streams=4) as it:
        yield it


def test_the_form_shows_its_error_and_signing_out_leaves_nothing(visit, server, size):
    with Client(server.address, api_key="secret-key") as client:
        client.generate("say(Hi)")
    page = visit(server, size=size)
    field = page.get_by_label("API key")
    expect(field).to_be_focused()
    page.keyboard.type("wrong\n")
    expect(page.locator("#key-error")).to_have_text("The server doesn't take this key.")
    page.keyboard.type("secret-key\n")
    expect(connection(page)).to_have_text("live")
    expect(page.locator("#caller")).to_have_text("annika")

    requests = open_view(page, "Requests")
    requests.get_by_role("searchbox").fill("annika")
    page.reload()
    expect(requests.get_by_role("searchbox")).to_have_value("annika")
    expect(requests.locator(".request .key").first).to_have_text("annika")

    page.get_by_role("button", name="Sign out").press("Enter")
    expect(field).to_be_focused()
    expect(field).to_have_value("")
    expect(page.locator("body")).not_to_contain_text("annika")
    expect(page.locator("#fleet")).not_to_contain_text("cpu")
    assert "annika" not in page.url + page.evaluate("JSON.stringify(sessionStorage)")


def test_a_full_server_is_busy_and_one_that_has_gone_is_offline(visit, server):
    pages = [visit(server, size=size) for size in (DESKTOP, PHONE)]
    for page in pages:
        sign_in(page, "secret-key")
        expect(open_view(page, "Workers")).to_contain_text("cpu")

    def all_say(state, words):
        for page in pages:
            expect(connection(page)).to_have_text(state)
            expect(page.locator("#outage")).to_have_text(words)
            expect(page.get_by_role("article", name="cpu")).to_be_visible()

    body = {"prompt": "Hi", "stream": True, "max_tokens": 900_000, "ignore_eos": True}
    with httpx2.Client(base_url=server.url, headers=bearer("secret-key"), timeout=60) as client:

        def hold():
            """One of the pages' own calls may have the last place for a moment."""
            request = client.build_request("POST", "/v1/completions", json=body)
            response = client.send(request, stream=True)
            return response if response.is_success else response.close()

        with ThreadPoolExecutor(4) as pool:
            held = list(pool.map(wait_until, [hold] * 4))
        all_say("busy", re.compile("The server is too busy to send its status. This is how"))
        for response in held:
            response.close()
    all_say("live", "")

    server.stop()
    try:
        all_say("offline", re.compile(r"The server can't be reached. This is how things stood at"))
    finally:
        server.start()
    all_say("live", "")


def test_the_keyboard_reaches_the_chat_past_the_requests(visit, server):
    page = visit(server, "secret-key")
    link = page.get_by_role("link", name="Chat")
    link.focus()
    expect(link).to_be_in_viewport(ratio=1)
    page.keyboard.press("Enter")
    page.keyboard.press("Tab")
    expect(page.locator("#chat :focus")).to_have_count(1)


def test_a_phone_shows_one_pane_at_a_time_and_the_chat_first(visit, server):
    page = visit(server, "secret-key", PHONE, has_touch=True, is_mobile=True)
    chat, requests = page.locator("#chat"), page.locator("#requests-view")
    expect(chat).to_be_in_viewport(ratio=0.99)
    expect(requests).to_be_hidden()
    page.get_by_role("link", name="Requests").tap()
    expect(requests).to_be_visible()
    expect(chat).to_be_hidden()
    page.go_back()
    expect(chat).to_be_visible()
