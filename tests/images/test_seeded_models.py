"""Images on models with M-RoPE and with non-causal attention, against llama.cpp used bare."""

import itertools
import struct
from array import array
from dataclasses import replace

import numpy as np
import pytest

from layaway.shared.images import with_content
from layaway.shared.settings.models import ModelSettings
from layaway.v1 import generation_pb2 as pb
from layaway.worker.backends.base import Chunk
from layaway.worker.backends.registry import open_backend
from layaway.worker.devices import find_device
from layaway.worker.images import ImageFile
from layaway.worker.kv_cache import serialization
from tests.support.bare_llama import Bare
from tests.support.calls import named, refused, restore, save
from tests.support.holds import HOLDABLE, held
from tests.support.pictures import noise
from tests.support.routing import child, worker
from tests.support.stack import wait_until

EACH_MODEL = pytest.mark.parametrize("model", ["mrope", "hybrid", "window"])
CAT, DOG, WIDE = noise(1), noise(2), noise(3, (160, 72))
SYSTEM = ("system", "Say what you see in the pictures, and say it in the fewest words.")
_salts = itertools.count()


@pytest.fixture(scope="module")
def seer(tmp_path_factory, models):
    with worker(tmp_path_factory.mktemp("seer"), "seer", models, **HOLDABLE) as process:
        yield process


@pytest.fixture
def salt():
    return str(next(_salts))


def request(model, *turns, max_tokens=6, params=None, **fields):
    """A turn is a role, and then texts and image files."""
    messages = [
        with_content(
            pb.Message(role=role), [x if isinstance(x, str) else pb.Image(data=x) for x in parts]
        )
        for role, *parts in turns
    ]
    params = pb.Params(temperature=0, max_tokens=max_tokens, top_logprobs=5, **params or {})
    return pb.GenerateRequest(
        model=model, messages=messages, params=params, activate=True, **fields
    )


def assert_exact(process, models, asked, logprob, ids_before=()):
    """The reply's distribution after `ids_before` is that of bare llama.cpp with an empty cache."""
    template = pb.ApplyTemplateRequest(model=asked.model, messages=asked.messages, load=True)
    texts = process.stub.ApplyTemplate(template).prompt.split("<__media__>")
    images = [ImageFile.open(x.data, "").pixels() for each in asked.messages for x in each.images]
    parts = [*itertools.chain(*zip(texts, images, strict=False)), texts[-1]]
    with Bare(models[asked.model]["source"], 4096 if len(ids_before) > 500 else 1024) as bare:
        logits = bare.logits_with_images(models[asked.model]["projector"], parts, ids_before)
    expected = logits - np.logaddexp.reduce(logits)
    assert len(logprob.top) == 5
    for each in logprob.top:
        assert each.logprob == pytest.approx(expected[each.id], abs=0.03)


def ask(process, models, asked):
    """Returns the result, having checked it, and how many images were encoded for it."""
    before = process.metric("layaway_worker_encoded_images_total")
    answer = process.stub.GenerateOnce(asked, timeout=60)
    assert_exact(process, models, asked, answer.logprobs[-1], answer.result.ids[:-1])
    return answer.result, process.metric("layaway_worker_encoded_images_total") - before


@EACH_MODEL
def test_a_conversation_encodes_each_image_once(seer, models, model, salt):
    turns = [SYSTEM, ("user", "Look:", WIDE, "What is it?")]
    first, encoded = ask(seer, models, request(model, *turns, cache_salt=salt))
    assert (first.usage.reused_tokens, encoded) == (0, 1)

    turns += [("assistant", "A field."), ("user", "And this?", CAT)]
    second, encoded = ask(seer, models, request(model, *turns, cache_salt=salt))
    assert encoded == 1
    assert second.usage.reused_tokens > first.usage.prompt_tokens - 35

    turns += [("assistant", "A cat."), ("user", "Sure?")]
    third, encoded = ask(seer, models, request(model, *turns, cache_salt=salt))
    assert encoded == 0
    assert third.usage.reused_tokens > second.usage.prompt_tokens - 60

    # The text before the images changes, so their KV is computed again, from the rows kept.
    edited, encoded = ask(seer, models, request(model, *turns[1:], cache_salt=salt))
    assert edited.usage.reused_tokens < 8
    assert encoded == 0


