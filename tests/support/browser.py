"""What tests do on the console's page."""

import httpx2
from playwright.sync_api import expect

DESKTOP = {"width": 1440, "height": 900}
PHONE = {"width": 390, "height": 844}
MARKUP = "<img src=x onerror=\"document.title='run'\"><b>bold</b> &amp;"


def connection(page):
    """It reads live, busy, offline or locked."""
    return page.locator("#connection")


def sign_in(page, key):
    expect(connection(page)).to_have_text("locked")
    page.get_by_label("API key").fill(key)
    page.get_by_role("button", name="Connect").click()


def bearer(key):
    return {"authorization": f"Bearer {key}"} if key else {}


def status(server, key=None):
    """What the page is told."""
    return httpx2.get(f"{server.url}/status", headers=bearer(key)).raise_for_status().json()


def open_view(page, name):
    """By the keyboard. Returns the view."""
    page.get_by_role("navigation").get_by_role("link", name=name).press("Enter")
    return page.get_by_role("region", name=name, exact=True)


def assert_plain_and_fitting(page):
    """No name or error has become markup, and nothing needs scrolling sideways."""
    assert page.locator("#fleet img, dialog img, #fleet b b").count() == 0
    assert page.title() == "Layaway"
    too_wide = """[...document.querySelectorAll("html, #fleet, .view, .entries, dialog")]
        .filter((each) => each.scrollWidth > each.clientWidth).map((each) => each.id)"""
    assert page.evaluate(too_wide) == []
