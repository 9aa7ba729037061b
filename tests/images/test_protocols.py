"""Images over each protocol, and the choice of a model that sees."""

import base64
import json

import httpx2
import pytest

from layaway.client import Client, Unimplemented
from tests.support.pictures import data_url, declaring, noise
from tests.support.protocols import OVER_HTTP, over_grpc
from tests.support.stack import Process

CAT, DOG = noise(1), noise(2)
ADDRESS = "https://pictures.test/cat.png"


def chat(url):
    return "/v1/chat/completions", "messages", {"type": "image_url", "image_url": {"url": url}}


def responses(url):
    return "/v1/responses", "input", {"type": "input_image", "image_url": url}


def messages(url):
    inline = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    source = inline if url.startswith("data:") else {"type": "url", "url": url}
    return "/v1/messages", "messages", {"type": "image", "source": source}


def after_a_tool(protocol, url):
    path, field, part = protocol(url)
    result = {
        chat: {"role": "tool", "tool_call_id": "a", "content": [part]},
        responses: {"type": "function_call_output", "call_id": "a", "output": [part]},
        messages: {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "a", "content": [part]}],
        },
    }[protocol]
    return path, {field: [{"role": "user", "content": "Take a screenshot."}, result]}


def post(server, path, body, model="mrope"):
    limits = {"max_tokens": 1, "max_output_tokens": 1} if path != "/api/chat" else {}
    return httpx2.post(server.url + path, json={"model": model, **limits, **body}, timeout=60)


@pytest.mark.parametrize("over", OVER_HTTP)
def test_every_protocol_shows_the_model_the_same_picture(server, over):
    replies = [over(server, "mrope", image, "What?") for image in (CAT, DOG)]
    assert replies == [over_grpc(server, "mrope", image, "What?") for image in (CAT, DOG)]
    assert replies[0] != replies[1]


@pytest.mark.parametrize("protocol", [chat, responses, messages])
@pytest.mark.parametrize(
    ("url", "cause"),
    [
        (ADDRESS, "fetches no address"),
        ("file:///etc/hostname", "fetches no address"),
        ("data:image/png;base64,?", "in base64"),
        (data_url(CAT[:3000]), "messages[0].images[0] can't be read: it is truncated"),
        (data_url(b"Dear reader,"), "isn't a PNG"),
        (data_url(declaring(40_000, 25_000)), "too many pixels"),
    ],
    ids=["address", "file", "base64", "truncated", "text", "huge"],
)
def test_a_bad_image_gets_400_even_in_a_stream(server, protocol, url, cause):
    over_grpc(server, "mrope", CAT, "Awake?")
    path, field, part = protocol(url)
    response = post(server, path, {field: [{"role": "user", "content": [part]}], "stream": True})
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]


@pytest.mark.parametrize("protocol", [chat, responses, messages])
def test_a_tools_image_is_shown_if_it_can_be_and_never_ends_the_session(server, protocol):
    def prompt_tokens(data, model="mrope"):
        response = post(server, *after_a_tool(protocol, data_url(data)), model)
        assert response.status_code == 200, response.text
        usage = response.json()["usage"]
        cached = usage.get("cache_read_input_tokens") or 0
        return usage.get("prompt_tokens") or usage["input_tokens"] + cached

    assert prompt_tokens(noise(0, (128, 48))) - prompt_tokens(CAT) == 48
    assert prompt_tokens(b"Dear reader,") == prompt_tokens(b"Dear all,")
    assert prompt_tokens(noise(0, (128, 48)), "blind") == prompt_tokens(CAT, "blind")


def test_a_note_says_why_a_tools_image_was_left_out(server):
    def prompt(data, model):
        _, body = after_a_tool(chat, data_url(data))
        return post(server, "/apply-template", body, model).json()["prompt"]

    assert "<__media__>" in prompt(CAT, "mrope")
    assert "[The image was left out: this model reads only text.]" in prompt(CAT, "blind")
    assert "[The image was left out: it isn't a PNG" in prompt(b"Dear reader,", "mrope")


def test_counting_tokens_allows_for_images(server):
    path, body = after_a_tool(messages, data_url(CAT))
    assert 1024 < post(server, f"{path}/count_tokens", body).json()["input_tokens"] < 1200


def test_a_model_that_cannot_see_says_so(server):
    with pytest.raises(Unimplemented, match="lacks the capability vision: it reads only text"):
        over_grpc(server, "blind", CAT, "What?")
    shown = [post(server, "/api/show", {}, model).json() for model in ("blind", "mrope")]
    assert ["vision" in each["capabilities"] for each in shown] == [False, True]


def test_the_router_picks_a_model_that_sees_though_none_has_been_read(tmp_path, models):
    rules = [{"model": "blind"}]
    with (
        Process(tmp_path, "serve", models=models, rules=rules) as cold,
        Client(cold.address) as client,
    ):
        turn = {"role": "user", "images": [base64.b64encode(CAT).decode()]}
        body = {"messages": [turn], "options": {"num_predict": 2}}
        lines = post(cold, "/api/chat", body, "").text.splitlines()
        assert {json.loads(line)["model"] for line in lines} == {"mrope"}
        assert client.generate("Hi", max_tokens=1).route.model == "blind"
