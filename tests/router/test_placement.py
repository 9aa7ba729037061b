from dataclasses import replace

import pytest

from benchmarks.simulation import mixed_fleet, one_at_a_time, simulate
from layaway.router.scheduling.view import Replica
from layaway.shared.errors import FailedPrecondition, NotFound, TooLong, Unimplemented
from layaway.shared.prefix_hashes import PrefixHash, hash_prefixes, published
from layaway.v1 import worker_pb2
from tests.support.routing import Desk, costs, request, view
from tests.support.vocabulary import chat

TURN = (PrefixHash(1, 2000), PrefixHash(2, 4000), PrefixHash(3, 4040))


def next_turn(tokens=20, **fields):
    return request(tokens, prompt_tokens=1010, prefix_hashes=TURN, **fields)


def busy(worker, *tokens_left):
    work = tuple(
        worker_pb2.Work(call_id=f"other {each}", expected_tokens=each) for each in tokens_left
    )
    worker.report({"m": replace(worker.replicas["m"], work=work)}, 0)
    return worker


def holding(worker, hashes=(1, 2), session=None):
    return worker, worker_pb2.Conversation(id=7, marks=hashes, session=session, tokens=1000)


@pytest.mark.parametrize(
    ("workers", "asked", "winner"),
    [
        pytest.param(
            [view("igpu", 3), view("cpu")], request(), "cpu", id="speed, whatever the order"
        ),
        pytest.param([busy(view("a"), 100), view("b", 3)], request(), "a", id="a shared fast one"),
        pytest.param([busy(view("a"), 100), view("b")], request(), "b", id="the idle of two alike"),
        pytest.param([busy(view("a"), 900, 900), view("b", 3)], request(), "b", id="no long wait"),
        pytest.param([busy(view("a"), 5, 900), view("b", 3)], request(), "a", id="a short wait"),
        pytest.param(
            [view("a", active=False), view("b", 3)], request(8), "b", id="no load for little"
        ),
        pytest.param(
            [view("a", active=False), view("b", 3)], request(500), "a", id="a load for much"
        ),
        pytest.param(
            [busy(view("a", slots=9), *range(500, 508)), view("b", 2)],
            request(1, prompt_tokens=1000),
            "b",
            id="a long prefill spares running replies",
        ),
        pytest.param(
            [view("a"), holding(view("b", 2), (1, 9))],
            request(1, prompt_tokens=510, prefix_hashes=TURN),
            "b",
            id="a cached prefix",
        ),
        pytest.param([view("a"), view("b", 3)], request(device="b"), "b", id="a pin"),
        pytest.param(
            [view("cpu@0"), view("cpu", 3)], request(device="cpu"), "cpu", id="an exact name"
        ),
        pytest.param([view("a"), view("cpu@0", 3)], request(device="cpu"), "cpu@0", id="a kind"),
        pytest.param([view("a"), view("b", 3)], request(preferred="b"), "b", id="a preference"),
        pytest.param(
            [view("a"), view("b", 3)], request(preferred="c"), "a", id="one that can't hold"
        ),
        pytest.param(
            [view("a", context=64), view("b", 3)], request(), "b", id="room for the reply"
        ),
        pytest.param(
            [view("a", active=False, missing_bytes=1), view("b", 9)], request(), "b", id="memory"
        ),
        pytest.param(
            [view("a", capabilities=frozenset({"streaming"})), view("b", 3)],
            request(needs=frozenset({"grammar"})),
            "b",
            id="a capability",
        ),
        pytest.param([view("a"), view("b", 3)], request(lost_on={"a"}), "b", id="a new try"),
    ],
)
def test_fastest_picks(workers, asked, winner):
    assert Desk(*workers).scheduler.preview(asked).chosen.worker.name == winner


def test_an_estimate_adds_up_by_hand():
    worker = busy(view("a"), 10, 50)
    estimate = Desk(worker).scheduler.preview(request(100)).chosen
    assert estimate.wait == pytest.approx(10 * 0.012)
    assert estimate.prefill == pytest.approx(10 * 0.002)
    assert estimate.decode == pytest.approx(40 * 0.012 + 60 * 0.010)
    assert estimate.delay == pytest.approx(40 * 0.002 + estimate.prefill)


