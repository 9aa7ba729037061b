"""The console's list of requests, over six workers with long names."""

import re
import signal
from concurrent.futures import ThreadPoolExecutor
from uuid import uuid4

import httpx2
import pytest
from playwright.sync_api import expect

from tests.support import routing
from tests.support.browser import MARKUP, assert_plain_and_fitting, bearer, open_view, status
from tests.support.calls import first_token, greedy
from tests.support.scripted import scripted
from tests.support.stack import wait_until

NAMES = [f"inference-pool-europe-west4-7d9f8b6c5-node{number}" for number in range(6)]
KEYS = {name: {"key": name} for name in ("ann", "bob")}
SENTENCE = "The first half, and the second half."


@pytest.fixture(scope="module")
def router(tmp_path_factory):
    """`single` is on the first worker alone, and `mortal` on the others, which tests may kill."""
    folder = tmp_path_factory.mktemp("requests")
    toy = {MARKUP: scripted("toy", ctx=256)}
    single = {"single": scripted("single", ctx=10**6, slots=1, step_seconds=0.005)}
    mortal = {"mortal": scripted("mortal", once=folder / "once")}
    workers = {
        name: routing.worker(folder, name, toy | (mortal if number else single))
        for number, name in enumerate(NAMES)
    }
    settings = {"keys": KEYS, "operator_key": "operator", "stall_timeout": 300}
    with routing.fleet(folder, list(workers.values()), **settings) as router:
        wait_until(lambda: all(it["health"] == "ready" for it in status(router, "ann")["workers"]))
        router.workers = workers
        yield router


def ask(router, text="say(Hi)", model=MARKUP, key="ann", request_id=None):
    """Returns the request's id."""
    body = {"model": model, "messages": [{"role": "user", "content": text}]}
    headers = bearer(key) | {"x-request-id": request_id or uuid4().hex}
    httpx2.post(f"{router.url}/v1/chat/completions", json=body, headers=headers, timeout=120)
    return headers["x-request-id"]


class Requests:
    def __init__(self, page):
        self.page, self.view = page, open_view(page, "Requests")
        self.entries = self.view.locator(".request")
        self.search = self.view.get_by_role("searchbox")

    def entry(self, request_id):
        return self.entries.filter(has_text=request_id)

    def open(self, request_id):
        self.entry(request_id).locator(".line").press("Enter")
        return self.entry(request_id)

    def filter(self, name):
        self.view.get_by_role("radio", name=name).press("Space")


@pytest.fixture
def requests(visit, router, size):
    return Requests(visit(router, "operator", size))


def test_a_request_whose_worker_is_killed_is_one_entry_that_says_so(requests, router):
    (hung := router.folder / "once").unlink(missing_ok=True)
    request_id = uuid4().hex
    with ThreadPoolExecutor() as pool:
        pool.submit(ask, router, f"say({SENTENCE}) hang(15)", "mortal", request_id=request_id)
        wait_until(hung.exists)
        first = status(router, "ann")["decisions"][0]["route"]["worker"]
        try:
            entry = requests.open(request_id)
            expect(entry.locator(".stages b").last).to_have_text("decode")
            expect(entry.locator(".outcome")).to_have_text("running")
        finally:
            router.workers[first].stop(signal.SIGKILL)
    second = status(router, "ann")["decisions"][0]["route"]["worker"]

    expect(entry.locator(".outcome")).to_have_text("ok")
    expect(entry).to_have_count(1)
    expect(entry.locator(".where")).to_have_text(f"{first}→{second}failover")
    moved = f"Moved from {first} to {second}, because {first} was lost."
    expect(entry.locator(".events")).to_have_text(moved)
    stages = [f"decode {first}", f"failover {first}", f"decode {second}"]
    expect(entry.locator(".stages .label")).to_contain_text(["queued", *stages])
    expect(entry.locator(".placement b")).to_have_text(
        [f"Placed on {it}" for it in (first, second)]
    )
    expect(entry.locator("dd")).to_contain_text([request_id, "mortal", "ann"])
    assert_plain_and_fitting(requests.page)

    worker = open_view(requests.page, "Workers").get_by_role("article", name=first)
    expect(worker.locator("header .pill")).to_have_text("down")
    expect(worker).to_contain_text(re.compile(r"Went down at .*: its connection broke"))


def test_a_pause_is_shown_and_found(requests, router):
    request_id = uuid4().hex
    endless = greedy(model="single", max_tokens=900_000, ignore_eos=True)
    stream = router.stub.Generate(
        endless, metadata=[("x-api-key", "bob"), ("x-request-id", request_id)]
    )
    try:
        first_token(stream)
        requests.filter("Running")
        expect(requests.entries).to_contain_text([request_id])
        plain = ask(router, model="single")
        requests.filter("Interrupted")
        entry = requests.open(request_id)
        paused = re.compile(rf"Paused on {NAMES[0]} for [\d.]+ m?s, while others ran\.")
        expect(entry.locator(".events")).to_have_text(paused)
        expect(entry.locator(".where .pill")).to_have_text("pause")
        expect(requests.entry(plain)).to_have_count(0)
    finally:
        stream.cancel()
    expect(entry.locator(".outcome")).to_have_text("cancelled")


