"""Reading a request: defaults, zeros, and errors that name the field."""

import json
import math
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from layaway.shared.errors import InvalidArgument
from layaway.shared.matching import capabilities_needed
from layaway.shared.settings.models import SamplingDefaults
from layaway.v1 import generation_pb2 as pb
from layaway.worker.api import wire
from layaway.worker.reply import ReplyFactory
from tests.support.vocabulary import ToyVocabulary, babbling, chat, write

VOCABULARY = ToyVocabulary()
REPLIES = ReplyFactory(VOCABULARY)
TOOL = {"name": "f"}


def read(defaults=None, **fields):
    return wire.read_request(chat(**fields), SamplingDefaults(**defaults or {}))


def test_unset_fields_take_the_models_defaults_and_then_ours():
    request = read({"top_k": 7, "stop": ["x"], "max_tokens": 9, "speculation": False})
    sampling = request.sampling
    assert (sampling.temperature, sampling.top_k, sampling.top_p) == (0.8, 7, 0.95)
    assert (request.stop, request.max_tokens, request.speculation) == (("x",), 9, False)


def test_zeros_mean_zero():
    zeros = {"temperature": 0, "top_k": 0, "top_p": 0, "min_p": 0, "repeat_last_n": 0}
    sampling = read(dict.fromkeys(zeros, 1) | {"mirostat": 2}, seed=0, **zeros).sampling
    assert [getattr(sampling, name) for name in (*zeros, "seed", "mirostat")] == [0] * 7


def test_an_unset_seed_is_drawn_and_reported():
    first, second = (write(REPLIES, chat(max_tokens=9), babbling(VOCABULARY)) for _ in range(2))
    assert first.result.seed != second.result.seed
    again = write(
        REPLIES,
        chat(max_tokens=9, seed=first.result.seed),
        babbling(VOCABULARY),
    )
    assert again.result == first.result


@pytest.mark.parametrize(
    ("fields", "needs"),
    [
        ({}, set()),
        ({"prompt": "x", "top_logprobs": 1}, {"raw_completion", "logprobs"}),
        ({"token_ids": [1]}, {"raw_completion"}),
        ({"tools": [TOOL]}, {"grammar"}),
        ({"tools": [TOOL], "tool_choice": {"mode": "TOOL_MODE_NONE"}}, set()),
        ({"constraint": {"json_object": False}}, set()),
    ],
)
def test_a_request_needs_only_what_it_uses(fields, needs):
    assert capabilities_needed(chat(**fields)) == needs | {"streaming"}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"temperature": math.nan}, "temperature is nan"),
        ({"temperature": -1}, "temperature is -1.0; it must be from 0"),
        ({"top_p": 1.5}, "top_p is 1.5; it must be from 0 to 1"),
        ({"min_p": -0.1}, "min_p"),
        ({"repeat_penalty": 0}, "repeat_penalty is 0"),
        ({"presence_penalty": math.inf}, "presence_penalty"),
        ({"logit_bias": {5: math.inf}}, r"logit_bias\[5\] is inf"),
        ({"logit_bias": {999: 1}}, "logit_bias has the token 999"),
        ({"allowed_token_ids": [999]}, "allowed_token_ids has the token 999"),
        ({"token_ids": [1, 999]}, "token_ids has the token 999"),
        ({"resume_ids": [999]}, "resume_ids has the token 999"),
        ({"stop_token_ids": [999]}, "stop_token_ids has the token 999"),
        ({"stop_token_ids": [1] * 65}, "stop_token_ids has 65 entries; the limit is 64"),
        ({"dry_multiplier": -1}, "dry_multiplier is -1"),
        ({"dry_multiplier": 1, "dry_base": 0.5}, "dry_base is 0.5; it must be from 1 to 100"),
        ({"dry_sequence_breakers": ["x"] * 65}, "dry_sequence_breakers has 65 entries"),
        ({"infill": {"suffix": "x"}}, "the request has messages and infill"),
        ({"mirostat": 1}, "must be 0 or 2"),
        ({"mirostat": 2, "temperature": 0}, "mirostat needs it above 0"),
        ({"top_logprobs": 21}, "top_logprobs is 21"),
        ({"entropy_trace": True}, "needs entropy_control"),
        ({"max_tokens": -2}, "max_tokens is -2"),
        ({"stop": [""]}, "stop has an empty string"),
        ({"prompt": "x", "token_ids": [1]}, "exactly one"),
        ({"messages": [{"role": "robot"}]}, r"messages\[0\].role is 'robot'"),
        ({"messages": [{"role": "user", "tool_calls": [TOOL]}]}, "not assistant"),
        ({"tools": [TOOL, TOOL]}, r"tools\[1\].name"),
        ({"tools": [TOOL], "prompt": "x"}, "tools need messages"),
        ({"tools": [TOOL | {"parameters": "{"}]}, r"tools\[0\].parameters isn't valid JSON"),
        ({"tools": [TOOL | {"parameters": '{"type": "array"}', "strict": True}]}, "must be object"),
        ({"reasoning_effort": "some"}, "reasoning_effort is 'some'"),
        ({"template_kwargs": "[]"}, "template_kwargs must be a JSON object"),
        ({"template_kwargs": '{"tools": []}'}, "template_kwargs has 'tools'"),
        ({"template_kwargs": '{"eos_token": ""}'}, "template_kwargs has 'eos_token'"),
        ({"time": "2026-03-01T09:30:00"}, "with its offset"),
        ({"continue_final_message": True}, "the last message to be the assistant's"),
        ({"continue_final_message": True, "prompt": "x"}, "needs messages"),
        ({"tools": [TOOL], "tool_choice": {"name": "g"}}, "isn't among the tools"),
        ({"tool_choice": {"mode": "TOOL_MODE_REQUIRED"}}, "there are no tools"),
    ],
    ids=str,
)
def test_a_bad_request_is_refused_by_name(fields, cause):
    with pytest.raises(InvalidArgument, match=cause):
        write(REPLIES, chat(**fields), None)


