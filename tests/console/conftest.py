import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.browser import DESKTOP, PHONE, connection, sign_in

WAIT_MS = 60_000

expect.set_options(timeout=WAIT_MS)


@pytest.fixture(scope="session")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "install chromium"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture(params=[DESKTOP, PHONE], ids=["desktop", "phone"])
def size(request):
    return request.param


@pytest.fixture
def visit(browser):
    """`visit(server)` opens its console in a new profile. With a `key`, it signs in.

    A test fails if one of its pages throws, breaks its policy, or asks another server.
    """
    contexts, faults = [], []

    def visit(server, key=None, size=DESKTOP, **options):
        def check_request(request):
            if not request.url.startswith((f"{server.url}/", "data:", "blob:")):
                faults.append(request.url)

        def check_message(line):
            if "Content Security" in line.text or "Trusted" in line.text:
                faults.append(line.text)

        contexts.append(browser.new_context(viewport=size, **options))
        page = contexts[-1].new_page()
        page.set_default_timeout(WAIT_MS)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", check_message)
        page.on("request", check_request)
        page.goto(server.url)
        if key:
            sign_in(page, key)
            expect(connection(page)).to_have_text("live")
        return page

    yield visit
    for context in contexts:
        context.close()
    assert faults == []