def test_a_long_context_costs_more_and_can_favour_another_worker():
    steep = replace(costs(), sequence_context=1e-5, prefill_context=1e-6)
    desk = Desk(view("steep", costs=steep), view("flat", 1.5))
    on_steep, _ = desk.scheduler.preview(request(100, prompt_tokens=4000)).options
    assert on_steep.prefill == pytest.approx(4000 * (0.002 + 2000e-6))
    assert on_steep.decode == pytest.approx(100 * (0.010 + 4050e-5))
    assert [desk.serve(request(prompt_tokens=n)) for n in (50, 4000)] == ["steep", "flat"]


def test_another_model_on_the_device_counts_as_load():
    a = view("a")
    other = Replica(2, active=True, costs=costs(3), work=[worker_pb2.Work(expected_tokens=500)])
    a.report({**a.replicas, "other": other}, 0)
    assert Desk(a, view("b", 2)).serve(request()) == "b"


@pytest.mark.parametrize(
    ("asked", "error", "words"),
    [
        (request(model="nope"), NotFound, "no model 'nope'; the models are m"),
        (request(device="tpu"), NotFound, "no device 'tpu' offers m; those that do are a, b"),
        (request(min_context=300), TooLong, "300 tokens, too many for the context of 256"),
        (request(device="a", needs=frozenset({"grammar"})), Unimplemented, "capability grammar"),
        (request(device="b"), FailedPrecondition, "memory budget of b by 2.0 MiB"),
    ],
)
def test_a_request_that_no_worker_could_run_is_refused_with_the_cause(asked, error, words):
    a = view("a", context=128, capabilities=frozenset({"streaming"}))
    b = view("b", context=256, active=False, missing_bytes=2 << 20)
    with pytest.raises(error, match=words):
        Desk(a, b).submit(asked)


def test_an_unmeasured_device_gets_one_request_and_the_rest_wait_for_its_speed():
    desk = Desk(view("known", slots=8), view("new", costs=None, active=False))
    assert [desk.submit(request(8)).placement.worker.name for _ in range(3)] == [
        "new",
        "known",
        "known",
    ]


def test_a_shared_prefix_puts_off_a_trial_only_for_a_few_requests():
    desk = Desk(holding(view("known"), (1, 9)), view("new", costs=None, active=False))
    assert [desk.serve(next_turn()) for _ in range(4)] == ["known"] * 3 + ["new"]


def test_short_requests_wake_a_faster_device_once_they_would_have_repaid_it():
    desk = Desk(view("slow", 3), view("fast", active=False))
    names = [desk.serve(request(8)) for _ in range(8)]
    assert names.index("fast") == 5


def test_a_speed_measured_at_a_bad_moment_is_measured_again():
    desk = Desk(view("a"), view("maligned", 1.3), view("slow", 3))
    names = [desk.serve(request()) for _ in range(200)]
    assert 1 <= names.count("maligned") <= 10
    assert "slow" not in names


def test_a_conversation_stays_with_its_cache_unless_the_gain_is_clear():
    home = holding(view("home", 1.15))
    desk = Desk(view("other"), view("new", costs=None), home)
    assert {desk.serve(next_turn(2000)) for _ in range(50)} == {"home"}


@pytest.mark.parametrize(
    ("task", "key", "winner"), [("Fix it", "k", "b"), ("Fix it", "", "a"), ("Name it", "k", "a")]
)
def test_a_prompt_cache_key_finds_its_own_conversation_after_an_edit(task, key, winner):
    def hashes(task, output, key):
        turns = [("system", "s" * 30_000), ("user", task), ("assistant", ""), ("tool", output)]
        messages = [{"role": role, "content": content} for role, content in turns]
        return tuple(hash_prefixes(chat(messages=messages, prompt_cache_key=key), ""))

    desk = Desk(
        holding(view("a"), published(hashes("Fix it", "x" * 30_000, "other"))),
        holding(view("b", 1.1), published(hashes("Fix it", "y" * 30_000, "k"))),
    )
    pruned = request(prompt_tokens=7600, prefix_hashes=hashes(task, "(pruned)", key))
    assert desk.serve(pruned) == winner


