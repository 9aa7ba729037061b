"""A real llama-server and a real Ollama beside one of our workers, all with the same weights."""

import json
import os
import re
import signal
from contextlib import ExitStack
from types import SimpleNamespace

import grpc
import numpy as np
import openai
import pytest

from benchmarks.servers import Peer
from layaway.v1 import generation_pb2 as pb
from layaway.v1 import router_pb2, worker_pb2
from tests.real_models.pulling import GRANITE, pull
from tests.support.holds import HOLDABLE, held
from tests.support.stack import Process, wait_until
from tests.support.tool_prompts import TOOLS
from tests.upstream.real_servers.ollama_process import GRANITE_TEMPLATE, Ollama

UPSTREAMS = ("llama", "ollama")
SENTENCE = "The quick brown fox jumps over the lazy dog, and then it runs far into the dark forest."
# No step of this reply is a near tie, so every engine writes the same.
REPEAT = f"Repeat this sentence exactly, and say nothing else: {SENTENCE}"
GREEDY = {"temperature": 0, "max_tokens": 40}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    granite, encoder = pull(GRANITE), pull("sentence-transformers/all-MiniLM-L6-v2")
    with ExitStack() as stack:
        llama = stack.enter_context(Peer(granite, slots=2, ctx=512, threads=1))
        embedder = stack.enter_context(Peer(encoder, slots=1, ctx=512, threads=1, embedding=True))
        ollama = stack.enter_context(Ollama(tmp_path_factory.mktemp("ollama")))
        ollama.create("granite4:350m", granite, GRANITE_TEMPLATE)
        ollama.create("all-minilm", encoder)
        servers = {"llama": llama, "embedder": embedder, "ollama": ollama}
        server = Process(
            tmp_path_factory.mktemp("layaway"),
            "serve",
            upstream=[{"name": name, "url": each.url} for name, each in servers.items()],
            models={
                "granite": {"source": granite, "aliases": [granite.stem, "granite4:350m"]},
                "minilm": {"source": encoder, "aliases": [encoder.stem, "all-minilm"]},
            },
            device=["cpu"],
            threads=1,
            ctx=512,
            stream_interval=0,
            **HOLDABLE,
        )
        stack.enter_context(server)

        def workers():
            return {
                it.name: it for it in server.stub.GetStatus(router_pb2.GetStatusRequest()).workers
            }

        wait_until(lambda: all(workers()[name].models for name in servers))
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="dummy", max_retries=0)
        yield SimpleNamespace(server=server, client=client, workers=workers, **servers)


def chat(fleet, device, *contents, **fields):
    messages = [it if isinstance(it, dict) else {"role": "user", "content": it} for it in contents]
    return fleet.client.chat.completions.create(
        model="granite", messages=messages, extra_body={"device": device}, **GREEDY | fields
    )


def ask(content=REPEAT, **fields):
    messages = [{"role": "user", "content": content}]
    request = pb.GenerateRequest(model="granite", messages=messages, params=GREEDY, **fields)
    request.params.speculation = False  # Or a repeated reply ends before it can be interrupted.
    return request


def interrupted(fleet, first, then, kill):
    """The streamed text and the result of a reply that begins on one worker and ends on another."""
    stub, others = fleet.server.stub, {"cpu", *UPSTREAMS} - {first}

    def drain(worker, undo=False):
        stub.Drain(router_pb2.DrainRequest(worker=worker, undo=undo))

    for each in others:
        drain(each)
    text, workers, is_killed = "", [], False
    # Only our own worker can be held, so nothing else is left to do when the time to kill comes.
    with held(tokens=10) as release:
        for event in stub.Generate(ask()):
            if event.HasField("route"):
                workers.append(event.route.worker)
                drain(then, undo=True)
            text += event.token.text
            if len(text.split()) >= 3 and not is_killed:
                kill()
                release()
                is_killed = True
    for each in others:
        drain(each, undo=True)
    assert workers == [first, then]
    return text, event.result


def test_each_server_is_recognised_and_joined_to_our_models(fleet):
    assert [each.id for each in fleet.client.models.list()] == ["granite", "minilm"]
    workers = fleet.workers()
    assert [workers[each].description for each in UPSTREAMS] == ["llama-server", "Ollama"]
    (model,) = workers["llama"].models
    assert (model.slots, model.context, model.resumption.continues_text) == (2, 512, True)
    assert worker_pb2.CAPABILITY_STREAMING not in workers["embedder"].models[0].capabilities
    assert {each.state for each in workers["ollama"].models} == {worker_pb2.MODEL_STATE_COLD}


