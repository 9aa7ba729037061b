"""Every route, through OpenAI's own client."""

import json
import math
from typing import Literal

import openai
import pydantic
import pytest

# The SDK marks /v1/completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "%s"}}\n</tool_call>'


class Weather(pydantic.BaseModel):
    city: str


class Capital(pydantic.BaseModel):
    city: Literal["Paris", "Rome", "Madrid"]
    in_europe: bool


TOOLS = [openai.pydantic_function_tool(Weather, name="weather")]


def user(text):
    return [{"role": "user", "content": text}]


def test_a_real_model_names_the_capital_of_france(sdk):
    raw = sdk.chat.completions.with_raw_response.create(
        model="smol", messages=user("What is the capital of France?"), temperature=0, max_tokens=12
    )
    reply = raw.parse()
    assert "Paris" in reply.choices[0].message.content
    assert (reply.model, reply.object) == ("smol", "chat.completion")
    assert raw.headers["x-layaway-worker"] == reply.route["worker"] == "cpu"
    assert reply.usage.total_tokens == reply.usage.prompt_tokens + reply.usage.completion_tokens
    openai.types.chat.ChatCompletion.model_validate(json.loads(raw.text))


def test_a_real_model_fills_a_pydantic_class(sdk):
    reply = sdk.chat.completions.parse(
        model="smol", messages=user("The capital of France?"), response_format=Capital, seed=1
    )
    assert isinstance(reply.choices[0].message.parsed, Capital)


def test_a_real_model_makes_the_call_that_is_required_and_reads_its_result(sdk):
    schema = Capital.model_json_schema()
    tools = [*TOOLS, {"type": "function", "function": {"name": "visit", "parameters": schema}}]
    ask = {"model": "smol", "tools": tools, "temperature": 0, "parallel_tool_calls": False}
    messages = user("Visit Paris.")
    chosen = {"type": "function", "function": {"name": "visit"}}
    choice = sdk.chat.completions.create(messages=messages, tool_choice=chosen, **ask).choices[0]
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "visit")
    Capital.model_validate_json(call.function.arguments)

    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Done"}]
    after = sdk.chat.completions.create(messages=messages, max_tokens=1, **ask)
    assert after.usage.prompt_tokens_details.cached_tokens > 0


def test_a_stream_has_a_role_then_text_then_a_finish_reason_then_usage(sdk):
    *chunks, last = sdk.chat.completions.create(
        model="toy", messages=user("say(xyz)"), stream=True, stream_options={"include_usage": True}
    )
    choices = [chunk.choices[0] for chunk in chunks]
    assert [each.delta.role for each in choices if each.delta.role] == ["assistant"]
    assert "".join(each.delta.content or "" for each in choices) == "xyz"
    assert [each.finish_reason for each in choices] == [None] * (len(choices) - 1) + ["stop"]
    assert (last.choices, last.usage.completion_tokens) == ([], 4)
    assert len({chunk.id for chunk in [*chunks, last]}) == 1


def test_streamed_tool_calls_join_into_the_unary_ones(sdk):
    both = f"{CALL % 'Oslo'}\n{CALL % 'Lima'}"
    ask = {"model": "toy", "messages": user(f"say({both})"), "tools": TOOLS}
    with sdk.chat.completions.stream(**ask) as stream:
        streamed = stream.get_final_completion().choices[0]
    for choice in (streamed, sdk.chat.completions.parse(**ask).choices[0]):
        calls = choice.message.tool_calls
        assert [call.function.parsed_arguments.city for call in calls] == ["Oslo", "Lima"]
        assert len({call.id for call in calls}) == 2
        assert (choice.finish_reason, choice.message.content or None) == ("tool_calls", None)


def test_allowed_tools_hides_the_others(sdk):
    tools = [*TOOLS, {"type": "function", "function": {"name": "ping"}}]
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": tools[1:]}}
    reply = sdk.chat.completions.create(
        model="toy",
        messages=user("Hi"),
        tools=tools,
        tool_choice=allowed,
        parallel_tool_calls=False,
    )
    assert [call.function.name for call in reply.choices[0].message.tool_calls] == ["ping"]


def test_reasoning_comes_apart_from_the_answer(sdk):
    ask = {"model": "toy", "messages": user("say(<think>hm</think>yes)")}
    message = sdk.chat.completions.create(**ask).choices[0].message
    assert (message.reasoning_content, message.content) == ("hm", "yes")
    deltas = [chunk.choices[0].delta for chunk in sdk.chat.completions.create(**ask, stream=True)]
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == "hm"