def test_an_older_turn_doesnt_draw_a_conversation_back():
    turns = (PrefixHash(1, 4000), PrefixHash(2, 4040), PrefixHash(3, 4080))
    desk = Desk(holding(view("a"), (1,)), holding(view("b", 1.15), (1, 2)))
    assert desk.serve(request(500, prompt_tokens=1020, prefix_hashes=turns)) == "b"


def test_a_worker_that_lost_a_request_isnt_thought_to_have_its_prompt():
    desk, lost = Desk(view("a"), view("b", 2)), next_turn()
    lost.lost_on.add(desk.submit(lost).placement.worker.name)
    assert desk.index.lookup(next_turn())
    desk.release(lost)
    assert not desk.index.lookup(next_turn())


def test_a_session_finds_a_state_that_has_no_hashes():
    desk = Desk(view("a", fingerprint="other"), holding(view("b", 2), hashes=(), session=5))
    assert desk.serve(next_turn(session=5)) == "b"


@pytest.mark.parametrize(("fingerprint", "moves"), [("f", True), ("other weights", False)])
def test_state_moves_when_that_beats_waiting_and_the_weights_match(fingerprint, moves):
    home = holding(busy(view("home"), 100, 100))
    chosen = Desk(home, view("b", fingerprint=fingerprint)).scheduler.preview(next_turn()).chosen
    assert chosen.worker.name == ("b" if moves else "home")
    assert (chosen.transfer is not None) == moves


@pytest.mark.parametrize(("size", "moves"), [(10**6, True), (10**9, False)])
def test_a_states_checkpoints_count_in_the_cost_of_moving_it(size, moves):
    home, conversation = holding(view("home"))
    conversation.bytes = size
    options = Desk((home, conversation), view("b")).scheduler.preview(next_turn()).options
    assert any(each.transfer for each in options) == moves


def test_requests_sent_together_follow_their_prefix_before_any_report():
    desk = Desk(view("a", slots=8), view("b", slots=8))
    first = desk.submit(request(1, prompt_tokens=1000, prefix_hashes=TURN[:2]))
    estimates = desk.scheduler.preview(next_turn()).options
    assert {each.worker: each.cached_tokens for each in estimates}[first.placement.worker] == 1000


def test_a_lagging_report_of_our_own_finished_work_is_not_load():
    worker = view("a")
    desk = Desk(worker)
    desk.serve(request(id="other 100"))
    assert busy(worker, 100, 200).in_flight == 1


def test_a_worker_that_reports_only_the_callers_id_does_not_count_our_request_twice():
    worker = view("a")
    Desk(worker).submit(request(callers_id="theirs"))
    work = [worker_pb2.Work(request_id="theirs")]
    worker.report({"m": replace(worker.replicas["m"], work=work)}, 0)
    assert worker.in_flight == 1


def test_a_conversation_is_found_in_a_fleet_too_large_to_scan():
    workers = [view(str(number)) for number in range(200)]
    workers[137] = holding(workers[137])
    desk = Desk(*workers)
    assert {desk.serve(next_turn()) for _ in range(20)} == {"137"}


def test_the_simple_policies_ignore_speed():
    desk = Desk(view("a"), view("b", 9), policy="round-robin")
    assert [desk.serve(request()) for _ in range(4)] == ["a", "b", "a", "b"]
    desk = Desk(busy(view("a"), 1), view("b", 9), policy="least-loaded")
    assert desk.serve(request()) == "b"


def test_in_simulation_fastest_beats_the_other_policies():
    mean = {
        policy: simulate(policy, [1, 3], 0.6 * one_at_a_time(1), 1000).mean
        for policy in ("fastest", "fill-first", "least-loaded", "round-robin")
    }
    assert mean["fill-first"] >= mean["fastest"]
    assert mean["least-loaded"] >= 1.3 * mean["fastest"]
    assert mean["round-robin"] >= 1.8 * mean["fastest"]


def test_in_simulation_routers_that_share_workers_do_not_herd():
    arguments = ("fastest", mixed_fleet(200), 24 * one_at_a_time(1), 400)
    one, three = (simulate(*arguments, routers=count, burst=20) for count in (1, 3))
    assert three.mean <= 1.1 * one.mean
