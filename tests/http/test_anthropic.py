"""Anthropic's Messages API, through its SDK."""

import json
import uuid

import anthropic
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent

from layaway.router.api.anthropic.bodies import MessagesBody
from layaway.router.api.anthropic.replies import MessageEncoder
from layaway.v1 import generation_pb2 as pb

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "The weather now.", "input_schema": CITY}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}


@pytest.fixture(scope="module")
def claude(stack):
    with anthropic.Anthropic(base_url=stack.url, api_key="unused") as client:
        yield client


def ask(content, **fields):
    messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
    return {"model": "toy", "max_tokens": 500, "messages": messages, **fields}


def text(words):
    return {"type": "text", "text": words}


def translated(content, **fields):
    return MessagesBody.parse(json.dumps(ask(content, **fields)).encode()).to_request()


@pytest.fixture(params=["whole", "streamed"])
def create(request, claude):
    def streamed(**fields):
        with claude.messages.stream(**fields) as stream:
            return stream.get_final_message()

    return streamed if request.param == "streamed" else claude.messages.create


def test_thinking_text_and_calls_come_as_blocks_in_order(create):
    said = f"say(<think>Hm.</think>I'll look.{CALL}\n{CALL})"
    message = create(**ask(said, tools=[WEATHER], thinking={"type": "adaptive"}))
    thought, answer, first, second = message.content
    assert (thought.thinking, answer.text) == ("Hm.", "I'll look.")
    assert thought.signature
    assert (first.name, first.input, second.input) == ("weather", *[{"city": "Oslo"}] * 2)
    assert first.id != second.id
    assert (message.model, message.stop_reason) == ("toy", "tool_use")
    assert message.usage.output_tokens_details.thinking_tokens == 3


def test_every_event_and_the_whole_message_are_of_the_sdks_types(http):
    body = ask(f"say(<think>Hm.</think>So.{CALL})", tools=[WEATHER])
    Message.model_validate(http.post("/v1/messages?beta=true", json=body).json(), strict=True)
    frames = http.post("/v1/messages", json=body | {"stream": True}).text.strip().split("\n\n")
    names = []
    for name, data in (frame.split("\n") for frame in frames if "event: ping" not in frame):
        event = pydantic.TypeAdapter(RawMessageStreamEvent).validate_json(data[6:])
        assert name == f"event: {event.type}"
        names += [] if event.type == "content_block_delta" else [event.type]
    blocks = ["content_block_start", "content_block_stop"] * 3
    assert names == ["message_start", *blocks, "message_delta", "message_stop"]


def test_the_end_of_a_call_and_the_text_after_it_may_share_an_event():
    encoder = MessageEncoder(100)
    for token in (
        {"tool_calls": [{"id": "c", "name": "f", "arguments": '{"a":'}]},
        {"tool_calls": [{"arguments": "1}"}], "text": "Done."},
    ):
        encoder.add(pb.GenerateResponse(token=token))
    call, answer = encoder.message()["content"]
    assert (call["input"], answer["text"]) == ({"a": 1}, "Done.")


@pytest.mark.parametrize(
    ("fields", "reason", "sequence"),
    [
        (ask("say(one two)"), "end_turn", None),
        (ask("say(one two)", stop_sequences=["two"]), "stop_sequence", "two"),
        (ask("say(one two)", max_tokens=2), "max_tokens", None),
        (ask("Go on for ever.", model="small"), "model_context_window_exceeded", None),
        (ask(f"say({CALL})", tools=[WEATHER], max_tokens=42), "max_tokens", None),
    ],
)
def test_stop_reasons(create, fields, reason, sequence):
    message = create(**fields)
    assert (message.stop_reason, message.stop_sequence) == (reason, sequence)


def test_a_last_message_of_the_assistant_is_continued(create):
    begun = [{"role": "user", "content": "say(one, two)"}, {"role": "assistant", "content": "one,"}]
    assert create(**ask(begun)).content[0].text == " two"


def test_an_empty_turn_of_the_user_makes_no_prefill_of_the_answer_before_it():
    request = translated([{"role": "assistant", "content": "Hi"}, {"role": "user", "content": []}])
    assert [each.role for each in request.messages] == ["assistant", "user"]
    assert not request.continue_final_message


def test_a_thought_ends_at_its_budget(create):
    thinking = {"type": "enabled", "budget_tokens": 4}
    message = create(**ask("say(<think>0123456789</think>Yes.)", thinking=thinking))
    assert message.content[0].thinking == "0123"


def test_structured_output(claude):
    class Place(pydantic.BaseModel):
        city: str

    message = claude.messages.parse(**ask('say({"city": "Oslo"})'), output_format=Place)
    assert message.parsed_output == Place(city="Oslo")
    only = {"format": {"type": "json_schema", "schema": {"enum": ["yes"]}}}
    assert claude.messages.create(**ask("say(no)"), output_config=only).content[0].text == '"yes"'


def test_a_named_tool_is_called_once_and_hosted_tools_are_left_out(create):
    tools = [{"name": "ping", "input_schema": CITY | {"properties": {"city": {"const": "A"}}}}]
    tools += [WEATHER, {"type": "web_search_20250305", "name": "web_search"}]
    choice = {"type": "tool", "name": "ping", "disable_parallel_tool_use": True}
    tools[0]["input_schema"]["additionalProperties"] = False
    (call,) = create(**ask("Hi", tools=tools, tool_choice=choice)).content
    assert (call.name, call.input) == ("ping", {"city": "A"})


