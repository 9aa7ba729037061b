"""The console, in headless Chromium."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

MARKUP = "<img src=x onerror=\"document.title='run'\"><b>bold</b> &amp;"

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "install chromium"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def page(browser, stack):
    """Unlocked. It fails a test whose page throws, breaks its policy, or asks another server."""
    page = browser.new_page()
    faults, urls = [], []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda line: "Content Security" in line.text and faults.append(line.text))
    page.on("request", lambda request: urls.append(request.url))
    page.goto(stack.url)
    expect(page.get_by_role("status")).to_have_text("locked")
    page.get_by_label("API key").fill("key")
    page.get_by_role("button", name="Connect").click()
    expect(page.get_by_role("status")).to_have_text("live")
    yield page
    page.close()
    assert faults == []
    assert [url for url in urls if not url.startswith((stack.url, "data:"))] == []


def send(page, text, model="<i>toy</i>"):
    page.get_by_label("Model").select_option(model)
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")
    return page.locator(".turn.assistant").last


def test_a_reply_shows_where_it_ran_and_the_fleet_follows(page):
    reply = send(page, "What is the capital of France? Answer in one word.", "smol")
    expect(reply.locator(".text")).not_to_be_empty()
    expect(reply.locator(".pill")).to_have_text("cpu")
    expect(page.locator(".model", has_text="smol")).to_contain_text("active")
    expect(page.locator(".model", has_text="smol")).to_contain_text("tok/s")
    expect(page.locator(".decision .candidate.chosen").first).to_contain_text("cpu")


def test_markup_in_a_reply_a_prompt_or_a_name_stays_text(page):
    reply = send(page, f"say({MARKUP})")
    expect(reply.locator(".text")).to_have_text(MARKUP)
    expect(page.locator(".model b").last).to_have_text("<i>toy</i>")
    assert page.locator("#transcript :is(img, b)").count() == 0
    assert page.title() == "Layaway"


def test_stop_cancels_the_work_and_the_conversation_goes_on(page):
    in_flight = page.locator(".worker dd").first
    reply = send(page, "Go on without end")
    expect(in_flight).to_have_text("1")
    expect(reply.locator(".text")).not_to_be_empty()
    page.get_by_role("button", name="Stop").click()
    expect(in_flight).to_have_text("0")
    expect(send(page, "say(x)").locator("footer")).to_contain_text("reused")


def test_a_refusal_is_shown_and_the_prompt_is_given_back(page):
    reply = send(page, "word " * 3000, "smol")
    expect(reply.locator(".error")).to_contain_text("2048")
    assert page.get_by_label("Message").input_value().startswith("word word")
