"""What a worker promises, whatever its backend and device.

A test module subclasses `Contract`, and supplies the fixture `process`: a worker with a model "m"
that has the vocabulary of `ggufs` and a context of 256.
"""

import json
import math

import numpy as np
import pytest

from layaway.v1 import generation_pb2 as pb
from layaway.v1 import worker_pb2
from layaway.v1.worker_pb2 import MODEL_STATE_ACTIVE, MODEL_STATE_COLD, MODEL_STATE_WARM
from tests.support.calls import (
    first_token,
    greedy,
    model_status,
    named,
    refused,
    reply,
    restore,
    save,
    together,
)
from tests.support.stack import wait_until

STORY = "Once upon a time the fox and the owl shared one small boat. "


class Contract:
    @pytest.fixture
    def stub(self, process):
        process.stub.ClearState(pb.ClearStateRequest(all=True))
        return process.stub

    @staticmethod
    def can(stub, capability):
        number = worker_pb2.Capability.Value(f"CAPABILITY_{capability}")
        return number in model_status(stub, "m").capabilities

    def test_a_model_goes_from_cold_to_active_and_back(self, stub):
        steps = [stub.Unload, stub.Load, stub.Activate, stub.Deactivate, stub.Unload]
        statuses = [step(named("m")) for step in steps]
        assert [(each.state, each.host_bytes > 0, each.device_bytes > 0) for each in statuses] == [
            (MODEL_STATE_COLD, False, False),
            (MODEL_STATE_WARM, True, False),
            (MODEL_STATE_ACTIVE, True, True),
            (MODEL_STATE_WARM, True, False),
            (MODEL_STATE_COLD, False, False),
        ]

    def test_a_transition_that_does_not_apply_is_a_logged_no_op(self, stub, process):
        for _ in range(2):
            assert stub.Unload(named("m")).state == MODEL_STATE_COLD
        assert stub.Deactivate(named("m")).state == MODEL_STATE_COLD
        for step in (stub.Activate, stub.Activate, stub.Load):
            assert step(named("m")).state == MODEL_STATE_ACTIVE
        assert "m is already COLD" in process.log
        assert "m is already ACTIVE" in process.log

    def test_generating_needs_an_active_model(self, stub):
        stub.Unload(named("m"))
        with refused("FAILED_PRECONDITION", "COLD", "Activate"):
            reply(stub, activate=False)
        stub.Load(named("m"))
        with refused("FAILED_PRECONDITION", "WARM"):
            reply(stub, activate=False)

    def test_info_describes_the_model_and_its_speed(self, stub):
        status = stub.Activate(named("m"))
        assert all((status.backend, status.format, status.architecture, status.fingerprint))
        assert status.parameters > 0
        assert status.context == 256
        assert status.speed.prefill_token_seconds > 0

    def test_a_cold_model_estimates_and_a_warm_one_counts(self, stub):
        request = pb.TokenizeRequest(text="the naïve 🦊 " * 4)
        stub.Unload(named("m"))
        estimate = stub.Tokenize(request)
        assert (estimate.estimated, estimate.count, estimate.context) == (True, 12, 256)
        stub.Load(named("m"))
        exact = stub.Tokenize(request)
        assert (exact.estimated, exact.count) == (False, len(exact.ids))
        assert stub.Detokenize(pb.DetokenizeRequest(ids=exact.ids)).text == request.text

    def test_messages_a_prompt_and_token_ids_give_the_same_reply(self, stub):
        messages = greedy().messages
        rendered = stub.ApplyTemplate(pb.ApplyTemplateRequest(messages=messages, load=True))
        assert rendered.prompt == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
        forms = [{"messages": messages}, {"prompt": rendered.prompt}, {"token_ids": rendered.ids}]
        results = [reply(stub, cache_salt=str(form), **form) for form in forms]
        assert results[0].ids == results[1].ids == results[2].ids
        assert results[0].usage.prompt_tokens == len(rendered.ids)

    def test_the_stream_adds_up_to_the_result(self, stub):
        *tokens, last = stub.Generate(greedy(temperature=1, seed=0, ignore_eos=True))
        assert "".join(event.token.text for event in tokens) == last.result.text
        assert [id_ for event in tokens for id_ in event.token.ids] == last.result.ids

    @pytest.mark.parametrize("limit", [0, 1, 2])
    def test_max_tokens_is_exact(self, stub, limit):
        result = reply(stub, max_tokens=limit)
        assert (len(result.ids), result.finish_reason) == (limit, pb.FINISH_REASON_LENGTH)

    def test_without_a_limit_a_reply_runs_to_the_end_of_the_context(self, stub):
        assert len(reply(stub, token_ids=[70] * 240, max_tokens=-1).ids) == 16

    def test_a_seed_fixes_the_draws_and_temperature_zero_makes_none(self, stub):
        def ids(**fields):
            # A GPU's rounding depends on which KV cells a sequence gets, so each starts alone.
            stub.ClearState(pb.ClearStateRequest(all=True))
            return reply(stub, cache_salt=str(fields), top_k=0, min_p=0, **fields).ids

        assert ids(temperature=3, seed=0) == ids(seed=0, temperature=3)
        assert ids(temperature=3, seed=0) != ids(temperature=3, seed=1)
        assert ids(seed=0) == ids(seed=1)

    def test_concurrent_replies_equal_lone_ones(self, stub):
        prompts = [f"{number} boats" for number in range(6)]
        alone = [reply(stub, prompt, max_tokens=4, cache_salt=prompt).ids for prompt in prompts]
        results = together(stub, [greedy(prompt, max_tokens=4) for prompt in prompts])
        assert [result.ids for result in results] == alone

    def test_a_reply_resumes_from_its_tokens(self, stub):
        fields = {"temperature": 1, "seed": 3, "max_tokens": 6, "ignore_eos": True}
        whole = reply(stub, **fields)
        *tokens, last = stub.Generate(greedy(resume_ids=whole.ids[:3], **fields))
        assert [id_ for event in tokens for id_ in event.token.ids] == whole.ids[3:]
        assert last.result.text == whole.text

    def test_a_schema_holds_the_reply(self, stub):
        schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
        constraint = {"json_schema": json.dumps(schema | {"additionalProperties": False})}
        result = reply(stub, constraint=constraint, max_tokens=30)
        assert json.loads(result.text) in ({"ok": True}, {"ok": False})
        assert result.grammar == pb.GRAMMAR_SOURCE_CALLER
        assert result.usage.steps < result.usage.completion_tokens

    def test_a_next_turn_reuses_the_last_and_says_the_same(self, stub):
        first = reply(stub, token_ids=list(STORY.encode()))
        longer = [*STORY.encode(), *first.ids, 80, 81]
        cached = reply(stub, token_ids=longer, max_tokens=4)
        fresh = reply(stub, token_ids=longer, max_tokens=4, cache_salt="apart")
        assert (cached.usage.reused_tokens, fresh.usage.reused_tokens) == (len(longer) - 3, 0)
        assert cached.ids == fresh.ids

    def test_a_prompt_that_leaves_a_cached_one_midway_is_not_misled(self, stub):
        reply(stub, STORY * 2 + "It sank.", max_tokens=30)
        cached = reply(stub, STORY + "It flew.", max_tokens=4)
        assert cached.ids == reply(stub, STORY + "It flew.", max_tokens=4, cache_salt="apart").ids

    def test_a_cancelled_reply_leaves_no_work(self, stub):
        stream = stub.Generate(greedy(max_tokens=-1))
        first_token(stream)
        stream.cancel()
        wait_until(lambda: not model_status(stub, "m").work)
        assert len(reply(stub).ids) == 12

    def test_a_batch_keeps_its_order_and_a_bad_member_fails_alone(self, stub):
        requests = [greedy(max_tokens=3), greedy(temperature=math.nan), greedy(max_tokens=5)]
        first, bad, last = stub.GenerateBatch(pb.GenerateBatchRequest(requests=requests)).items
        assert [len(item.reply.result.ids) for item in (first, last)] == [3, 5]
        assert (bad.error.code, "temperature" in bad.error.message) == (3, True)

    def test_evaluated_logprobs_are_those_of_generation(self, stub):
        prompt = list(STORY.encode()) * 3
        written = stub.GenerateOnce(greedy(token_ids=prompt, logprobs=True))
        ids = [*prompt, *written.result.ids]
        evaluated = stub.EvaluateLogprobs(pb.EvaluateLogprobsRequest(token_ids=ids))
        assert len(evaluated.logprobs) == len(ids) - 1
        expected = [each.logprob for each in written.logprobs]
        assert evaluated.logprobs[-12:] == pytest.approx(expected, abs=0.15)
        assert evaluated.total == pytest.approx(sum(evaluated.logprobs), rel=1e-5)
        assert evaluated.perplexity == pytest.approx(math.exp(-evaluated.total / (len(ids) - 1)))

    def test_it_embeds_or_says_that_it_cannot(self, stub):
        inputs = [{"text": STORY * 4}, {"text": "Hi"}, {"text": STORY * 4}]
        request = pb.EmbedRequest(inputs=inputs, activate=True)
        if not self.can(stub, "EMBEDDINGS"):
            with refused("UNIMPLEMENTED", "embeddings"):
                stub.Embed(request)
            return
        before = reply(stub, cache_salt="before").ids
        first, other, again = (np.array(each.values) for each in stub.Embed(request).embeddings)
        assert (first @ first, first @ again) == pytest.approx((1, 1), abs=1e-4)
        assert first @ other < 0.99
        assert reply(stub, cache_salt="after").ids == before

    def test_it_saves_and_restores_state_or_says_that_it_cannot(self, stub):
        first = reply(stub, token_ids=list(STORY.encode()), session="a")
        if not self.can(stub, "KV_CACHE"):
            with refused("UNIMPLEMENTED", "kv_cache"):
                save(stub, "m", "a")
            return
        state = save(stub, "m", "a")
        longer = [*STORY.encode(), *first.ids, 80]
        expected = reply(stub, token_ids=longer, max_tokens=4)
        stub.ClearState(pb.ClearStateRequest(all=True))
        stub.Unload(named("m"))
        assert not restore(stub, "m", state, session="b").rebuilt
        continued = reply(stub, token_ids=longer, max_tokens=4, session="b")
        assert (continued.ids, continued.usage.reused_tokens) == (expected.ids, len(longer) - 2)

    @pytest.mark.parametrize(
        ("fields", "code", "words"),
        [
            ({"model": "other"}, "NOT_FOUND", ["'other'", "has m"]),
            ({"device": "tpu9"}, "NOT_FOUND", ["'tpu9'"]),
            ({"token_ids": [70] * 300}, "INVALID_ARGUMENT", [300, 256]),
            ({"token_ids": [70, 99999]}, "INVALID_ARGUMENT", [99999]),
            ({"resume_ids": [99999], "seed": 1}, "INVALID_ARGUMENT", [99999]),
            ({"temperature": math.nan}, "INVALID_ARGUMENT", ["temperature"]),
            ({"top_p": 1.5}, "INVALID_ARGUMENT", ["top_p", 1.5]),
            ({"repeat_penalty": 0}, "INVALID_ARGUMENT", ["repeat_penalty"]),
            ({"constraint": {"gbnf": "root ::= ("}}, "INVALID_ARGUMENT", []),
        ],
    )
    def test_a_bad_request_names_its_fault_and_harms_nothing(self, stub, fields, code, words):
        with refused(code, *words):
            reply(stub, **fields)
        assert len(reply(stub, max_tokens=2).ids) == 2

    def test_ids_outside_the_vocabulary_never_reach_the_backend(self, stub):
        ids = [70, 2**32 - 1]
        with refused("INVALID_ARGUMENT", ids[1]):
            stub.Detokenize(pb.DetokenizeRequest(ids=ids, load=True))
        with refused("INVALID_ARGUMENT", ids[1]):
            stub.EvaluateLogprobs(pb.EvaluateLogprobsRequest(token_ids=ids, activate=True))
        with refused("INVALID_ARGUMENT", "at least 2"):
            stub.EvaluateLogprobs(pb.EvaluateLogprobsRequest(token_ids=[70], activate=True))
