"""Reuse on hybrid, recurrent and sliding-window models, whose templates rewrite the last turn."""

import json
from pathlib import Path
from random import Random
from uuid import uuid4

import pytest
from hypothesis import given
from hypothesis import strategies as st

from layaway.v1 import generation_pb2 as pb
from layaway.worker.chat.messages import Message, Role
from layaway.worker.kv_cache import serialization
from layaway.worker.kv_cache.branch_points import find_branch_points
from layaway.worker.kv_cache.checkpoints import thin
from tests.support import ggufs
from tests.support.calls import greedy, model_status, reply, restore, save, together
from tests.support.scripted import scripted
from tests.support.stack import Process

TEMPLATES = {
    "delta_net": ggufs.THINKING_TEMPLATE,
    "hybrid": ggufs.THINKING_TEMPLATE,
    "recurrent": ggufs.THINKING_TEMPLATE,
    "sliding_window": ggufs.CHANNEL_TEMPLATE,
}
SENTENCE = "the boat keeper counts each grey ship and writes it down in a long book"
VERSION_2 = Path(__file__).parents[1] / "data" / "version-2.state"
EXACT = {"kv_type_k": "f32", "kv_type_v": "f32", "flash_attention": False}


def turn(role, seed, words=25):
    return {"role": role, "content": " ".join(Random(seed).choices(SENTENCE.split(), k=words))}


def conversation(turns):
    """It ends with a user's message."""
    roles = ["user", "assistant"] * turns
    return [turn("system", "rules", 120), *(turn(role, n) for n, role in enumerate(roles[:-1]))]


