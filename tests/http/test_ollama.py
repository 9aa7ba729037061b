"""Ollama's API, through its SDK."""

import json
import math
import re

import ollama
import pydantic
import pytest

from layaway.router.api.ollama.bodies import OllamaChatBody
from layaway.router.api.ollama.generation import OllamaChatEncoder
from tests.support.stack import wait_until

CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'


def weather(city: str):
    """The weather now."""


@pytest.fixture(scope="module")
def llama(stack):
    with ollama.Client(stack.url) as client:
        yield client


def user(text):
    return [{"role": "user", "content": text}]


def translated(**fields):
    return OllamaChatBody.parse(json.dumps(fields).encode()).to_request()


@pytest.fixture(params=["whole", "streamed"])
def chat(request, llama):
    def streamed(*arguments, **fields):
        *parts, last = llama.chat(*arguments, stream=True, **fields)
        assert not any(part.done for part in parts)
        messages = [part.message for part in parts]
        last.message.content = "".join(each.content for each in messages)
        last.message.thinking = "".join(each.thinking or "" for each in messages) or None
        last.message.tool_calls = [c for each in messages for c in each.tool_calls or ()] or None
        last.logprobs = [each for part in parts for each in part.logprobs or ()] or None
        return last

    return streamed if request.param == "streamed" else llama.chat


def test_a_reply_has_its_thinking_and_its_figures(chat):
    reply = chat("toy:latest", user("say(<think>Hm.</think>Hi!)"), think=True)
    assert (reply.message.thinking, reply.message.content) == ("Hm.", "Hi!")
    assert (reply.model, reply.done, reply.done_reason) == ("toy:latest", True, "stop")
    assert reply.prompt_eval_count > reply.eval_count > 6
    assert reply.total_duration > reply.eval_duration > 0


def test_a_tool_is_called_and_its_result_read(chat):
    messages = user(f"say({CALL})")
    calling = chat("toy", messages, tools=[weather]).message
    (call,) = calling.tool_calls
    assert (call.function.name, call.function.arguments) == ("weather", {"city": "Oslo"})
    messages += [calling, {"role": "tool", "tool_name": "weather", "content": "say(Rain.)"}]
    assert chat("toy", messages, tools=[weather]).message.content == "Rain."


def test_a_call_that_was_cut_short_is_left_out(chat):
    reply = chat("toy", user(f"say({CALL})"), tools=[weather], options={"num_predict": 42})
    assert (reply.done_reason, reply.message.tool_calls) == ("length", None)


def test_results_are_paired_with_their_calls_by_name_or_else_in_order():
    calls = [{"function": {"name": name, "arguments": {}}} for name in "abc"]
    results = [{"role": "tool", "tool_name": "c"}, {"role": "tool"}, {"role": "tool"}]
    history = [*user("Hi"), {"role": "assistant", "tool_calls": calls}, *results]
    _, calling, *answers = translated(messages=history).messages
    names = {call.id: call.name for call in calling.tool_calls}
    assert [names[each.tool_call_id] for each in answers] == ["c", "a", "b"]
    assert translated(messages=history * 2).messages[1] == calling


def test_format_holds_the_answer_to_json(chat):
    class Answer(pydantic.BaseModel):
        sure: bool

    options = {"num_predict": 40}
    reply = chat("toy", user('say({"sure": true})'), format=Answer.model_json_schema())
    assert Answer.model_validate_json(reply.message.content).sure
    assert chat("toy", user("say(no)"), format="json", options=options).message.content[0] == "{"


def test_options_and_logprobs(chat):
    def letters(**options):
        return chat("dice", user("Hi"), options={"num_predict": 20, **options}).message.content

    assert letters(temperature=0) == letters(top_k=1) == "a" * 20
    assert letters(seed=1) == letters(seed=1) != letters(seed=2)
    assert letters(temperature=0, stop=["aa"]) == ""
    reply = chat("dice", user("Hi"), options={"num_predict": 1}, logprobs=True, top_logprobs=2)
    assert [each.token for each in reply.logprobs[0].top_logprobs] == ["a", "b"]


@pytest.mark.parametrize(
    ("think", "effort"), [(None, ""), (True, "medium"), (False, "none"), ("high", "high")]
)
def test_think_sets_the_reasoning_effort(think, effort):
    assert translated(messages=user("Hi"), think=think).reasoning_effort == effort


