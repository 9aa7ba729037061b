"""SmolVLM-256M, pulled by its hub id, behind `layaway serve`."""

import httpx2
import pytest

from layaway.client import Client
from tests.real_models.pulling import pull
from tests.support.holds import HOLDABLE, held
from tests.support.pictures import data_url, declaring, shape
from tests.support.protocols import OVER_HTTP, over_grpc
from tests.support.routing import child
from tests.support.stack import Process

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
COLOUR, SHAPE = "What colour is the shape?", "What shape is this?"
"""Asked both at once, a model this small answers only one."""
PICTURES = [("red", "circle"), ("blue", "square"), ("green", "triangle")]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    pull(SMOLVLM)
    folder = tmp_path_factory.mktemp("vision")
    with Process(folder, "serve", f"m={SMOLVLM}", device=["cpu"], **HOLDABLE) as it:
        yield it


def conversation(image, *later):
    content = [{"type": "image", "image": image}, {"type": "text", "text": COLOUR}]
    turns = zip(["user", "assistant"] * 2, [content, *later], strict=False)
    return [{"role": role, "content": each} for role, each in turns]


def encoded(server):
    return server.metric("layaway_worker_encoded_images_total")


@pytest.mark.parametrize(("number", "over"), list(enumerate([over_grpc, *OVER_HTTP])))
def test_it_names_the_colour_and_the_shape(server, number, over):
    colour, kind = PICTURES[number % len(PICTURES)]
    assert colour in over(server, "m", shape(colour, kind), COLOUR).lower()
    assert kind in over(server, "m", shape(colour, kind), SHAPE).lower()


def test_a_second_question_encodes_nothing_even_after_a_restart(server):
    image = shape("red", "circle")
    with Client(server.address) as client:
        first = client.generate(conversation(image), temperature=0, max_tokens=16)
        before = encoded(server)
        again = conversation(image, first.text, "What colour is the background?")
        assert "white" in client.generate(again, temperature=0, max_tokens=16).text.lower()
        assert encoded(server) == before > 0

    server.stop()
    server.start()
    with Client(server.address) as client:
        again = conversation(image, first.text, "Name its colour again.")
        last = client.generate(again, temperature=0, max_tokens=16)
    assert "red" in last.text.lower()
    assert last.usage.reused_tokens >= first.usage.prompt_tokens
    assert (server.metric("layaway_worker_prompt_images_total"), encoded(server)) == (1, 0)


def test_the_reply_survives_a_killed_worker(server):
    asked = conversation(shape("blue", "square"))
    with Client(server.address) as client, held() as release:
        stream = client.stream(asked, temperature=0, max_tokens=24, min_tokens=24)
        for number, _ in enumerate(stream):
            if number == 0:
                child(server, "cpu").kill()
                release()
        reply = stream.reply
    lost, last = reply.timings.attempts
    assert 0 < lost.generated_tokens == 24 - last.generated_tokens < 24
    assert "blue" in reply.text.lower()


@pytest.mark.parametrize(
    "data",
    [shape("red", "circle")[:300], b"Dear reader,\n", declaring(40_000, 25_000)],
    ids=["truncated", "text", "a billion pixels"],
)
def test_a_bad_file_gets_400_without_a_step_of_the_model(server, data):
    steps = server.metric("layaway_worker_steps_total")
    content = [{"type": "image_url", "image_url": {"url": data_url(data)}}]
    body = {"messages": [{"role": "user", "content": content}]}
    response = httpx2.post(f"{server.url}/v1/chat/completions", json=body)
    assert response.status_code == 400
    assert "can't be read" in response.json()["error"]["message"]
    assert server.metric("layaway_worker_steps_total") == steps