CHAT = conversation(4)
# Each has its messages, and how many of them an earlier request had.
BRANCHES = {
    "a next turn": (conversation(5), len(CHAT)),
    "a new chat": ([CHAT[0], turn("user", "another")], 1),
    "a regenerated reply": (CHAT, len(CHAT)),
    "an edited question": ([*CHAT[:3], turn("user", "edited")], 3),
    "an edited answer": ([*CHAT[:4], turn("assistant", "edited"), CHAT[5]], 4),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return {
        kind: {
            "source": getattr(ggufs, f"write_{kind}")(folder / f"{kind}.gguf", context=16384),
            "chat_template": template,
            **EXACT,
        }
        for kind, template in TEMPLATES.items()
    }


@pytest.fixture(scope="module")
def worker(tmp_path_factory, models):
    extra = {
        "drafted": models["delta_net"] | {"draft": models["delta_net"]["source"]},
        "lookup": scripted(step_seconds=0.005, recurrent=True, checkpoint_bytes=8),
    }
    with Process(tmp_path_factory.mktemp("worker"), "worker", models=models | extra) as process:
        yield process


def chat_turn_by_turn(stub, model, salt):
    for turns in range(1, 5):
        reply(stub, model=model, messages=conversation(turns), cache_salt=salt, session=salt)


def check_branch(stub, model, messages, shared, salt):
    """At most 64 tokens of the shared messages are computed again, and nothing else changes."""
    fields = {"model": model, "messages": messages, "logprobs": True, "top_logprobs": 5}
    warm = stub.GenerateOnce(greedy(cache_salt=salt, max_tokens=3, **fields))
    cold = stub.GenerateOnce(greedy(cache_salt=uuid4().hex, max_tokens=3, **fields))
    template = pb.ApplyTemplateRequest(
        model=model, messages=messages[:shared], add_generation_prompt=False
    )
    assert warm.result.usage.reused_tokens >= len(stub.ApplyTemplate(template).ids) - 64
    assert (warm.result.ids, cold.result.usage.reused_tokens) == (cold.result.ids, 0)
    logprobs = [[top.logprob for each in it.logprobs for top in each.top] for it in (warm, cold)]
    assert logprobs[0] == pytest.approx(logprobs[1], abs=0.01)


@pytest.mark.parametrize("model", TEMPLATES)
@pytest.mark.parametrize("branch", BRANCHES)
def test_a_branch_computes_little_again(worker, model, branch):
    chat_turn_by_turn(worker.stub, model, branch)
    check_branch(worker.stub, model, *BRANCHES[branch], branch)


def test_checkpoints_survive_a_restart_and_move_to_another_worker(tmp_path, models, worker):
    cases = [(model, branch) for model in models for branch in BRANCHES]
    with Process(tmp_path, "worker", models=models) as first:
        for model, branch in cases:
            reply(first.stub, model=model, messages=CHAT, cache_salt=branch, session=branch)
    with Process(tmp_path, "worker", models=models) as restarted:
        for model, branch in cases:
            state, salt = save(restarted.stub, model, branch), f"moved {branch}"
            check_branch(restarted.stub, model, *BRANCHES[branch], branch)
            assert not restore(worker.stub, model, state, cache_salt=salt).rebuilt
            check_branch(worker.stub, model, *BRANCHES[branch], salt)


def test_a_state_that_is_rebuilt_from_its_tokens_gets_its_checkpoints_back(worker):
    reply(worker.stub, model="hybrid", messages=CHAT, session="original")
    state = save(worker.stub, "hybrid", "original")
    assert restore(worker.stub, "hybrid", state, cache_salt="rebuilt", rebuild=True).rebuilt
    check_branch(worker.stub, "hybrid", *BRANCHES["an edited question"], "rebuilt")


def test_a_state_saved_in_version_2_still_opens(worker):
    state = VERSION_2.read_bytes()
    assert len(serialization.unpack(state).checkpoints) == 2
    restore(worker.stub, "sliding_window", state, cache_salt="old")
    messages = [turn("system", "old", 30), turn("user", "new")]
    assert (
        reply(
            worker.stub, model="sliding_window", messages=messages, cache_salt="old"
        ).usage.reused_tokens
        > 64
    )


@pytest.mark.parametrize("model", TEMPLATES)
def test_four_checkpoints_serve_fifty_turns_and_a_new_chat(tmp_path, models, worker, model):
    reply(worker.stub, model=model, messages=CHAT, session="sized")
    size = len(serialization.unpack(save(worker.stub, model, "sized")).checkpoints[0].payload)
    with Process(tmp_path, "worker", models=models, state_memory=4 * size, state_disk=0) as small:
        before = 0
        for turns in range(1, 51):
            usage = reply(small.stub, model=model, messages=conversation(turns), max_tokens=2).usage
            assert usage.reused_tokens >= before - 64
            before = usage.prompt_tokens
        assert 0 < small.metric("layaway_worker_cache_bytes", tier="host") <= 4 * size
        check_branch(small.stub, model, *BRANCHES["a new chat"], "")


def test_a_turn_replaces_the_one_before_though_its_reply_was_rewritten(worker):
    worker.stub.ClearState(pb.ClearStateRequest(all=True))
    for turns in range(1, 5):
        reply(worker.stub, model="delta_net", messages=conversation(turns))
    assert len(model_status(worker.stub, "delta_net").conversations) == 1


@pytest.mark.parametrize("model", TEMPLATES)
@pytest.mark.parametrize("form", ["messages", "token_ids"])
def test_requests_that_arrive_together_compute_their_prefix_once(worker, model, form):
    prefix = Random(0).choices(range(3, 300), k=700)
    prompts = {
        "messages": [[CHAT[0], turn("user", number)] for number in range(6)],
        "token_ids": [[*prefix, *[70 + number] * 90] for number in range(6)],
    }[form]
    requests = [greedy(model=model, cache_salt=f"all {form}", **{form: it}) for it in prompts]
    batch = worker.stub.GenerateBatch(pb.GenerateBatchRequest(requests=requests))
    results = [item.reply.result for item in batch.items]
    assert sorted(each.usage.reused_tokens for each in results)[1] > 300
    alone = [greedy(model=model, cache_salt=uuid4().hex, **{form: it}) for it in prompts]
    assert [each.ids for each in results] == [each.ids for each in together(worker.stub, alone)]


def test_prompt_lookup_saves_steps_on_a_recurrent_model(worker):
    text = "Nine grey boats lie by a long wall, and a cook counts all of them twice."
    result = reply(worker.stub, f"say({text})", model="lookup", max_tokens=-1)
    assert result.text == text
    assert result.usage.accepted_tokens > result.usage.completion_tokens / 2 > result.usage.steps


def test_a_hybrid_drafts_for_a_hybrid(worker):
    plain = reply(worker.stub, model="drafted", speculation=False, cache_salt="plain")
    drafted = reply(worker.stub, model="drafted")
    assert drafted.ids == plain.ids
    assert drafted.usage.accepted_tokens == drafted.usage.drafted_tokens > 0


@pytest.mark.parametrize("logprobs", [False, True])
def test_forced_tokens_save_steps_on_a_hybrid(worker, logprobs):
    schema = {
        "type": "object",
        "properties": {"has_been_counted": {"type": "boolean"}},
        "required": ["has_been_counted"],
        "additionalProperties": False,
    }
    fields = {"constraint": {"json_schema": json.dumps(schema)}, "logprobs": logprobs}
    result = reply(worker.stub, model="delta_net", max_tokens=60, **fields)
    assert list(json.loads(result.text)) == ["has_been_counted"]
    assert result.usage.steps < result.usage.completion_tokens / 2


def test_messages_are_found_after_tools_that_repeat_their_words():
    prompt = b"<s>Be brief. Tools: Hi, ok</s><u>Hi</u><a>ok</a><u>Thanks</u><a><think>"
    roles = {"Be brief.": Role.SYSTEM, "Hi": Role.USER, " ok": Role.ASSISTANT, "Thanks": Role.USER}
    messages = [Message(role, text) for text, role in roles.items()]
    points = find_branch_points(messages, list(prompt), lambda token: bytes([token]))
    assert [prompt[at : at + 4] for at in points.lengths] == [
        *(b">Hi<", b"</u>", b">ok<", b"</a>", b">Tha", b"</u>")
    ]
    assert points.pinned == {points.lengths[0], points.lengths[-1]}


@given(st.sets(st.integers(1, 9999), min_size=3), st.integers(2, 9), st.randoms())
def test_thinning_keeps_pinned_checkpoints_longest(lengths, count, random):
    lengths = sorted(lengths)
    pinned = random.sample(lengths, 3)
    kept = thin(lengths, pinned, count)
    assert len(kept) == min(count, len(lengths))
    assert kept >= (set(pinned) if count > 2 else {min(pinned), max(pinned)})


def test_thinning_leaves_recent_checkpoints_closer_together():
    kept = sorted(thin(range(100, 10_001, 100), (), 10))
    assert kept[-1] - kept[-2] < (kept[1] - kept[0]) / 3
