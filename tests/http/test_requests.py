"""Bodies as real clients send them, wrong ones, llama-server's extras, and clients that leave."""

import contextlib
import json
import socket

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from layaway.router.api.openai.chat import ChatBody
from layaway.router.api.openai.completions import CompletionBody
from tests.support.stack import wait_until

CHAT = "/v1/chat/completions"
HI = {"model": "toy", "messages": [{"role": "user", "content": "Hi there"}], "max_tokens": 8}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


def chat(http, **fields):
    """The toy model's letters are a hash of its prompt, so equal replies mean equal prompts."""
    response = http.post(CHAT, json=HI | fields)
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["message"]


def user(content, **fields):
    return [{"role": "user", "content": content, **fields}]


@pytest.mark.parametrize(
    "fields",
    [
        {"messages": user([{"type": "text", "text": "Hi there"}, {"type": "text", "text": ""}])},
        {"messages": user("Hi there", name=None, tool_calls=None, cache_control={})},
        dict.fromkeys({*ChatBody.model_fields, *ChatBody.unsupported} - HI.keys()),
        {"max_tokens": None, "max_completion_tokens": 8},
        {"max_tokens": None, "n_predict": 8.0},
        {"user": "u", "store": False, "metadata": {}, "invented_next_year": [1]},
        {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True, "stop": ""},
        {"typical_p": 1.0, "modalities": ["text"], "response_format": {"type": "text"}, "seed": -1},
        {"model": "auto", "reasoning_effort": "auto"},
    ],
)
def test_other_spellings_mean_the_same_as_the_plain_form(http, fields):
    assert chat(http, **fields) == chat(http)


def test_null_content_is_an_empty_turn(http):
    assert chat(http, messages=user(None)) == chat(http, messages=user(""))


def test_developer_means_system_and_our_own_reply_can_be_sent_back(http):
    reply = chat(http)
    plain = {"role": "assistant", "content": reply["content"]}
    assert chat(http, messages=[{"role": "developer", "content": "s"}, reply, *user("x")]) == chat(
        http, messages=[{"role": "system", "content": "s"}, plain, *user("x")]
    )


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"top_k": 1}, "aaaaaaaa"),
        ({"min_p": 1}, "aaaaaaaa"),
        ({"logit_bias": {"99": 100}}, "cccccccc"),
        ({"logit_bias": [[97, False], [99, False]]}, "bbbbbbbb"),
        ({"grammar": 'root ::= "cab"'}, "cab"),
        ({"guided_regex": "b{3}"}, "bbb"),
        ({"guided_choice": ["cc"]}, "cc"),
        ({"model": "toy", "json_schema": {"const": 7}}, "7"),
        ({"model": "toy", "response_format": {"json_schema": {"schema": {"const": 7}}}}, "7"),
    ],
)
def test_the_extra_fields_of_other_servers_take_effect(http, fields, text):
    assert chat(http, **{"model": "dice"} | fields)["content"] == text


def test_a_json_object_with_an_empty_schema_is_still_an_object(http):
    wanted = {"type": "json_object", "schema": {}}
    assert chat(http, messages=user("say(7)"), response_format=wanted)["content"][0] == "{"


def test_ignore_eos_runs_past_the_end(http):
    body = HI | {"messages": user("say(x)"), "ignore_eos": True}
    assert http.post(CHAT, json=body).json()["usage"]["completion_tokens"] == 8


@pytest.mark.parametrize(
    ("fields", "param", "message"),
    [
        ({"messages": None}, "messages", "is required"),
        ({"messages": []}, "messages", "at least 1"),
        ({"messages": user("x") * 5000}, "messages", "at most 4096"),
        ({"messages": [{"content": "x"}]}, "messages[0].role", "is required"),
        ({"messages": [{"role": "king"}]}, "messages[0].role", '"king"'),
        ({"messages": user([IMAGE])}, None, "it reads only text"),
        ({"messages": user([{"type": "file"}])}, "messages[0].content[0].type", 'not "file"'),
        ({"messages": [{"role": "user", "text": "x"}]}, "messages[0]", "needs content"),
        ({"messages": user([{"image_url": {}}])}, "messages[0].content[0].text", "is required"),
        ({"temperature": "warm"}, "temperature", '"warm"'),
        ({"temperature": float("nan")}, "temperature", "finite"),
        ({"max_tokens": 1 << 40}, "max_tokens", "2147483648"),
        ({"messages": user([{}] * 20_000)}, "messages", "20000 parts"),
        ({"messages": user("x" * 200_000), "n": 128}, None, "times its choices"),
        ({"n": 0}, "n", "1"),
        ({"typical_p": 0.5}, "typical_p", "isn't supported"),
        ({"modalities": ["audio"]}, "modalities", "isn't supported"),
        ({"best_of": 3}, "best_of", "isn't supported"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type", "web_search"),
        ({"response_format": {"type": "xml"}}, "response_format.type", '"xml"'),
        ({"response_format": {"type": "json_schema"}}, "response_format", "schema is required"),
        ({"grammar": "g", "json_schema": {}}, "json_schema", "json_schema and grammar"),
        ({"add_generation_prompt": False}, "add_generation_prompt", "continue_final_message"),
        ({"chat_template_kwargs": {"messages": []}}, None, "can't replace messages"),
    ],
)
def test_a_wrong_field_is_named(http, fields, param, message):
    response = http.post(CHAT, content=json.dumps(HI | fields))
    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (400, "invalid_request_error")
    assert error["param"] == param
    assert message in error["message"]


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff", b"[" * 100_000], ids=len)
def test_a_body_that_is_no_json_object_is_refused(http, body):
    response = http.post(CHAT, content=body)
    assert response.status_code == 400
    assert "JSON" in response.json()["error"]["message"]


def test_a_long_prompt_has_the_code_that_clients_look_for(http):
    response = http.post(CHAT, json=HI | {"model": "small", "messages": user("x" * 300)})
    assert response.json()["error"]["code"] == "context_length_exceeded"
    assert "This model's maximum context length is 256 tokens" in response.text


def test_too_many_inputs_are_refused_with_the_limit(http):
    error = http.post("/v1/embeddings", json={"input": ["x"] * 3000}).json()["error"]
    assert (error["param"], "2048" in error["message"]) == ("input", True)


def test_a_text_completion_keeps_its_think_tags(http):
    reply = http.post("/v1/completions", json={"prompt": "say(<think>a</think>b)"}).json()
    assert reply["choices"][0]["text"] == "<think>a</think>b"


def test_wrong_paths_and_methods_get_errors_in_the_same_shape(http):
    assert http.post("/v1/nothing").json()["error"]["code"] == "not_found"
    response = http.get(CHAT)
    assert (response.status_code, response.headers["allow"]) == (405, "POST")


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["type", "role", "function", "schema", "5"]), inner)
    ),
    max_leaves=4,
)
names = sorted({*ChatBody.model_fields, *CompletionBody.model_fields} - {"max_tokens", "n"})


