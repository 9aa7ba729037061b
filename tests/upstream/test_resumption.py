"""A reply that passes between any mix of replicas reaches its caller whole, and once."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from layaway.router.requests.written import WrittenReply
from layaway.router.scheduling.resumption import Way
from layaway.router.scheduling.view import Replica
from layaway.shared.errors import Unimplemented
from layaway.v1 import generation_pb2 as pb
from layaway.worker.reply.factory import ReplyFactory
from layaway.worker.reply.request import ReplyRequest
from tests.support.vocabulary import ToyVocabulary

TEXT = "Pack my box with five dozen jugs."
OURS = Replica(1, prompt_format="a", continues_text=True)
RELEASED = Replica(1)
"""A worker that is too old to say how it resumes."""

replicas = st.sampled_from([OURS, RELEASED]) | st.builds(
    Replica,
    st.just(1),
    upstream=st.just(True),
    prompt_format=st.sampled_from(["", "a", "b"]),
    continues_text=st.booleans(),
)


def code_of(replica):
    """Each prompt format numbers the characters differently."""
    return 1000 if replica.upstream and replica.prompt_format != "a" else 0


def written_so_far(message, replica):
    """What the replica would take to have been said, as its own code reads the request."""
    continued = message.continue_final_message and replica.continues_text
    earlier = message.messages[-1].content if continued else ""
    resumed = "".join(chr(each - code_of(replica)) for each in message.resume_ids)
    assert not message.HasField("resume_text") or message.resume_text == resumed
    assert not (replica.upstream and resumed) or message.HasField("resume_text")
    return earlier + resumed


@given(st.lists(st.tuples(replicas, st.integers(0, 4), st.booleans()), max_size=7))
def test_no_text_is_lost_or_repeated(attempts):
    question = [{"role": "user", "content": "Go"}]
    message = pb.GenerateRequest(messages=question, params={"max_tokens": len(TEXT)})
    written, relayed = WrittenReply(message), ""
    for replica, tokens, gives_ids in [*attempts, (OURS, len(TEXT), True)]:
        if not written.prepare(replica):
            assert replica is not OURS and written.resumability.obstacle(replica)
            continue
        assert written_so_far(message, replica) == relayed
        assert message.params.max_tokens - len(message.resume_ids) == len(TEXT) - len(relayed)
        for character in TEXT[len(relayed) :][:tokens]:
            has_id = not replica.upstream or (gives_ids and replica.prompt_format)
            ids = [ord(character) + code_of(replica)] if has_id else []
            written.add(pb.Token(text=character, ids=ids), replica)
            relayed += character

    own = "".join(map(chr, message.resume_ids))
    result = pb.Result(text=own, usage={"completion_tokens": len(own)})
    written.complete(result)
    assert (relayed, result.text, result.usage.completion_tokens) == (TEXT, TEXT, len(TEXT))


def test_our_own_workers_replay_even_what_no_upstream_could_continue():
    written = WrittenReply(pb.GenerateRequest(prompt="Go", constraint={"json_object": True}))
    token = pb.Token(text="{", ids=[5])
    written.add(token, OURS)
    assert written.prepare(RELEASED) is Way.REPLAY and token.ids == [5]
    assert not written.prepare(Replica(1, upstream=True, prompt_format="a", continues_text=True))


def test_our_worker_refuses_ids_of_which_it_would_hold_some_text_back():
    vocabulary = ToyVocabulary()
    replies, ids = ReplyFactory(vocabulary), vocabulary.tokenize("one tw")
    replies.check_replay(ReplyRequest(prompt="Go", resume_ids=ids), "one tw", 100)
    with pytest.raises(Unimplemented):
        replies.check_replay(
            ReplyRequest(prompt="Go", resume_ids=ids, stop=("two",)), "one tw", 100
        )
