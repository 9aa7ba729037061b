"""The Responses API through OpenAI's own client, held strictly to that client's types."""

import json

import openai
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.responses import Response, ResponseStreamEvent

from layaway.router.api.responses.request import ResponsesBody
from layaway.router.api.responses.response import ResponseBuilder, ResponseEncoder
from layaway.shared import limits
from layaway.shared.errors import Aborted, InvalidArgument, TooLong, Unavailable
from layaway.v1 import generation_pb2 as pb
from tests.support.stack import wait_until

PATH = "/v1/responses"
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"type": "function", "name": "weather", "parameters": CITY}
MAPS = {"type": "namespace", "name": "maps", "description": "Atlas.", "tools": [WEATHER]}
DIGITS = {"type": "grammar", "syntax": "regex", "definition": r'"\d{2}"\n'}
QUOTE = {"type": "custom", "name": "quote", "format": DIGITS}


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def read_events(data):
    events = [json.loads(line[6:]) for line in data.splitlines() if line.startswith("data: ")]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    return events


def kinds(events):
    """The events' types, with each run of one type given once."""
    names = [event["type"].removeprefix("response.") for event in events]
    return [name for name, before in zip(names, [None, *names], strict=False) if name != before]


def parse(**fields):
    return ResponsesBody.parse(json.dumps({"input": "Hi"} | fields).encode())


def test_a_stream_has_the_full_sequence_of_events_and_ends_with_the_whole_response(http):
    reply = f"<think>hm</think>Looking.{call('weather', city='Oslo')}"
    body = {"model": "toy", "input": f"say({reply})", "tools": [WEATHER]}
    events = read_events(http.post(PATH, json=body | {"stream": True}).text)
    for event in events:
        EVENT.validate_python(event)

    def item(name, *parts):
        opening, closing = ([f"content_part.{step}" for _ in parts] for step in ("added", "done"))
        within = [*opening, f"{name}.delta", f"{name}.done", *closing]
        return ["output_item.added", *within, "output_item.done"]

    assert kinds(events) == [
        *("created", "in_progress"),
        *item("reasoning_text", 1),
        *item("output_text", 1),
        *item("function_call_arguments"),
        "completed",
    ]
    deltas = [
        "".join(e.get("delta", "") for e in events if e.get("output_index") == at)
        for at in range(3)
    ]
    assert deltas == ["hm", "Looking.", '{"city": "Oslo"}']
    for response in (events[-1]["response"], http.post(PATH, json=body).json()):
        thought, message, function = Response.model_validate(response).output
        assert [thought.content[0].text, message.content[0].text, function.arguments] == deltas
        assert response["usage"]["output_tokens_details"]["reasoning_tokens"] == 2


def test_a_reply_sent_back_is_cached_and_a_namespace_comes_apart_from_its_tool(sdk):
    ask = {"model": "toy", "instructions": "Be brief.", "tools": [MAPS, {"type": "web_search"}]}
    history = [{"role": "user", "content": f"say({call('maps__weather', city='Oslo')})"}]
    first = sdk.responses.create(input=history, **ask)
    [made] = first.output
    assert (made.namespace, made.name) == ("maps", "weather")
    result = {"type": "function_call_output", "call_id": made.call_id, "output": "say(Snow.)"}
    with sdk.responses.stream(input=[*history, made.to_dict(), result], **ask) as stream:
        second = stream.get_final_response()
    assert second.output_text == "Snow."
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens


def test_a_custom_tools_input_is_plain_text_held_to_its_grammar(sdk):
    wanted = call("quote", input='"42"\n')
    ask = {"model": "toy", "tools": [QUOTE], "parallel_tool_calls": False}
    events = list(sdk.responses.create(input=f"say({wanted})", stream=True, **ask))
    deltas = [e.delta for e in events if e.type == "response.custom_tool_call_input.delta"]
    assert "".join(deltas) == events[-1].response.output[0].input == '"42"\n'
    choice = {"type": "custom", "name": "quote"}
    [forced] = sdk.responses.create(input="Hi", tool_choice=choice, **ask).output
    assert forced.type == "custom_tool_call"
    assert forced.input[0] + forced.input[3:] == '""\n'