REALS = st.sampled_from([0, 1e-320, 1e-6, 0.5, 1, 1e9]) | st.floats()
INTEGERS = st.sampled_from([-(2**31), -1, 0, 1, 5, 2**31 - 1])
TOKENS = st.integers(0, VOCABULARY.size)
SYNTAX = st.text('ab"\\/[]{}()|*?^-:,0\n ', max_size=8)
KEYWORDS = st.sampled_from(
    ["type", "properties", "required", "items", "enum", "$ref", "anyOf", "multipleOf", "pattern"]
)
SCHEMAS = st.recursive(
    st.sampled_from([None, True, 0, -1.5, "object", "string", "#", "a"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYWORDS, inner, max_size=3),
    max_leaves=6,
).map(json.dumps)
PARAMS = {
    **dict.fromkeys(["temperature", "top_p", "min_p", "repeat_penalty"], REALS),
    **dict.fromkeys(["frequency_penalty", "presence_penalty"], REALS),
    **dict.fromkeys(["mirostat_tau", "mirostat_eta", "dry_multiplier", "dry_base"], REALS),
    **dict.fromkeys(["top_k", "repeat_last_n", "dry_penalty_last_n"], INTEGERS),
    **dict.fromkeys(["ignore_eos", "entropy_control", "logprobs"], st.booleans()),
    "mirostat": st.sampled_from([0, 2]),
    "seed": st.integers(0, 2**64 - 1),
    "logit_bias": st.dictionaries(TOKENS, REALS, max_size=2),
    "allowed_token_ids": st.lists(TOKENS, max_size=3),
    "resume_ids": st.lists(TOKENS, max_size=3),
    "stop": st.lists(SYNTAX, max_size=2),
    "tools": st.lists(st.builds(pb.Tool, name=SYNTAX, parameters=SCHEMAS), max_size=2),
    "tool_choice": st.builds(pb.ToolChoice, mode=st.integers(0, 4)),
    "constraint": st.builds(pb.Constraint, json_schema=SCHEMAS | SYNTAX)
    | st.builds(pb.Constraint, regex=SYNTAX)
    | st.builds(pb.Constraint, gbnf=SYNTAX.map("root ::= ".__add__)),
}


@settings(max_examples=400)
@given(st.data())
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_any_request_gets_a_reply_or_is_an_invalid_argument(data):
    names = data.draw(st.lists(st.sampled_from(sorted(PARAMS)), max_size=5, unique=True))
    fields = {"seed": 0} | {name: data.draw(PARAMS[name], label=name) for name in names}
    with suppress(InvalidArgument):
        result = write(REPLIES, chat(max_tokens=18, **fields), babbling(VOCABULARY)).result
        assert result.finish_reason and 0 < len(result.ids) <= 18
