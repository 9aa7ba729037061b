"""Prompt lookup and draft models."""

from array import array
from functools import partial
from itertools import count, product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from layaway.shared.runtime.auth import TENANT
from layaway.v1 import generation_pb2 as pb
from layaway.worker.kv_cache.conversation import CacheKey
from layaway.worker.speculation.costs import StepTimes
from layaway.worker.speculation.draft_model import DraftModel
from layaway.worker.speculation.history import ReplyHistory
from layaway.worker.speculation.lookup import PromptLookup
from layaway.worker.speculation.speculator import Speculator, StepLoad
from tests.support import ggufs
from tests.support.calls import greedy, refused, reply
from tests.support.scripted import scripted
from tests.support.stack import Process

TEXT = "Nine grey boats lie by a long wall, and a cook counts all of them twice. END Not said."


class FakeJob:
    """As much of a job as the speculator looks at."""

    sequence, cache_key = 0, None

    def __init__(self, tokens):
        self.tokens = array("i", list(tokens))


def speculator_with(seconds, model=None):
    speculator = Speculator(seconds(1), model)
    for tokens in range(1, 65):
        speculator.costs(0).observe(tokens, seconds(tokens))
    return speculator


def test_lookup_guesses_what_followed_the_longest_match():
    guesses, _ = PromptLookup(array("i", list(b"abcdef12, ef34, abcdef"))).propose(3)
    assert bytes(list(guesses)) == b"12,"


def test_lookup_stops_guessing_where_it_has_been_wrong():
    tokens, fresh = array("i", list(b"abcde")), count(1000)
    lookup = PromptLookup(tokens)
    offered = []
    for _ in range(12):
        tokens.extend([next(fresh), *b"abcde"])
        offered.append(bool(lookup.propose(4)[0]))
    assert (offered[0], offered[-1]) == (True, False)


@given(st.lists(st.integers(0, 2), min_size=1), st.lists(st.integers(0, 2)))
def test_a_guess_has_followed_the_same_two_tokens_before(prompt, written):
    tokens = array("i", prompt)
    lookup = PromptLookup(tokens)
    for token in written:
        tokens.append(token)
        guesses, chances = lookup.propose(5)
        assert len(guesses) == len(chances) <= 5
        assert not guesses or bytes([*tokens[-2:], guesses[0]]) in bytes(list(tokens))


def test_lookup_follows_an_earlier_reply_to_its_end():
    history = ReplyHistory()
    history.add(CacheKey("", b"mine"), array("i", list(b"first Go: read(a.py)")), 10)
    tokens = array("i", list(b"second Go: "))
    lookup = PromptLookup(tokens, partial(history.find, b"mine"))
    assert bytes(list(lookup.propose(31)[0])) == b"read(a.py)"
    tokens.extend(b"read(a.py)")
    assert lookup.propose(31) == ((), ())


@given(st.lists(st.tuples(st.integers(0, 2), st.lists(st.integers(0, 1), max_size=20) | st.none())))
def test_history_is_bounded_and_holds_only_what_a_scope_wrote_since_it_was_cleared(steps):
    history, written = ReplyHistory(max_tokens=40), {bytes([scope]): [] for scope in range(3)}
    for number, reply_ids in steps:
        scope = bytes([number])
        if reply_ids is None:
            history.clear(lambda key, scope=scope: key.scope == scope)
            written[scope].clear()
        else:
            history.add(CacheKey("", scope), array("i", reply_ids), 0)
            written[scope].append(reply_ids)
            assert len(reply_ids) < 5 or history.find(scope, array("i", reply_ids[:4]))
        assert history.tokens <= 40
        for scope, ngram in product(written, product((0, 1), repeat=4)):
            if found := history.find(scope, array("i", ngram)):
                source, at = found
                assert list(source) in written[scope]
                assert (tuple(source[at - 4 : at]), at < len(source)) == (ngram, True)


def test_a_step_size_is_measured_interpolated_or_extrapolated():
    costs = StepTimes(10)
    costs.observe(5, 30)
    assert [costs.seconds(tokens) for tokens in (1, 3, 5, 6)] == pytest.approx([10, 20, 30, 31.2])


@pytest.mark.parametrize(
    ("seconds", "replies", "drafts"),
    [
        (lambda tokens: 10 + 3 * tokens, 1, True),
        (lambda tokens: 10 + 3 * tokens, 24, False),
        (lambda tokens: 10 * tokens, 1, False),
    ],
    ids=["alone", "in a full batch", "where batching gains nothing"],
)
def test_drafting_happens_only_where_it_pays(seconds, replies, drafts):
    job = FakeJob((TEXT + TEXT[:20]).encode())
    assert bool(speculator_with(seconds).propose(job, 8, StepLoad(replies, replies))) is drafts


