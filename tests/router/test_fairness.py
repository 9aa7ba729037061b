"""Shares, on a virtual clock."""

from itertools import product
from random import Random

import pytest

from layaway.router.scheduling.cost_model import CacheHit
from layaway.router.scheduling.share import Share, read_share
from layaway.shared.errors import Overloaded
from tests.support.contention import PREFILL_STEP, STEP, Contention
from tests.support.routing import Desk, request, view

SEEDS = 3
BATCH, PERSON = Share("batch"), Share("person")
FLEX = Share("batch", background=True)
SHORT, LONG, ENDLESS = (5, 20), (100, 300), (10**6, 10**6)


@pytest.mark.parametrize("routers", [1, 2])
@pytest.mark.parametrize("seed", range(SEEDS))
def test_busy_keys_are_served_by_their_weights(seed, routers):
    """Whatever the lengths of their replies, and whichever router each uses."""
    random = Random(seed)
    fleet = Contention(*random.choice([(1, 2), (1, 4), (2, 2)]), routers, seed)
    shares = [Share(name, random.choice([1, 2, 3, 4])) for name in "abc"]
    for number, share in enumerate(shares):
        lengths = random.choice([SHORT, LONG, ENDLESS])
        fleet.keep_busy(share, 5, lengths, router=number % routers)
    fleet.run(5)
    written = fleet.measure(100)
    total = sum(share.weight for share in shares)
    for share in shares:
        assert written[share] / written.total() == pytest.approx(share.weight / total, rel=0.1)


def test_weights_hold_when_every_key_uses_both_routers():
    """The worker's own queue is then long, and replies are paused most often."""
    fleet = Contention(routers=2)
    lengths = {Share("a", 1): (40, 80), Share("b", 2): (2, 8), Share("c", 4): (8, 40)}
    for share, router in product(lengths, range(2)):
        fleet.keep_busy(share, 5, lengths[share], router=router)
    fleet.run(3)
    written = fleet.measure(60)
    for share in lengths:
        assert written[share] / written.total() == pytest.approx(share.weight / 7, rel=0.1)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_nothing_starves_and_no_slot_stands_idle(seed):
    random = Random(seed)
    slots = 4
    fleet = Contention(slots=slots, routers=2, seed=seed)
    shares = [Share(name, random.choice([1, 2]), random.random() < 0.5) for name in "abcde"]
    for share in shares:
        fleet.keep_busy(share, 5, random.choice([SHORT, LONG]), router=random.randrange(2))
    written = fleet.measure(100)
    assert set(written) == set(shares)
    assert written.total() > 0.95 * slots * 100 / STEP


@pytest.mark.parametrize("slots", [1, 4])
@pytest.mark.parametrize("heavy", [BATCH, Share("batch", 10), FLEX])
def test_a_quiet_key_gets_a_slot_at_once(heavy, slots):
    fleet = Contention(slots=slots)
    fleet.keep_busy(heavy, 8, LONG)
    for _ in range(3):
        fleet.run(15)
        question = fleet.send(PERSON, 4)
        fleet.run(1)
        assert question.first_token_seconds < 2.5 * STEP


@pytest.mark.parametrize("batch_routers", [[0], [1], [0, 1]])
def test_a_quiet_key_gets_a_slot_that_another_router_had_filled(batch_routers):
    fleet = Contention(routers=2)
    for router in batch_routers:
        fleet.keep_busy(BATCH, 8, ENDLESS, router=router)
    fleet.run(10)
    question = fleet.send(PERSON, 10)
    fleet.run(1)
    assert question.first_token_seconds < 3.5 * STEP
    assert fleet.pauses <= 3


def test_a_quiet_key_does_not_wait_for_long_prompts():
    fleet = Contention()
    fleet.keep_busy(BATCH, 8, SHORT, prompt=50_000)
    fleet.run(5)
    fleet.send(PERSON, 10, prompt=50)
    fleet.run(2 * STEP)
    assert fleet.prefilled[PERSON] == 50


def test_a_key_pays_for_its_prompts():
    fleet = Contention()
    fleet.keep_busy(BATCH, 8, SHORT, prompt=3000)
    fleet.keep_busy(PERSON, 8, SHORT)
    fleet.run(100)
    steps_on_prompts = fleet.prefilled[BATCH] / PREFILL_STEP
    batch = steps_on_prompts + fleet.written[BATCH] / 4
    assert batch == pytest.approx(fleet.written[PERSON] / 4, rel=0.15)


def test_having_had_the_server_alone_is_not_held_against_a_key():
    fleet = Contention()
    fleet.keep_busy(PERSON, 4, SHORT)
    fleet.keep_busy(FLEX, 4, SHORT)
    fleet.run(100)
    fleet.keep_busy(BATCH, 10, SHORT)
    written = fleet.measure(10)
    assert written[PERSON] == pytest.approx(written[BATCH], rel=0.25)


def test_background_work_gets_what_is_left_and_a_little_more():
    fleet = Contention()
    fleet.keep_busy(FLEX, 10, LONG)
    fleet.keep_busy(BATCH, 3, SHORT)
    written = fleet.measure(60)
    assert written[FLEX] / written.total() == pytest.approx(0.25, abs=0.02)
    fleet.keep_busy(BATCH, 10, SHORT)
    written = fleet.measure(60)
    assert 0.02 < written[FLEX] / written.total() < 0.06


def test_one_key_never_pauses_itself_and_equals_do_not_thrash():
    fleet = Contention()
    fleet.keep_busy(BATCH, 10, LONG)
    fleet.run(60)
    assert fleet.pauses == 0
    fleet.keep_busy(PERSON, 10, LONG)
    fleet.run(60)
    assert 2 <= fleet.pauses <= 6


def test_one_key_cannot_fill_the_queue_against_another():
    desk = Desk(view("a", slots=2), max_queue=4)
    batch = [desk.submit(request(share=BATCH)) for _ in range(6)]
    questions = [desk.submit(request(share=PERSON)) for _ in range(2)]
    assert [type(each.error) for each in batch[-3:]] == [type(None), Overloaded, Overloaded]
    for share in (BATCH, PERSON):
        with pytest.raises(Overloaded):
            desk.submit(request(share=share))
    desk.release(batch[0])
    assert questions[0].placement


def test_a_key_never_holds_more_than_its_max_slots():
    desk = Desk(view("a", slots=4))
    limited = [desk.submit(request(share=BATCH, max_slots=2)) for _ in range(3)]
    assert [bool(each.placement) for each in limited] == [True, True, False]
    assert desk.submit(request(share=PERSON)).placement
    desk.release(limited[0])
    assert limited[2].placement


def test_a_caller_that_says_where_its_kv_is_still_pays_for_its_prompt():
    desk = Desk(worker := view("a"))
    resumed = request(prompt_tokens=500, kept=CacheHit(worker, 500, continues=True))
    desk.scheduler._lookup = lambda request: {worker: request.kept}
    assert desk.submit(resumed).placement.chosen.cached_tokens == 500
    assert resumed.first_cached_tokens == 0


def test_a_share_is_read_back_from_its_label():
    assert read_share(Share("ab12", 0.25, True).label) == Share("ab12", 0.25, True)
    assert {read_share(label) for label in ("", "a/0/", "a/nan/", "a/b/c/d")} == {None}