def test_each_turn_of_a_timeline_has_its_words(visit, router):
    """These can't be held open on real workers. tests/router checks that they have these spans."""
    describe = """async ([stages, outcome]) => {
        const { interruptionsOf } = await import("./static/requests/journey.js");
        const spans = stages.split(", ").map((each) => each.split(" "))
            .map(([stage, worker]) => ({ stage, worker, seconds: 2 }));
        return interruptionsOf({ spans, outcome }).map(({ words }) => words).join(" ");
    }"""
    cases = {
        ("decode a, move b, prefill b", "ok"): "Moved from a to b, to finish sooner.",
        ("decode a, move b", ""): "Moving from a to b, to finish sooner.",
        ("decode a, move b", "ok"): "A move to b was given up.",
        ("decode a, move b, decode a", ""): "A move to b was given up.",
        ("decode a, failover a", ""): "a was lost. It waits for a worker.",
        ("decode a, failover a", "unavailable"): "a was lost, and no worker took over.",
        ("failover a, loading a", ""): "a was lost. The request went on when it came back.",
        ("paused a, prefill b", ""): "Paused on a for 2.0 s, while others ran. It went on at b.",
    }
    page = visit(router)
    assert {case: page.evaluate(describe, list(case)) for case in cases} == cases


def test_failed_and_slow_requests_can_be_found(requests, router):
    batch = uuid4().hex[:8]
    ask(router, "word " * 300, request_id=f"{batch}-long")
    ask(router, key="bob", request_id=f"{batch}-fine")
    ask(router, model="absent", request_id=f"{batch}-absent")
    ids = requests.entries.locator(".when code")

    requests.search.fill(batch)
    expect(ids).to_have_text([f"{batch}-{it}" for it in ("absent", "fine", "long")])
    requests.search.fill(f"{batch} BOB")
    expect(ids).to_have_text([f"{batch}-fine"])
    requests.filter("Failed")
    expect(requests.view).to_contain_text("No recent request matches.")
    requests.search.fill(batch)
    expect(ids).to_have_text([f"{batch}-absent", f"{batch}-long"])
    expect(requests.open(f"{batch}-long").locator(".failure")).to_contain_text("256")
    expect(requests.entries.locator(".what b")).to_have_text(["absent", MARKUP])
    assert_plain_and_fitting(requests.page)

    for name, key in [("Slow to start", "slow_start"), ("Longest", "longest")]:
        requests.filter(name)
        query = {"filter": key, "search": batch}
        answer = httpx2.get(f"{router.url}/status", params=query, headers=bearer("operator"))
        expect(ids).to_have_text([it["request_id"] for it in answer.json()["timelines"]])


def test_a_link_opens_a_request_whose_candidates_can_be_told_apart(visit, router, size):
    request_id = ask(router, request_id=f"team:{uuid4().hex}")
    page = visit(router, "ann", size, permissions=["clipboard-read", "clipboard-write"])
    page.evaluate("id => { location.hash = `requests/${encodeURIComponent(id)}`; }", request_id)
    page.reload()
    names = page.locator(".candidate .label")
    expect(names).to_have_count(6)
    assert sorted(names.all_inner_texts()) == NAMES
    assert names.evaluate_all("all => all.every((it) => it.scrollWidth <= it.clientWidth)")
    expect(page.locator(".request .line")).to_be_in_viewport(ratio=1)
    expect(page.locator(".where .tail")).to_be_in_viewport(ratio=0.95)
    assert_plain_and_fitting(page)

    page.locator(".details").get_by_role("button", name="Copy").press("Enter")
    wait_until(lambda: page.evaluate("navigator.clipboard.readText()") == request_id)


@pytest.mark.parametrize("reading", ["hover", "focus", "click"])
def test_the_list_holds_still_while_it_is_read(visit, router, size, reading):
    request_id = ask(router)
    requests = Requests(visit(router, "operator", size))
    line = requests.entry(request_id).locator(".line")
    getattr(line, reading)()
    if reading != "hover":
        requests.page.mouse.move(0, 0)
    place = line.bounding_box()

    later = ask(router)
    news = requests.view.get_by_role("button", name="Show 1 new request")
    expect(news).to_be_visible()
    assert line.bounding_box() == place
    news.press("Enter")
    expect(requests.entries.first).to_contain_text(later)
    expect(requests.entries.first.locator(".line")).to_be_focused()


def test_a_key_sees_its_own_requests_and_usage_and_the_operator_all(visit, router, size):
    anns, bobs = ask(router), ask(router, key="bob")
    requests = Requests(visit(router, "ann", size))
    expect(requests.entry(anns)).to_be_visible()
    expect(requests.entry(bobs)).to_have_count(0)
    expect(open_view(requests.page, "Keys").get_by_role("rowheader")).to_have_text(["ann"])

    page = visit(router, "operator", size)
    keys = open_view(page, "Keys")
    expect(keys.locator("tbody a")).to_have_text(["ann", "bob", "operator"])
    (usage,) = status(router, "ann")["keys"]
    ended = keys.locator("tr[data-key=ann] [data-title=Ended]")
    expect(ended).to_have_text(str(usage["requests"]))
    assert_plain_and_fitting(page)
    keys.get_by_role("link", name="bob").press("Enter")
    expect(page.locator(".request", has_text=anns)).to_have_count(0)
    expect(page.locator(".request").first).to_contain_text(bobs)
    page.go_back()
    expect(keys).to_be_visible()


def test_the_operator_sees_recent_throughput_and_latency(visit, router):
    ask(router)
    ask(router, model="absent")
    assert status(router, "ann")["traffic"] is None
    page = visit(router, "operator")
    tiles = page.get_by_role("region", name="Summary")
    expect(tiles.get_by_label("Load")).to_contain_text(re.compile(r"\d+ of \d+ failed"))
    expect(tiles.get_by_label("First token")).to_contain_text(re.compile(r"\d m?s median.*p95"))
    expect(tiles.get_by_label("Throughput").locator(".chart .decode").first).to_be_visible()
    expect(page.locator("#roster .name")).to_have_text(NAMES)
    expect(page.locator(".request").first).to_be_in_viewport(ratio=1)
