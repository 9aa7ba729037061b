"""When a running reply moves, on the scheduler alone and in the simulation."""

from dataclasses import replace
from random import Random

import pytest

from benchmarks.arrivals import LOAD, bursts
from benchmarks.simulation import mixed_fleet, one_at_a_time, replay, simulate
from layaway.router.scheduling.moves import Mover
from layaway.router.scheduling.share import Share
from layaway.router.scheduling.view import StepCosts
from layaway.v1 import worker_pb2
from tests.support.routing import Desk, request, view

READS_FAST = StepCosts(0.05, 0.002, 0.0001, state_token_bytes=1000)
WRITES_FAST = StepCosts(0.005, 0.002, 0.002, state_token_bytes=1000)


def pausable(name, slowness=1.0, **replica):
    return view(name, slowness, **{"pausable": True} | replica)


def busy(worker, *tokens_left):
    work = [worker_pb2.Work(call_id="other", expected_tokens=each) for each in tokens_left]
    worker.report({"m": replace(worker.replicas["m"], work=work)}, 0)
    return worker


class Running:
    """A reply that began on `source` before the `others` joined."""

    def __init__(self, source, *others, tokens=200, **fields):
        self.desk = Desk(source)
        self.mover = Mover(self.desk.workers, lambda: self.desk.now, Random(0))
        self.reply = self.start(tokens, **fields)
        self.desk.workers += others

    def start(self, tokens, written=16, **fields):
        reply = self.desk.submit(request(tokens, interruptible=True, **fields))
        reply.generated_tokens, reply.on_interrupt = written, lambda: None
        return reply

    def destination(self):
        self.mover.review()
        return self.reply.destination and self.reply.destination.worker.name

    def arrive(self):
        assert self.mover.confirm(self.reply, copied=True)
        self.reply.moves += 1
        self.desk.release(self.reply)
        self.desk.submit(self.reply).generated_tokens = 1


@pytest.mark.parametrize(
    ("target", "fields", "moves"),
    [
        pytest.param(pausable("b"), {}, True, id="a faster worker"),
        pytest.param(busy(pausable("b"), 200), {}, True, id="one that it would share"),
        pytest.param(pausable("b", 2.7), {}, False, id="a little faster"),
        pytest.param(pausable("b"), {"tokens": 8}, False, id="nearly done"),
        pytest.param(pausable("b"), {"max_tokens": 20}, False, id="near its limit"),
        pytest.param(pausable("b"), {"written": 3}, False, id="it may yet be short"),
        pytest.param(pausable("b"), {"prompt_tokens": 10**6}, False, id="too much to copy"),
        pytest.param(busy(pausable("b"), 9, 9), {}, False, id="no free slot"),
        pytest.param(busy(pausable("b", slots=9), *[200] * 7), {}, False, id="others' delay"),
        pytest.param(pausable("b", active=False), {}, True, id="worth a load"),
        pytest.param(pausable("b", active=False), {"tokens": 45}, False, id="not worth one"),
        pytest.param(pausable("b"), {"device": "a"}, False, id="pinned"),
        pytest.param(pausable("b"), {"preferred": "a"}, False, id="a rule's device"),
        pytest.param(pausable("b", fingerprint="g"), {}, False, id="other weights"),
        pytest.param(pausable("b", context=1024), {}, False, id="a shorter context"),
        pytest.param(pausable("b", context=1024), {"max_tokens": 200}, True, id="long enough"),
        pytest.param(view("b"), {}, False, id="it takes no paused replies"),
        pytest.param(pausable("b", capabilities=frozenset({"streaming"})), {}, False, id="no KV"),
    ],
)
def test_a_reply_moves_only_where_it_clearly_gains(target, fields, moves):
    running = Running(pausable("a", 3, context=4096), target, **fields)
    assert running.destination() == ("b" if moves else None)


def test_a_reply_that_outruns_its_estimate_moves_after_all():
    running = Running(pausable("a", 3), pausable("b"), tokens=8)
    assert not running.destination()
    running.reply.generated_tokens = 60
    assert running.destination() == "b"


def test_a_move_holds_its_slot_until_it_arrives_or_is_abandoned():
    running = Running(pausable("a", 3), target := pausable("b", slots=1))
    assert running.destination() == "b"
    waiting = running.desk.submit(request(device="b"))
    assert not waiting.placement
    running.mover.abandon(running.reply)
    running.desk.scheduler.advance()
    assert waiting.placement.worker is target