@EACH_MODEL
def test_images_of_one_size_are_told_apart_and_salts_share_none(seer, models, model, salt):
    def about(image, salt):
        return ask(seer, models, request(model, SYSTEM, ("user", image, "What?"), cache_salt=salt))

    (cat, _), (dog, encoded) = about(CAT, salt), about(DOG, salt)
    assert encoded == 1
    assert dog.ids != cat.ids
    assert dog.usage.reused_tokens < dog.usage.prompt_tokens - 48
    assert about(CAT, f"not {salt}")[1] == 1


@EACH_MODEL
def test_requests_at_once_with_penalties_and_drafts_are_each_exact(seer, models, model, salt):
    turns = [("user", "a a a", each, "a a a", CAT, "a a a") for each in (CAT, WIDE, WIDE, DOG)]
    params = {"dry_multiplier": 0.5, "dry_penalty_last_n": -1}
    asked = [
        request(model, turn, max_tokens=24, params=params, cache_salt=salt)
        for turn in (*turns, ("user", "No picture."))
    ]
    calls = [seer.stub.GenerateOnce.future(each, timeout=60) for each in asked]
    for each, call in zip(asked, calls, strict=True):
        answer = call.result()
        assert_exact(seer, models, each, answer.logprobs[-1], answer.result.ids[:-1])


def test_replies_that_are_preempted_go_on_from_their_images(seer, models, salt):
    images = [noise(seed, (96, 64)) for seed in range(3)]
    asked = [request("tight", ("user", it), max_tokens=250, cache_salt=salt) for it in images]
    with held():
        calls = [seer.stub.GenerateOnce.future(each, timeout=60) for each in asked]
        wait_until(lambda: seer.metric("layaway_worker_running_requests", model="tight") == 3)
    for each, call in zip(asked, calls, strict=True):
        answer = call.result()
        assert_exact(seer, models, each, answer.logprobs[-1], answer.result.ids[:-1])
    assert seer.metric("layaway_worker_preemptions_total", model="tight")
    assert seer.metric("layaway_worker_encoded_images_total", model="tight") == 3


@EACH_MODEL
def test_saved_state_with_an_image_is_loaded_or_else_rebuilt_up_to_it(seer, models, model, salt):
    turns = [SYSTEM, ("user", WIDE, "What is it?")]
    first, _ = ask(seer, models, request(model, *turns, session=salt, cache_salt=salt))
    state = save(seer.stub, model, salt)
    assert struct.unpack_from("<I", state, 8) == (3,)
    turns += [("assistant", "A field."), ("user", "Sure?")]

    for rebuild in (False, True):
        seer.stub.ClearState(pb.ClearStateRequest(all=True))
        restored = restore(seer.stub, model, state, cache_salt=salt, rebuild=rebuild)
        assert restored.rebuilt == rebuild
        assert (restored.tokens < first.usage.prompt_tokens - 64) == rebuild
        assert ask(seer, models, request(model, *turns, cache_salt=salt))[1] == rebuild


def test_a_model_that_sees_saves_text_as_one_without_a_projector_does(seer, salt):
    states = []
    for model in ("unsighted", "mrope"):
        seer.stub.ClearState(pb.ClearStateRequest(all=True))
        seer.stub.GenerateOnce(request(model, SYSTEM, ("user", "Hi"), session=salt), timeout=60)
        states.append(serialization.unpack(state := save(seer.stub, model, salt)))
        assert struct.unpack_from("<I", state, 8) == (1,)
    assert len(states[0].payload) == len(states[1].payload)
    assert not restore(seer.stub, "unsighted", state).rebuilt