def test_n_choices_differ_repeat_with_their_seed_and_count_the_prompt_once(sdk):
    ask = {"model": "dice", "messages": user("Roll"), "max_tokens": 24, "seed": 0}
    one, many = sdk.chat.completions.create(**ask), sdk.chat.completions.create(**ask, n=6)
    texts = [choice.message.content for choice in many.choices]
    assert len(set(texts)) == 6
    assert texts[0] == one.choices[0].message.content
    assert (many.usage.prompt_tokens, many.usage.completion_tokens) == (
        one.usage.prompt_tokens,
        6 * 24,
    )
    streamed = [""] * 6
    for chunk in sdk.chat.completions.create(**ask, n=6, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
    assert streamed == texts


def test_usage_counts_cached_tokens_unless_the_cache_is_declined(sdk):
    ask = {"model": "toy", "messages": user("A long preamble. " * 20), "max_tokens": 1}
    sdk.chat.completions.create(**ask)
    again = sdk.chat.completions.create(**ask).usage
    assert again.prompt_tokens_details.cached_tokens == again.prompt_tokens - 1
    declined = sdk.chat.completions.create(**ask, extra_body={"cache_prompt": False}).usage
    assert declined.prompt_tokens_details.cached_tokens == 0


def test_logprobs_are_the_models_own_in_both_shapes(sdk):
    best = 1.0 - math.log(sum(map(math.exp, (1.0, 0.9, 0.8))))
    ask = {"model": "dice", "max_tokens": 2, "temperature": 0}
    chat = sdk.chat.completions.create(messages=user("x"), logprobs=True, top_logprobs=3, **ask)
    first, _ = chat.choices[0].logprobs.content
    assert (first.token, first.bytes, first.logprob) == ("a", [97], pytest.approx(best))
    assert [other.token for other in first.top_logprobs] == ["a", "b", "c"]

    text = sdk.completions.create(prompt="x", logprobs=0, **ask).choices[0].logprobs
    assert (text.tokens, text.text_offset) == (["a", "a"], [0, 1])
    assert text.top_logprobs[0] == {"a": pytest.approx(best)}
    chunks = sdk.completions.create(prompt="x", logprobs=2, stream=True, **ask)
    parts = [chunk.choices[0].logprobs for chunk in chunks if chunk.choices[0].logprobs]
    assert [offset for part in parts for offset in part.text_offset] == [0, 1]


@pytest.mark.parametrize(
    ("prompt", "texts"),
    [
        ("say(x)", ["x"]),
        (["say(x)", "say(y)"], ["x", "y"]),
        (list(b"say(x)"), ["x"]),
        ([list(b"say(x)"), list(b"say(y)")], ["x", "y"]),
    ],
)
def test_a_prompt_is_text_or_tokens_and_one_or_several(sdk, prompt, texts):
    plain = sdk.completions.create(model="toy", prompt=prompt)
    assert [choice.text for choice in plain.choices] == texts
    echoed = sdk.completions.create(model="toy", prompt=prompt, echo=True)
    assert [choice.text for choice in echoed.choices] == [f"say({t}){t}" for t in texts]


def test_a_text_completion_streams(sdk):
    chunks = list(sdk.completions.create(model="toy", prompt="say(xyz)", stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == "xyz"
    assert chunks[-1].choices[0].finish_reason == "stop"


def test_embeddings_are_the_same_in_base64_floats_and_grpc(sdk, grpc_client):
    ask = {"model": "owner/tiny", "input": ["one", "another"]}
    expected = grpc_client.embed(ask["input"], model="owner/tiny")
    for reply in (
        sdk.embeddings.create(**ask),
        sdk.embeddings.create(**ask, encoding_format="float"),
    ):
        assert [each.embedding for each in reply.data] == [pytest.approx(v) for v in expected]
    assert sdk.embeddings.create(model="owner/tiny", input=[5, 6, 7]).usage.prompt_tokens == 3
    with pytest.raises(openai.BadRequestError, match="dimensions is 3000"):
        sdk.embeddings.create(**ask, dimensions=3000)
    with pytest.raises(openai.BadRequestError):
        sdk.embeddings.create(model="small", input="it can't embed")


def test_models_are_listed_and_found_by_name(sdk):
    assert {"toy", "owner/tiny"} <= {model.id for model in sdk.models.list()}
    assert sdk.models.retrieve("owner/tiny").owned_by == "layaway"
    with pytest.raises(openai.NotFoundError):
        sdk.models.retrieve("absent")


@pytest.mark.parametrize("stream", [False, True])
def test_an_unknown_model_is_a_404_even_for_a_stream(sdk, stream):
    with pytest.raises(openai.NotFoundError, match="absent") as raised:
        sdk.chat.completions.create(model="absent", messages=user("Hi"), stream=stream)
    assert raised.value.code == "model_not_found"
