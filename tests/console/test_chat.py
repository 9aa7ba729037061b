"""The console's chat, in headless Chromium."""

import pytest
from playwright.sync_api import expect

from tests.support.browser import MARKUP, status
from tests.support.scripted import scripted
from tests.support.stack import Process, wait_until


@pytest.fixture(scope="module")
def stack(tmp_path_factory, smol):
    models = {
        "smol": {"source": smol, "ctx": 2048},
        "<i>toy</i>": scripted(step_seconds=0.005, ctx=100_000),
    }
    folder = tmp_path_factory.mktemp("chat")
    with Process(folder, "serve", "--device=cpu", models=models, api_key="key") as process:
        yield process


@pytest.fixture
def page(visit, stack):
    return visit(stack, key="key")


def send(page, text, model="<i>toy</i>"):
    page.get_by_label("Model").select_option(model)
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")
    return page.locator(".turn.assistant").last


def test_a_reply_shows_where_it_ran(page):
    reply = send(page, "What is the capital of France? Answer in one word.", "smol")
    expect(reply.locator(".text")).not_to_be_empty()
    expect(reply.locator(".pill")).to_have_text("cpu")


def test_markup_in_a_reply_a_prompt_or_a_name_stays_text(page):
    reply = send(page, f"say({MARKUP})")
    expect(reply.locator(".text")).to_have_text(MARKUP)
    assert page.locator("#transcript :is(img, b)").count() == 0
    assert page.title() == "Layaway"


def test_stop_cancels_the_work_and_the_conversation_goes_on(page, stack):
    reply = send(page, "Go on without end")
    expect(reply.locator(".text")).not_to_be_empty()
    page.get_by_role("button", name="Stop").click()
    wait_until(lambda: not status(stack, "key")["in_flight"])
    expect(send(page, "say(x)").locator("footer")).to_contain_text("reused")


def test_a_refusal_is_shown_and_the_prompt_is_given_back(page):
    reply = send(page, "word " * 3000, "smol")
    expect(reply.locator(".error")).to_contain_text("2048")
    assert page.get_by_label("Message").input_value().startswith("word word")