def test_slow_steps_behind_a_long_context_do_not_stop_drafts_behind_a_short_one():
    speculator, job = Speculator(10), FakeJob((TEXT + TEXT[:20]).encode())
    for tokens in range(2, 10):
        speculator.costs(20_000).observe(tokens, 50 * tokens)
    assert not speculator.propose(job, 8, StepLoad(1, 1, context=20_000))
    assert speculator.propose(job, 8, StepLoad(1, 1, context=100))


def test_a_draft_model_that_is_mostly_wrong_is_seldom_asked():
    class Wrong(DraftModel):
        token_seconds, asked = 2, 0

        def __init__(self):
            pass

        def propose(self, sequence, tokens, count):
            self.asked += 1
            return [0] * count

    model, job = Wrong(), FakeJob([1])
    speculator = speculator_with(lambda tokens: 10 + tokens, model)
    for token in range(2, 1000):
        speculator.propose(job, 8, StepLoad(1, 1))
        job.tokens.append(token)
    assert 5 < model.asked < 25


@pytest.fixture(scope="module")
def stub(tmp_path_factory, tiny_llama, smol):
    folder = tmp_path_factory.mktemp("speculation")
    models = {
        "lookup": scripted(step_seconds=0.005),
        "drafted": {"source": tiny_llama, "draft": tiny_llama},
        "misdrafted": {"source": tiny_llama, "draft": ggufs.write_llama(folder / "b.gguf", seed=1)},
        "mismatched": {"source": tiny_llama, "draft": smol, "ctx": 64},
    }
    with Process(folder, "worker", models=models) as worker:
        yield worker.stub


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"max_tokens": -1}, TEXT),
        ({"max_tokens": -1, "stop": ["END"]}, TEXT.partition("END")[0]),
        ({"max_tokens": 50}, TEXT[:50]),
        ({"max_tokens": -1, "constraint": {"regex": "[A-Za-z ]{30}"}}, TEXT[:30]),
    ],
    ids=["whole", "stop", "limit", "grammar"],
)
def test_lookup_saves_steps_and_keeps_every_rule(stub, fields, text):
    result = reply(stub, f"say({TEXT})", model="lookup", **fields)
    usage = result.usage
    assert result.text == text
    assert usage.drafted_tokens >= usage.accepted_tokens > usage.completion_tokens / 2 > usage.steps


def test_a_draft_model_changes_no_token_whether_it_is_right_or_wrong(stub):
    plain = reply(stub, model="drafted", speculation=False, cache_salt="plain")
    right, wrong = (reply(stub, model=name, cache_salt=name) for name in ("drafted", "misdrafted"))
    assert right.ids == wrong.ids == plain.ids
    assert right.usage.accepted_tokens == right.usage.drafted_tokens > 0
    assert wrong.usage.accepted_tokens < wrong.usage.drafted_tokens


def test_a_draft_model_with_another_vocabulary_is_refused(stub):
    with refused("FAILED_PRECONDITION", "vocabulary", 49152, ggufs.VOCAB_SIZE):
        reply(stub, model="mismatched")


def test_lookup_drafts_from_an_earlier_reply_of_the_same_salt_until_it_is_cleared(stub):
    """The reply is letters that never repeat, so only an earlier reply can draft them."""

    def accepted(salt):
        return reply(stub, model="lookup", cache_salt=salt, max_tokens=40).usage.accepted_tokens

    first, again, other_salt = accepted("a"), accepted("a"), accepted("b")
    stub.ClearState(pb.ClearStateRequest(all=True))
    assert again > 30
    assert max(first, other_salt, accepted("a")) < 5


def test_lookup_keeps_keys_apart_and_forgets_only_the_session_that_is_cleared(stub):
    def accepted(tenant, session=""):
        request = greedy(model="lookup", max_tokens=40, session=session)
        return stub.GenerateOnce(request, metadata=[(TENANT, tenant)]).result.usage.accepted_tokens

    def clear(tenant, **what):
        stub.ClearState(pb.ClearStateRequest(**what), metadata=[(TENANT, tenant)])

    assert max(accepted("ann", "one"), accepted("bob", "one")) < 5
    clear("ann", session="one")
    clear("bob", session="another")
    clear("eve", all=True)
    assert accepted("ann") < 5
    assert accepted("bob") > 30