@settings(max_examples=150)
@given(
    path=st.sampled_from([CHAT, "/v1/completions"]),
    fields=st.dictionaries(st.sampled_from(names), json_values, max_size=2),
)
def test_no_body_is_blamed_on_the_server(http, path, fields):
    response = http.post(path, content=json.dumps(HI | {"prompt": "Hi", "max_tokens": 1} | fields))
    assert response.status_code < 500, response.text


def test_llama_servers_token_routes_agree_with_each_other(http):
    prompt = http.post("/apply-template", json={"messages": user("é")}).json()["prompt"]
    assert "<|im_start|>user\né" in prompt
    tokens = http.post("/tokenize", json={"content": prompt}).json()["tokens"]
    assert http.post("/detokenize", json={"tokens": tokens}).json() == {"content": prompt}
    usage = http.post(CHAT, json=HI | {"messages": user("é")}).json()["usage"]
    assert usage["prompt_tokens"] == len(tokens)
    pieces = http.post("/tokenize", json={"content": "xé", "with_pieces": True}).json()["tokens"]
    assert [each["piece"] for each in pieces] == ["x", [0xC3], [0xA9]]


@contextlib.contextmanager
def endless_request(stack, **fields):
    body = json.dumps(HI | {"model": "slow", "max_tokens": -1} | fields).encode()
    head = f"POST {CHAT} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(body)}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", stack.http_port), timeout=60) as connection:
        connection.sendall(head.encode() + body)
        yield connection


def wait_for_work(grpc_client, count):
    def reached():
        status = grpc_client.status()
        on_worker = sum(len(model.work) for model in status.workers[0].models)
        return status.in_flight + status.waiting == count and bool(on_worker) == bool(count)

    wait_until(reached, what=f"{count} unfinished requests")


@pytest.mark.parametrize("fields", [{}, {"stream": True}, {"n": 3}, {"n": 3, "stream": True}])
def test_a_dropped_connection_cancels_the_work(stack, grpc_client, fields):
    with endless_request(stack, **fields) as connection:
        wait_for_work(grpc_client, fields.get("n", 1))
        if fields.get("stream"):
            assert b" 200 " in connection.recv(64)
    wait_for_work(grpc_client, 0)


def test_leaving_while_queued_cuts_nobody_else(stack, grpc_client):
    with endless_request(stack):
        wait_for_work(grpc_client, 1)
        with endless_request(stack, stream=True):
            wait_for_work(grpc_client, 2)
        wait_for_work(grpc_client, 1)
    wait_for_work(grpc_client, 0)


def test_a_queued_stream_gets_its_headers_and_a_keep_alive(stack, grpc_client, http):
    body = HI | {"model": "slow", "stream": True}
    with endless_request(stack):
        wait_for_work(grpc_client, 1)
        with http.stream("POST", CHAT, json=body) as response:
            assert (response.status_code, next(response.iter_lines())) == (200, ": keep-alive")
    wait_for_work(grpc_client, 0)


def test_conversations_under_one_session_header_keep_their_caches(http):
    def uncached(*turns):
        roles = ("user", "assistant", "user")
        messages = [{"role": r, "content": t} for r, t in zip(roles, turns, strict=False)]
        body = {"model": "toy", "messages": messages}
        reply = http.post(CHAT, json=body, headers={"x-session-id": "one"}).json()
        return reply["timings"]["prompt_n"]

    openings = [f"{letter * 500} say(ok)" for letter in "xyz"]
    assert all(uncached(opening) > 500 for opening in openings)
    assert all(uncached(opening, "ok", "say(done)") < 50 for opening in openings)


def test_one_wrong_prompt_ends_the_others(http, grpc_client):
    response = http.post("/v1/completions", json={"model": "slow", "prompt": [[1 << 30], "Hi"]})
    assert response.status_code == 400
    wait_for_work(grpc_client, 0)
