"""What parsing a request may cost is bounded, and is spent only on a caller with a key."""

import json
from contextlib import suppress
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from layaway.router.api.http.bodies import Body
from layaway.shared.errors import InvalidArgument
from layaway.shared.limits import MESSAGE_FIELDS, TOKEN_IDS
from layaway.shared.runtime.parsing import parse, parse_in_slices
from layaway.v1 import generation_pb2 as pb
from tests.support.calls import refused
from tests.support.keyed import USER, bearer, http

EMPTY_MESSAGE = pb.GenerateRequest(messages=[{}]).SerializeToString()
PADDING = pb.GenerateRequest(prompt="a" * MESSAGE_FIELDS).SerializeToString()


def send(fleet, data, key):
    rpc = fleet.router.channel.unary_unary("/layaway.v1.RouterService/GenerateOnce")
    return rpc(data, metadata=bearer(key), timeout=60)


def test_a_flood_of_empty_entries_is_refused_unparsed(fleet):
    with refused("INVALID_ARGUMENT", f"the limit is {MESSAGE_FIELDS}"):
        send(fleet, EMPTY_MESSAGE * (MESSAGE_FIELDS + 1), USER)


def test_a_flood_of_json_objects_is_refused_but_the_same_as_text_is_not(fleet):
    def post(**body):
        return http(fleet.router, "POST", "/tokenize", bearer(USER), json={"content": "a"} | body)

    flood = [{}] * MESSAGE_FIELDS
    refusal = post(model="script", unknown=flood)
    assert refusal.status_code == 400
    assert f"the limit is {MESSAGE_FIELDS}" in refusal.json()["error"]["message"]
    assert post(model="script", unknown=f'\\" {flood}').status_code == 200


def test_the_key_is_checked_before_the_request_is_parsed(fleet):
    with refused("UNAUTHENTICATED"):
        send(fleet, b"\xff", "wrong")
    with refused("INVALID_ARGUMENT", "valid message"):
        send(fleet, b"\xff", USER)


def test_entries_count_at_any_depth():
    batch = pb.GenerateBatchRequest(requests=[{"params": {"stop": [""] * MESSAGE_FIELDS}}])
    with pytest.raises(InvalidArgument, match="too many fields"):
        parse(batch.SerializeToString(), pb.GenerateBatchRequest.FromString)


def test_long_text_and_long_lists_of_ids_pass():
    request = pb.GenerateRequest(
        prompt=EMPTY_MESSAGE.decode() * 2 * MESSAGE_FIELDS,
        token_ids=range(2 * MESSAGE_FIELDS),
        params={"temperature": 0.5, "seed": 2**64 - 1, "logit_bias": {7: 1}},
    )
    assert parse(request.SerializeToString(), pb.GenerateRequest.FromString) == request


@given(st.binary(max_size=40))
def test_any_bytes_are_parsed_as_protobuf_would_or_refused(tail):
    with suppress(InvalidArgument):
        parsed = parse(PADDING + tail, pb.GenerateRequest.FromString)
        assert parsed.ByteSize() == pb.GenerateRequest.FromString(PADDING + tail).ByteSize()


def test_a_list_of_too_many_ids_is_refused_unparsed():
    def deserialize(data):
        assert not data, "the message was parsed"
        return pb.GenerateRequest()

    request = pb.GenerateRequest(params={"allowed_token_ids": [300] * TOKEN_IDS})
    assert parse(request.SerializeToString(), pb.GenerateRequest.FromString) == request
    request.params.allowed_token_ids.append(1)
    with pytest.raises(InvalidArgument, match=f"allowed_token_ids has {TOKEN_IDS + 1} entries"):
        parse(request.SerializeToString(), deserialize)


def test_an_answer_with_many_fields_is_parsed_whole_but_never_at_once():
    pieces = [b"\xff" * (size % 200) for size in range(5000)]
    answer = pb.TokenizeResponse(ids=range(5000), pieces=pieces, count=5000, context=1 << 20)
    unknown = b"\xf9\x07" + bytes(8) + b"\xfd\x07" + bytes(4)
    data, slices = unknown + answer.SerializeToString(), []
    assert parse_in_slices(data, pb.TokenizeResponse) == pb.TokenizeResponse.FromString(data)
    parse_in_slices(data, lambda: SimpleNamespace(MergeFromString=slices.append))
    assert max(map(len, slices)) < len(data) / 5


@pytest.mark.parametrize("entry", ['"\\\\"', '"[\\"{"', "[]", "{}"])
def test_a_body_may_have_exactly_the_limit_of_entries(entry):
    def body(entries):  # The object, its key and the array are three of them.
        return f'{{"a": [{",".join([entry] * (entries - 3))}]}}'.encode()

    assert len(json.loads(body(4))["a"]) == 1
    Body.parse(body(MESSAGE_FIELDS))
    with pytest.raises(InvalidArgument, match="too many strings"):
        Body.parse(body(MESSAGE_FIELDS + 1))


def test_a_flood_of_numbers_in_a_tool_call_is_refused(fleet):
    call = {"type": "tool_use", "id": "c", "name": "f", "input": {"a": [[1] * MESSAGE_FIELDS]}}
    body = {"model": "script", "messages": [{"role": "assistant", "content": [call]}]}
    refusal = http(fleet.router, "POST", "/v1/messages/count_tokens", bearer(USER), json=body)
    assert refusal.status_code == 400
    assert f"entries or more; the limit is {MESSAGE_FIELDS}" in refusal.json()["error"]["message"]