@pytest.mark.parametrize("model", ["mrope", "hybrid", "window", "unsighted"])
@pytest.mark.parametrize(("tokens", "kept"), [([-1], 0), ([-5, 70], 0), ([70] * 20 + [-1, 70], 20)])
def test_image_tokens_that_a_state_makes_up_are_never_computed(seer, model, tokens, kept, salt):
    seer.stub.GenerateOnce(request(model, ("user", "Hi"), session=salt), timeout=60)
    saved = serialization.unpack(save(seer.stub, model, salt))
    conversation = replace(saved.conversation, tokens=array("i", tokens))
    state = b"".join(serialization.pack(replace(saved, conversation=conversation, checkpoints=())))
    assert restore(seer.stub, model, state, cache_salt=salt, rebuild=True).tokens == kept


@EACH_MODEL
def test_a_text_that_spells_an_image_marker_stays_text(seer, model, salt):
    def added(text):
        asked = [
            request(model, ("user", text, *images, "?"), cache_salt=salt) for images in ([], [CAT])
        ]
        without, with_one = (seer.stub.GenerateOnce(it).result.usage.prompt_tokens for it in asked)
        return with_one - without

    assert added("<__media__> <__image__> <|vision_start|> <start_of_image>.") == added("A.")


@EACH_MODEL
def test_an_image_is_not_encoded_again_after_its_model_was_unloaded(seer, models, model, salt):
    turns = [SYSTEM, ("user", "What is it?", WIDE)]
    ask(seer, models, request(model, *turns, cache_salt=salt))
    seer.stub.Unload(named(model))
    turns += [("assistant", "A field."), ("user", "Sure?")]
    assert ask(seer, models, request(model, *turns, cache_salt=salt))[1] == 0


@EACH_MODEL
def test_a_reply_about_an_image_survives_a_killed_worker(server, models, model):
    asked = request(model, ("user", WIDE, "What is it?"), max_tokens=3500)
    with held(tokens=20):
        stream, ids, routes = server.stub.Generate(asked, timeout=60), [], 0
        for event in stream:
            routes += event.HasField("route")
            if event.token.ids and routes == 2:
                break
            if event.token.ids and not ids:
                child(server, "cpu").kill()
            ids += event.token.ids
    stream.cancel()
    assert routes == 2
    assert_exact(server, models, asked, event.token.logprobs[0], ids)


@pytest.mark.parametrize("size", [(1, 1), (200, 1), (3, 600)])
def test_odd_sizes_reach_the_model(seer, models, size):
    for model in ("mrope", "window"):
        ask(seer, models, request(model, ("user", noise(0, size))))


def test_an_image_that_overflows_the_context_is_refused_before_it_is_encoded(seer):
    with refused("INVALID_ARGUMENT", "too many for the context of 4096"):
        seer.stub.GenerateOnce(request("mrope", ("user", noise(0, (512, 512)))))


def test_text_is_decoded_in_the_pauses_of_an_encoding_which_can_be_abandoned(models):
    source, projector = models["mrope"]["source"], models["mrope"]["projector"]
    settings = ModelSettings(source=str(source), projector=str(projector), threads=1)
    backend = open_backend(settings, find_device("cpu"))
    assert backend.inspect().weight_bytes > source.stat().st_size + projector.stat().st_size
    context = backend.activate(1 << 30)
    [tile] = context.images.prepare(ImageFile.open(CAT, "").pixels())

    def encode(in_pause):
        rows = []

        def run():
            rows.append((yield from context.images.encode(tile)))

        return [in_pause(at) for at, _ in enumerate(run())], rows[0]

    _, alone = encode(lambda at: None)
    abandoned = context.images.encode(tile)
    next(abandoned)
    abandoned.close()
    pauses, interleaved = encode(lambda at: context.decode([Chunk(0, at, [70], 1)]).argmax())
    context.close()
    backend.unload()
    assert len(pauses) > 4
    assert np.array_equal(alone, interleaved)