def test_a_real_model_fills_a_pydantic_class(sdk):
    class Capital(pydantic.BaseModel):
        city: str = pydantic.Field(max_length=20)

    response = sdk.responses.parse(
        model="smol", input="What is the capital of France?", text_format=Capital, temperature=0
    )
    assert "Paris" in response.output_parsed.city


def test_a_reply_cut_by_its_length_is_incomplete_and_has_logprobs_when_asked(sdk):
    response = sdk.responses.create(model="dice", input="Hi", max_output_tokens=4, top_logprobs=2)
    assert (response.status, response.output[0].status) == ("incomplete", "incomplete")
    assert response.incomplete_details.reason == "max_output_tokens"
    logprobs = response.output[0].content[0].logprobs
    assert "".join(each.token for each in logprobs) == response.output_text
    assert [len(each.top_logprobs) for each in logprobs] == [2] * 4


def test_items_become_turns_in_their_order():
    made = {"type": "function_call", "call_id": "a", "name": "weather", "arguments": "{}"}
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "hm"}]},
        {"type": "web_search_call", "id": "ws"},
        {"type": "message", "role": "assistant", "content": "Looking."},
        made | {"namespace": "maps"},
        {"type": "custom_tool_call", "call_id": "b", "name": "quote", "input": 'a"'},
        {"type": "function_call_output", "call_id": "a", "output": [{"text": "Snow"}]},
        {"type": "additional_tools", "role": "developer", "tools": [MAPS]},
        {"role": "developer", "content": "Hurry."},
    ]
    body = parse(input=items, instructions="Be brief.", reasoning={"effort": "low"})
    request = body.to_generate_request()
    calls = [
        {"id": "a", "name": "maps__weather", "arguments": "{}"},
        {"id": "b", "name": "quote", "arguments": r'{"input": "a\""}', "index": 1},
    ]
    assert list(request.messages) == [
        pb.Message(role="system", content="Be brief."),
        pb.Message(role="user", content="Hi"),
        pb.Message(role="assistant", content="Looking.", reasoning="hm", tool_calls=calls),
        pb.Message(role="tool", content="Snow", tool_call_id="a"),
        pb.Message(role="developer", content="Hurry."),
    ]
    assert [(tool.name, tool.description) for tool in request.tools] == [
        ("maps__weather", "Atlas.")
    ]
    assert request.reasoning_effort == "low"


def test_an_address_is_refused_in_a_message_but_becomes_a_note_in_a_tools_output():
    parts = [{"type": "input_text", "text": "Taken."}, {"type": "input_image", "image_url": "a:b"}]
    output = {"type": "function_call_output", "call_id": "a", "output": parts}
    [result] = parse(input=[output]).to_generate_request().messages
    assert result.content == "Taken.\n[The image was left out: this model can't read it.]"
    with pytest.raises(InvalidArgument, match="fetches no address"):
        parse(input=[{"role": "user", "content": parts}])


def test_a_null_format_is_plain_text():
    assert not parse(text={"format": None}).to_generate_request().HasField("constraint")


@given(text=st.text(), data=st.data())
def test_a_custom_input_is_the_same_however_its_json_is_cut(text, data):
    arguments = json.dumps({"input": text})
    cuts = sorted(data.draw(st.lists(st.integers(0, len(arguments)))))
    response = ResponseBuilder(parse(tools=[QUOTE]))
    for start, end in zip([0, *cuts], [*cuts, None], strict=True):
        part = {"name": "quote", "arguments": arguments[start:end]}
        response.add(pb.GenerateResponse(token={"tool_calls": [part]}))
    assert [item["input"] for item in response.to_json()["output"]] == [text]