@pytest.mark.parametrize("device", ["cpu", *UPSTREAMS])
def test_chat_whole_and_streamed(fleet, device):
    question = "What is the capital of France?"
    whole = chat(fleet, device, question, logprobs=True, top_logprobs=2)
    (choice,) = whole.choices
    assert "Paris" in choice.message.content and choice.finish_reason == "stop"
    assert len(choice.logprobs.content[0].top_logprobs) == 2 and whole.usage.prompt_tokens > 10
    chunks = [
        it.choices[0].delta.content or "" for it in chat(fleet, device, question, stream=True)
    ]
    assert "".join(chunks) == choice.message.content and len(chunks) > 3


@pytest.mark.parametrize("device", UPSTREAMS)
def test_a_tool_is_called_and_its_result_is_read(fleet, device):
    question, tools = "What is the weather in Lisbon?", TOOLS[:1]
    (choice,) = chat(fleet, device, question, tools=tools).choices
    assert choice.message.tool_calls, choice.message.content
    (call,) = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls" and call.function.name == "get_weather"
    assert json.loads(call.function.arguments) == {"city": "Lisbon"}
    result = {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 23}'}
    answer = chat(fleet, device, question, choice.message.to_dict(), result, tools=tools)
    assert "23" in answer.choices[0].message.content


@pytest.mark.parametrize("device", UPSTREAMS)
def test_json_keeps_to_its_schema(fleet, device):
    properties = {"colour": {"enum": ["puce", "mauve"]}}
    schema = {"type": "object", "properties": properties, "required": ["colour"]}
    schema["additionalProperties"] = False
    form = {"type": "json_schema", "json_schema": {"name": "pick", "schema": schema}}
    text = chat(fleet, device, "Pick a colour.", response_format=form).choices[0].message.content
    assert json.loads(text) in ({"colour": "puce"}, {"colour": "mauve"})


@pytest.mark.parametrize("device", UPSTREAMS)
def test_a_raw_prompt_is_continued_up_to_a_stop_string(fleet, device):
    params = GREEDY | {"stop": ["7"]}
    request = pb.GenerateRequest(
        model="granite", prompt="1, 2, 3, 4,", params=params, device=device
    )
    assert fleet.server.stub.GenerateOnce(request).result.text == " 5, 6, "


@pytest.mark.parametrize("device", UPSTREAMS)
def test_a_prompt_that_is_too_long_is_refused_and_never_cut(fleet, device):
    with pytest.raises(grpc.RpcError, match="too many for the context of 512"):
        fleet.server.stub.GenerateOnce(ask("one two " * 400, device=device))


@pytest.mark.parametrize("device", ["embedder", "ollama"])
def test_embeddings_match_our_own(fleet, device):
    def embed(device):
        inputs = [{"text": "A cat sat."}, {"text": "Rates fell again."}]
        request = pb.EmbedRequest(model="minilm", inputs=inputs, device=device)
        return np.array([each.values for each in fleet.server.stub.Embed(request).embeddings])

    assert (embed(device) * embed("cpu")).sum(axis=1) == pytest.approx([1, 1], abs=0.01)


def test_cached_tokens_are_reported_and_speeds_learned(fleet):
    assert chat(fleet, "llama", REPEAT, max_tokens=1).usage.prompt_tokens_details.cached_tokens > 10
    for name in UPSTREAMS:
        (model,) = (it for it in fleet.workers()[name].models if it.name == "granite")
        assert model.state == worker_pb2.MODEL_STATE_ACTIVE and model.speed.step_seconds > 0


def test_ollamas_models_come_and_go(fleet):
    def listed():
        return "copy" in [each.id for each in fleet.client.models.list()]

    fleet.ollama.run("cp", "all-minilm", "copy")
    wait_until(listed)
    fleet.ollama.run("rm", "copy")
    wait_until(lambda: not listed())


def test_a_reply_passes_between_llama_server_and_our_worker_token_for_token(fleet):
    expected = fleet.server.stub.GenerateOnce(ask(device="cpu")).result
    workers = fleet.workers()
    assert len({workers[it].models[0].resumption.prompt_format for it in ("cpu", "llama")}) == 1

    def kill_ours():
        os.kill(fleet.workers()["cpu"].pid, signal.SIGKILL)

    for first, then, kill in (("llama", "cpu", fleet.llama.__exit__), ("cpu", "llama", kill_ours)):
        text, result = interrupted(fleet, first, then, kill)
        assert text == result.text == expected.text
        assert result.usage.completion_tokens == expected.usage.completion_tokens
        # Had the text been continued, the last worker would have counted it in the prompt.
        assert re.findall(r" prompt=(\d+)", fleet.server.log)[-1] == str(
            expected.usage.prompt_tokens
        )
        if first == "llama":
            fleet.llama.__enter__()
            wait_until(lambda: fleet.workers()["llama"].health == router_pb2.WORKER_HEALTH_READY)


def test_llama_server_continues_the_text_of_a_reply_that_ollama_began(fleet):
    text, result = interrupted(fleet, "ollama", "llama", fleet.ollama.kill)
    assert text == result.text == SENTENCE
