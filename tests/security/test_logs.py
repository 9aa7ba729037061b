"""What logs and metrics tell of a request, at the most talkative level."""

import json

import pytest

from tests.support.calls import greedy, refused, reply
from tests.support.keyed import OPERATOR, OTHER_USER, SERVICE, USER, As, bearer, http
from tests.support.stack import wait_until


def lines_of(fleet):
    logs = (process.log for process in (fleet.router, fleet.worker, fleet.scorer))
    return [json.loads(line) for log in logs for line in log.split("\n")[:-1]]


def services_that_logged(fleet, request_id, level=None):
    lines = [line for line in lines_of(fleet) if line.get("request_id") == request_id]
    return {line["service"] for line in lines if level in (None, line["level"])}


def chat(fleet, content, headers=(), **fields):
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 2} | fields
    return http(fleet.router, "POST", "/v1/chat/completions", [*bearer(USER), *headers], json=body)


def test_a_callers_request_id_is_in_the_logs_of_all_three_services(fleet):
    reply(As(USER, fleet.router, x_request_id="trace-1"), "Follow this request")
    wait_until(lambda: services_that_logged(fleet, "trace-1") == {"router", "worker", "scorer"})
    assert services_that_logged(fleet, "trace-1", "info") == {"router", "worker"}


@pytest.mark.parametrize("given", [None, 'not "safe"', "a" * 65])
def test_without_a_usable_id_the_router_makes_one_and_returns_it(fleet, given):
    response = chat(fleet, f"Follow {given}", [("x-request-id", given)] if given else [])
    made = response.headers["x-request-id"]
    assert made != given
    wait_until(lambda: services_that_logged(fleet, made) == {"router", "worker", "scorer"})


def test_a_grpc_caller_is_told_the_id_too(fleet):
    stream = As(USER, fleet.router).Generate(greedy("Follow this stream"))
    list(stream)
    made = dict(stream.trailing_metadata())["x-request-id"]
    wait_until(lambda: services_that_logged(fleet, made) == {"router", "worker", "scorer"})


def test_no_log_or_metric_holds_a_callers_text_or_a_key(fleet):
    word = "quetzalcoatlus"
    user = As(USER, fleet.router, x_request_id="private")
    said = reply(user, f"say({word})", model="script", session=word, cache_salt=word, max_tokens=50)
    assert said.text == word
    reply(user, word, model="tiny", stop=[word])
    chat(fleet, word, stream=True, user=word)
    chat(fleet, word, temperature=word)
    http(fleet.router, "GET", f"/{word}?q={word}", bearer(word))
    for code, fields in (
        ("NOT_FOUND", {"model": word}),
        ("NOT_FOUND", {"device": word}),
        ("INVALID_ARGUMENT", {"constraint": {"regex": f"({word}"}}),
        ("INVALID_ARGUMENT", {"messages": [{"role": word, "content": word}]}),
    ):
        with refused(code):
            reply(user, word, **fields)

    processes = (fleet.router, fleet.worker, fleet.scorer)
    wait_until(lambda: len(services_that_logged(fleet, "private")) == len(processes))
    for process in processes:
        shown = process.log + http(process, "GET", "/metrics").text
        assert [each for each in (word, USER, OTHER_USER, OPERATOR, SERVICE) if each in shown] == []