def test_a_move_that_keeps_failing_is_tried_less_and_less_often():
    running, tries = Running(pausable("a", 3), pausable("b")), []
    for running.desk.now in range(20):
        if running.destination():
            tries.append(running.desk.now)
            running.mover.abandon(running.reply)
            running.reply.interruption = None
    assert tries == [0, 1, 3, 7, 15]


def test_a_move_lets_its_key_hold_no_more_slots_and_frees_one_for_others():
    running = Running(source := pausable("a", 3, slots=1), pausable("b"), max_slots=1)
    assert running.destination() == "b"
    same_key = running.desk.submit(request(max_slots=1))
    other_key = running.desk.submit(request(device="a", share=Share("other")))
    running.arrive()
    assert not same_key.placement
    assert other_key.placement.worker is source


def test_a_reply_goes_back_to_the_queue_if_its_destination_is_lost_at_the_last_moment():
    running = Running(pausable("a", 3), target := pausable("b"))
    assert running.destination() == "b"
    target.unavailable = "it is down"
    running.desk.release(running.reply)
    assert running.desk.submit(running.reply).placement.worker.name == "a"
    assert not target.arriving


def test_a_move_is_called_off_when_another_router_fills_the_destination():
    running = Running(pausable("a", 3), target := pausable("b"))
    assert running.destination() == "b"
    busy(target, 100, 100)
    assert not running.mover.confirm(running.reply, copied=True)


def test_speeds_that_keep_swapping_do_not_make_a_reply_bounce_for_ever():
    workers = [pausable("a", 2), pausable("b")]
    running = Running(*workers, tokens=10**5)
    for _ in range(50):
        if running.destination():
            running.arrive()
        running.desk.now += 5
        workers[0].replicas, workers[1].replicas = workers[1].replicas, workers[0].replicas
    assert 1 <= running.reply.moves <= 3


@pytest.mark.parametrize(
    ("prompt", "tokens", "bandwidth", "first", "then"),
    [
        (2000, 200, 100e6, "reads", "writes"),
        (2000, 2, 100e6, "reads", None),
        (20, 200, 100e6, "writes", None),
        (2000, 200, 100e3, "writes", None),
    ],
)
def test_prefill_and_decode_are_split_when_it_pays(prompt, tokens, bandwidth, first, then):
    reads, writes = pausable("reads", costs=READS_FAST), pausable("writes", costs=WRITES_FAST)
    writes.bandwidth_from["reads"] = bandwidth
    running = Running(reads)
    running.desk.release(running.reply)
    running.desk.workers.append(writes)
    running.reply = running.start(tokens, written=1, prompt_tokens=prompt)
    chosen = running.reply.placement.chosen
    assert (chosen.worker.name, chosen.then_on and chosen.then_on.name) == (first, then)
    assert running.destination() == then


def test_no_long_prompt_goes_to_the_worker_that_others_are_to_decode_on():
    reads = pausable("reads", costs=replace(READS_FAST, prefill_token=0.0004), slots=4)
    desk = Desk(reads, pausable("writes", costs=WRITES_FAST, slots=4))
    replies = [desk.submit(request(80, prompt_tokens=1000, interruptible=True)) for _ in range(4)]
    assert [each.placement.worker.name for each in replies] == ["reads"] * 4


def test_in_simulation_moves_shorten_the_tail_of_bursts():
    def p95(policy, **options):
        runs = ((seed, bursts(seed, LOAD * one_at_a_time(1))) for seed in range(10))
        options["knows_lengths"] = False
        return sum(replay(policy, [1, 3], it, seed=seed, **options).p95 for seed, it in runs)

    ours = p95("fastest")
    assert p95("fastest", moves=False) > ours
    assert p95("fill-first") > 1.3 * ours


def test_in_simulation_three_routers_and_200_workers_do_not_thrash():
    arguments = ("fastest", mixed_fleet(200), 48 * one_at_a_time(1), 300)
    options = {"routers": 3, "burst": 60, "knows_lengths": False}
    moving, still = (simulate(*arguments, **options, moves=it) for it in (True, False))
    assert moving.mean < still.mean
    assert 0 < moving.moves < 0.5
    assert moving.most_moves <= 3
    assert moving.returns <= 3