def test_generate_uses_the_template_unless_raw(llama):
    templated = llama.generate("toy", "Hi", system="say(one)")
    raw = list(llama.generate("toy", "say(two)", raw=True, stream=True))
    assert (templated.response, "".join(part.response for part in raw)) == ("one", "two")
    assert raw[-1].prompt_eval_count == len("say(two)")


def test_a_request_streams_unless_it_says_not_to(http):
    response = http.post("/api/chat", json={"model": "toy", "messages": user("say(Hi)")})
    assert response.headers["content-type"] == "application/x-ndjson"
    assert json.loads(response.text.splitlines()[-1])["done"]


def test_a_keep_alive_is_a_reply_with_no_output():
    line = OllamaChatEncoder(OllamaChatBody(model="toy")).keep_alive()
    reply = ollama.ChatResponse.model_validate_json(line)
    assert (reply.message.content, reply.done) == ("", False)


def test_keep_alive_and_num_ctx_leave_a_shared_model_as_it_is(llama):
    def running():
        return {each.name: each.context_length for each in llama.ps().models}

    llama.chat("toy", user("say(Hi)"), keep_alive=0, options={"num_ctx": 16})
    wait_until(lambda: "toy:latest" in running())
    assert llama.generate("toy", keep_alive=0).done
    assert llama.chat("toy", keep_alive=-1).done
    assert running()["toy:latest"] == 2048


def test_embeddings(llama, grpc_client):
    model = "owner/tiny"
    vectors = llama.embed(model, ["red", "pear"]).embeddings
    assert vectors == grpc_client.embed(["red", "pear"], model=model)
    assert llama.embeddings(model, "red").embedding == pytest.approx(vectors[0], abs=1e-3)
    (short,) = llama.embed(model, "red", dimensions=4).embeddings
    assert (len(short), math.hypot(*short)) == (4, pytest.approx(1))
    assert llama.embed(model, []).embeddings == []


def test_a_long_input_is_cut_unless_truncate_is_false(llama):
    assert llama.embed("toy", "x" * 3000).prompt_eval_count == 2048
    with pytest.raises(ollama.ResponseError, match="exceeded max context length by 952 tokens"):
        llama.embed("toy", "x" * 3000, truncate=False)


def test_a_front_end_finds_the_models_and_what_they_can_do(llama, http, sdk, grpc_client):
    assert re.fullmatch(r"\d+\.\d+\.\d+", http.get("/api/version").json()["version"])
    shown = llama.show("owner/tiny:latest")
    assert (shown.details.format, shown.details.family) == ("gguf", "llama")
    assert shown.modelinfo["llama.context_length"] == grpc_client.context("owner/tiny")
    assert llama.show("toy").capabilities == ["completion", "tools"]
    assert "thinking" in llama.show("reasoner").capabilities
    llama.chat("toy", user("say(Hi)"))
    described = grpc_client.describe("toy")
    listed = {each.model: each.size for each in llama.list().models}
    assert listed["toy:latest"] == described.status.weight_bytes > 0
    assert llama.show("toy").template == described.chat_template != ""
    assert not described.status.conversations

    listed = [each.model for each in llama.list().models]
    assert listed == [f"{each.name}:latest" for each in grpc_client.models()]
    # Some front ends take the names from here, and then use OpenAI's routes.
    assert sdk.chat.completions.create(model=listed[0], messages=user("say(Hi)")).model == "toy"


@pytest.mark.parametrize(
    ("fields", "status", "cause"),
    [
        ({"model": "other:latest"}, 404, "there is no model"),
        ({"model": "other", "messages": []}, 404, "there is no model"),
        ({"messages": [{"role": "user", "images": [b"x"]}]}, 400, "it reads only text"),
        ({"options": {"top_p": 2}}, 400, "top_p is 2"),
        ({"options": {"stop": ["x"] * 65}}, 400, "the limit is 64"),
        ({"model": "small", "messages": user("x" * 300)}, 400, "prompt too long; exceeded max"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(chat, fields, status, cause):
    with pytest.raises(ollama.ResponseError, match=cause) as raised:
        chat(**{"model": "toy", "messages": user("Hi"), **fields})
    assert raised.value.status_code == status


@pytest.mark.parametrize(
    "fields", [{"images": [b"x"], "raw": True}, {"template": "{{ .X }}"}, {"context": [1]}]
)
def test_generate_refuses_what_it_would_have_to_ignore(llama, fields):
    with pytest.raises(ollama.ResponseError, match=next(iter(fields))):
        llama.generate("toy", "Hi", **fields)