@pytest.mark.parametrize(
    ("error", "code"),
    [
        (TooLong(9, 5), "context_length_exceeded"),
        (Unavailable("down"), "server_error"),
        (Aborted("it kills workers"), "invalid_prompt"),
    ],
)
def test_keep_alives_are_events_and_a_later_failure_says_whether_to_try_again(error, code):
    encoder = ResponseEncoder(parse())
    events = read_events(
        (encoder.keep_alive() + encoder.keep_alive() + encoder.fail(error)).decode()
    )
    assert [event["type"].removeprefix("response.") for event in events] == [
        *("created", "in_progress", "in_progress", "error", "failed")
    ]
    assert events[-1]["response"]["error"]["code"] == code


def test_the_sdk_raises_at_a_failure_mid_reply(sdk):
    stream = sdk.responses.create(model="toy", input="fail(20)", stream=True)
    with pytest.raises(openai.APIError, match="the script says to fail"):
        list(stream)


@pytest.mark.parametrize(
    ("fields", "param", "message"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "stores nothing"),
        ({"background": True}, "background", "stores nothing"),
        ({"input": [{"id": "msg_1"}]}, "input[0]", "stores nothing"),
        ({"input": []}, "input", "required"),
        ({"input": [{"type": "compaction"}]}, "input[0]", "compaction"),
        ({"input": [{"role": "user"}]}, "input[0]", "needs content"),
        (
            {"input": [{"type": "function_call", "name": "f", "call_id": "a"}]},
            "input[0].arguments",
            "required",
        ),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema", "required"),
        ({"tools": [{"type": "function"}]}, "tools[0].name", "required"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice", "no tool"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice", "no hosted tools"),
        ({"tools": [QUOTE | {"format": DIGITS | {"definition": "("}}]}, None, "quote"),
        ({"tools": [WEATHER] * (limits.TOOLS + 1)}, "tools", str(limits.TOOLS)),
        ({"tools": [MAPS | {"tools": [{}] * 20_000}]}, "tools", "16384"),
        ({"input": [{"role": "user", "content": ""}] * 5000}, None, str(limits.MESSAGES)),
        ({"input": [{"role": "user", "content": [{}] * 20_000}]}, "input", "16384"),
        ({"model": "small", "input": "x" * 300, "stream": True}, None, "maximum context length"),
    ],
)
def test_what_cant_be_served_is_refused_with_its_cause(http, fields, param, message):
    response = http.post(PATH, json={"model": "toy", "input": "Hi"} | fields)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, param)
    assert message in error["message"]


KEYS = ["type", "role", "content", "name", "tools", "format", "effort", "output", "call_id"]
TYPES = ["function", "custom", "namespace", "reasoning", "function_call_output", "user", "text"]
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.sampled_from(TYPES),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS), inner),
    max_leaves=6,
)
FIELDS = ["input", "tools", "tool_choice", "text", "reasoning", "instructions", "include"]


@settings(max_examples=150)
@given(fields=st.dictionaries(st.sampled_from(FIELDS), json_values, max_size=2))
def test_no_body_is_blamed_on_the_server(http, fields):
    body = {"model": "toy", "input": "Hi", "max_output_tokens": 1} | fields
    assert http.post(PATH, json=body).status_code in (200, 400)


def test_a_page_of_another_origin_is_refused(http):
    headers = {"origin": "https://other.example"}
    assert http.post(PATH, json={"input": "say(x)"}, headers=headers).status_code == 403


def test_leaving_a_stream_cancels_the_reply(sdk, grpc_client):
    with sdk.responses.create(model="slow", input="Hi", stream=True) as stream:
        next(event for event in stream if event.type == "response.output_text.delta")
        assert grpc_client.status().in_flight == 1
    wait_until(lambda: grpc_client.status().decisions[0].outcome == "cancelled")
