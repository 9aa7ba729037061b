"""Keys' shares, limits and usage, on a real server."""

import subprocess
from contextlib import ExitStack, contextmanager

import httpx2
import pytest

from layaway.client import Client, Overloaded, TooLong, build_request
from layaway.router.server import Router
from layaway.shared.settings import Settings
from tests.http.test_every_protocol import ROUTES
from tests.router.test_interruptions import REQUESTS
from tests.support.calls import greedy
from tests.support.holds import held
from tests.support.scripted import scripted
from tests.support.stack import LAYAWAY, Process, wait_until
from tests.support.vocabulary import HERMES

TERMS = {
    "batch": {},
    "person": {},
    "nightly": {"priority": "background"},
    "single": {"max_slots": 1},
    "metered": {"tokens_per_minute": 60},
    "resuming": {"tokens_per_minute": 60},
    "counted": {},
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = {
        "m": scripted(
            ctx=100_000,
            slots=1,
            step_seconds=0.005,
            infills=True,
            settings={"chat_template": HERMES},
        ),
        "recurrent": scripted("recurrent", slots=1, step_seconds=0.005, recurrent=True),
        "wide": scripted("wide"),
    }
    keys = {name: {"key": f"{name}-key", **terms} for name, terms in TERMS.items()}
    settings = {
        "keys": keys,
        "operator_key": "operator-key",
        "max_queue": 2,
        "metrics_by_key": True,
    }
    folder = tmp_path_factory.mktemp("shares")
    with Process(
        folder, "serve", "--device=cpu", models=models, stream_interval=0, **settings
    ) as it:
        yield it


@pytest.fixture
def client(server):
    """Takes a key's name."""
    with ExitStack() as stack:
        yield lambda name: stack.enter_context(
            Client(server.address, api_key=f"{name}-key", timeout=60)
        )
        operator = stack.enter_context(Client(server.address, api_key="operator-key"))
        wait_until(lambda: not any(key.running or key.waiting for key in operator.status().keys))


@contextmanager
def endless(client, **options):
    with client.stream("Hello", ignore_eos=True, **options) as stream:
        next(iter(stream))
        yield stream


def post(server, name, path, **body):
    headers = {"authorization": f"Bearer {name}-key"}
    return httpx2.post(server.url + path, json={"model": "m", **body}, headers=headers, timeout=60)


@pytest.mark.parametrize("case", ["drawn", "a schema", "a tool call", "a recurrent model"])
def test_a_reply_that_is_paused_for_another_key_is_unchanged(client, case):
    content, fields = REQUESTS[case]
    options = {"max_tokens": 80, "speculation": False, "seed": 1, "model": "m"} | fields
    message, batch, person = greedy(content, **options), client("batch"), client("person")
    whole = batch.generate(message)
    with held(tokens=8) as release, batch.stream(message) as stream:
        ids = list(next(iter(stream)).ids)
        assert person.generate("say(Hi)", model=message.model).text == "Hi"
        release()
        ids += [each for token in stream for each in token.ids]
    reply = stream.reply
    assert [attempt.outcome for attempt in reply.timings.attempts] == ["paused", "ok"]
    assert (ids, reply.text, reply.tool_calls) == (whole.ids, whole.text, whole.tool_calls)


def test_a_key_that_has_filled_the_queue_keeps_nobody_out(client):
    batch = client("batch")
    with endless(batch), batch.stream("Two"), batch.stream("Three"):
        wait_until(lambda: batch.status().waiting == 2)
        with pytest.raises(Overloaded, match="max_queue"):
            batch.generate("Four")
        assert client("person").generate("say(Hi)").text == "Hi"


def test_background_work_gives_way_even_to_its_own_key(server, client):
    person = client("person")
    with endless(client("nightly")):
        assert person.generate("say(Hi)").text == "Hi"
    body = {"messages": [{"role": "user", "content": "Hi"}], "stream": True, "ignore_eos": True}
    headers = {"authorization": "Bearer person-key"}
    url = f"{server.url}/v1/chat/completions"
    with httpx2.stream("POST", url, json=body | {"service_tier": "flex"}, headers=headers) as flex:
        lines = flex.iter_lines()
        next(lines)
        assert person.generate("say(Hi)").text == "Hi"


def test_max_slots_refuses_another_call_but_lets_a_batch_take_turns(client):
    single = client("single")
    with endless(single), pytest.raises(Overloaded, match="max_slots") as refusal:
        single.generate("Hi", model="wide")
    assert refusal.value.retry_after > 0
    wait_until(lambda: not single.status().keys[0].running)
    replies = single.batch([build_request(f"say({n})", model="wide") for n in range(3)])
    assert [reply.text for reply in replies] == ["0", "1", "2"]


def test_a_spent_key_is_told_how_long_to_wait_in_every_protocol(server, client):
    metered = client("metered")
    usage = metered.generate("Hello", max_tokens=200, model="wide").usage
    with pytest.raises(Overloaded, match="tokens_per_minute") as refusal:
        metered.embed("Hi")
    owed = usage.prompt_tokens + usage.completion_tokens - 60
    assert owed - 20 < refusal.value.retry_after <= owed + 1
    for path, route in ROUTES.items():
        for stream in (False, True):
            response = post(server, "metered", path, stream=stream, **route.body("Hi", 1, []))
            assert (path, response.status_code) == (path, 429)
            assert 0 < int(response.headers["retry-after"]) <= owed + 1
            assert "tokens_per_minute" in response.text
    assert metered.tokenize("Hi")
    assert metered.status().keys[0].refused == 1 + 2 * len(ROUTES)


def test_a_key_pays_for_the_ids_that_it_resumes_from(client):
    resuming = client("resuming")
    request = build_request("Hi", model="wide", max_tokens=501)
    request.resume_ids.extend([97] * 500)
    resuming.generate(request)
    with pytest.raises(Overloaded, match="tokens_per_minute") as refusal:
        resuming.generate("Hi", model="wide", max_tokens=1)
    assert refusal.value.retry_after > 300


def test_usage_is_shown_by_name_to_its_key_and_to_the_operator(server, client):
    counted = client("counted")
    usages = [counted.generate("A story. " * 9, max_tokens=9, model="wide").usage for _ in range(2)]
    with pytest.raises(TooLong):
        counted.generate("Too long. " * 1000, model="wide")
    status = counted.status()
    (own,) = status.keys
    assert (own.name, own.requests, own.completion_tokens) == ("counted", 3, 18)
    assert (own.prompt_tokens, own.reused_tokens) == (
        sum(usage.prompt_tokens for usage in usages),
        usages[1].reused_tokens,
    )
    assert {each.key for each in (*status.decisions, *status.timelines)} == {"counted"}
    assert [key.name for key in client("operator").status().keys] == [*TERMS, "operator"]
    assert server.metric("layaway_router_key_tokens_total", key="counted", kind="completion") == 18

    command = [LAYAWAY, "status", "--address", server.address, "--api-key", "counted-key"]
    shown = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "counted" in shown
    assert "nightly" not in shown


def test_the_status_does_not_say_whose_work_is_running(client):
    person = client("person")
    with endless(client("batch")):
        (work,) = wait_until(lambda: person.status().workers[0].models[0].work)
    assert not work.share


async def test_metrics_name_no_key_unless_asked_to():
    router = Router(Settings(keys={"nightly": {"key": "nightly-key"}}))
    assert b"nightly" not in await router.metrics()