def test_the_count_of_tokens_is_that_of_the_prompt(claude):
    fields = ask("Hi", system="Be brief.", tools=[WEATHER], max_tokens=1)
    usage = claude.messages.create(**fields).usage
    del fields["max_tokens"]
    counted = claude.messages.count_tokens(**fields).input_tokens
    assert counted == usage.input_tokens + usage.cache_read_input_tokens > 200


def test_claude_codes_turns_stay_cached_despite_its_stamp_and_late_system_messages(create):
    messages, prompts = [{"role": "user", "content": f"{uuid.uuid4()} say({CALL})"}], []
    for turn in range(4):
        stamp = f"x-anthropic-billing-header: cc_version=2.1.{turn}; cch={uuid.uuid4().hex[:5]};"
        system = [text(stamp), text("You are an agent.") | {"cache_control": {"type": "ephemeral"}}]
        reply = create(**ask(messages, system=system, tools=[WEATHER]))
        cached = reply.usage.cache_read_input_tokens
        assert cached >= max(prompts, default=0)
        prompts.append(cached + reply.usage.input_tokens)
        result = {"type": "tool_result", "tool_use_id": reply.content[0].id, "content": "Rain."}
        messages += [
            {"role": "assistant", "content": reply.content},
            {"role": "user", "content": [result]},
            {"role": "system", "content": f"Reminder {turn}: say({CALL})"},
        ]


def test_the_tool_runner_sends_its_whole_history_once_threads_are_refused(claude):
    @anthropic.beta_tool
    def weather(city: str):
        """The weather now."""
        return f"say(Rain in {city}.)"

    calling, answer = claude.beta.messages.tool_runner(**ask(f"say({CALL})", tools=[weather]))
    assert answer.content[0].text == "Rain in Oslo."
    assert answer.usage.cache_read_input_tokens >= calling.usage.input_tokens


def test_a_history_keeps_its_order():
    notes = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "Buy figs."}}
    calling = [
        {"type": "redacted_thinking", "data": "AA=="},
        {"type": "thinking", "thinking": "Hm.", "signature": ""},
        text("Looking."),
        {"type": "tool_use", "id": "a", "name": "weather", "input": {"city": "Ås"}},
        {"type": "tool_use", "id": "b", "name": "camera", "input": {}},
    ]
    results = [
        {"type": "tool_result", "tool_use_id": "a", "content": "No such city.", "is_error": True},
        {"type": "tool_result", "tool_use_id": "b", "content": [text("Taken."), IMAGE]},
        text("Go on."),
    ]
    history = [
        {"role": "user", "content": [notes, text("Well?")]},
        {"role": "assistant", "content": calling},
        {"role": "user", "content": results},
        {"role": "system", "content": "Be quick."},
    ]
    messages = translated(history, system="x-anthropic-billing-header: cch=a5145;Rules.").messages
    assert [(each.role, each.content) for each in messages] == [
        ("system", "Rules."),
        ("user", "Notes\nBuy figs.\nWell?"),
        ("assistant", "Looking."),
        ("tool", "Error: No such city."),
        ("tool", "Taken."),
        ("user", "Go on."),
        ("system", "Be quick."),
    ]
    assert [(each.offset, each.skippable) for each in messages[4].images] == [(6, True)]
    assert messages[2].reasoning == "Hm."
    assert [call.arguments for call in messages[2].tool_calls] == ['{"city": "Ås"}', "{}"]
    assert [each.tool_call_id for each in messages[3:5]] == ["a", "b"]


def test_a_pdf_beside_a_tool_result_becomes_a_note():
    result = {"type": "tool_result", "tool_use_id": "a", "content": "Read."}
    pdf = {"type": "document", "source": {"type": "base64", "data": "AA=="}}
    messages = translated([{"role": "user", "content": [result, pdf]}]).messages
    note = "[The document was left out: this model can't read it.]"
    assert [each.content for each in messages] == ["Read.", note]


@pytest.mark.parametrize(
    ("fields", "effort"),
    [
        ({}, "none"),
        ({"thinking": {"type": "adaptive"}}, "medium"),
        ({"thinking": {"type": "adaptive"}, "output_config": {"effort": "max"}}, "max"),
        ({"thinking": {"type": "disabled"}, "output_config": {"effort": "max"}}, "none"),
    ],
)
def test_thinking_sets_the_reasoning_effort(fields, effort):
    assert translated("Hi", **fields).reasoning_effort == effort


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (ask([{"role": "user", "content": [IMAGE]}]), "it reads only text"),
        (ask([{"role": "user", "content": [{"type": "text"}]}]), r"content\[0\].text is required"),
        (ask([{"role": "user", "content": [text("x")] * 20_000}]), "the limit is 16384"),
        (ask([{"role": "robot", "content": "Hi"}]), r"messages\[0\].role"),
        (ask("Hi", max_tokens=-1), "max_tokens"),
        (ask("Hi", tools=[WEATHER], tool_choice={"type": "tool"}), "tool_choice: a name goes"),
        (ask("x" * 300, model="small"), r"prompt is too long: 3\d\d tokens > 255 maximum"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(create, fields, cause):
    with pytest.raises(anthropic.BadRequestError, match=cause) as raised:
        create(**fields)
    assert raised.value.body["error"]["type"] == "invalid_request_error"


def test_an_unknown_model_is_not_found(create):
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        create(**ask("Hi", model="other"))
