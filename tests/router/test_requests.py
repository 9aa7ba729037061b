"""One router in front of two unlike workers."""

import threading

import grpc
import pytest

from layaway.v1 import generation_pb2 as pb
from layaway.v1 import router_pb2, worker_pb2
from tests.support.calls import greedy, refused, reply, restore, save
from tests.support.routing import fleet, status, streamed, summary, until_token, wait_idle, worker
from tests.support.scripted import scripted
from tests.support.stack import Process, free_ports, wait_until

STORY = "Once upon a time there was a very long story. " * 20


@pytest.fixture(scope="module")
def router(tmp_path_factory):
    folder = tmp_path_factory.mktemp("requests")
    on_both = {
        "twin": scripted("twin", slots=1, step_seconds=0.002, token_seconds=0.0002),
        "big": scripted("big", token_bytes=50_000),
        "base": scripted("base", has_template=False),
        "reader": scripted("reader", ctx=20_000, token_seconds=0.001),
        "one": scripted("one", slots=1, step_seconds=0.002),
    }
    slow = {
        "m": scripted(step_seconds=0.02),
        "sized": scripted("sized", ctx=256),
        "fussy": scripted("fussy", refuses_device="the driver is too old"),
        "plain": scripted("plain", lacks=["grammar", "raw_completion"]),
    }
    fast = {
        "m": scripted(step_seconds=0.002),
        "sized": scripted("sized", ctx=512, step_seconds=0.01),
        "fussy": scripted("fussy"),
        "plain": scripted("plain", step_seconds=0.01),
    }
    workers = [worker(folder, "slow", slow | on_both), worker(folder, "fast", fast | on_both)]
    with fleet(folder, workers, max_queue=3) as router:
        router.workers = workers
        # Until a worker has written a few dozen tokens, one late step makes it look slow.
        for each in workers:
            reply(each.stub, model="twin", max_tokens=50, speculation=False)
        yield router
        wait_idle(router)


def next_turn(request, result, content="And then?"):
    following = pb.GenerateRequest()
    following.CopyFrom(request)
    following.device = ""
    following.messages.add(role="assistant", content=result.text)
    following.messages.add(role="user", content=content)
    return following


def activate(router, model):
    for name in ("slow", "fast"):
        router.stub.Activate(router_pb2.WorkerModelRequest(worker=name, model=model))


def test_the_faster_worker_is_found_and_each_candidate_has_its_prediction(router):
    replies = [streamed(router, greedy(f"Question {n}", max_tokens=30)) for n in range(5)]
    assert [each.result.worker for each in replies] == ["slow", "fast", "fast", "fast", "fast"]
    last = replies[-1]
    assert last.events[0].HasField("route")
    assert last.text == last.result.text and len(last.ids) == 30
    chosen, other = last.routes[0].candidates
    assert (chosen.worker, other.worker) == ("fast", "slow")
    assert 0 < chosen.finish_seconds < other.finish_seconds

    decision = status(router).decisions[0]
    assert (decision.outcome, decision.completion_tokens) == ("ok", 30)
    assert "Question" not in str(status(router)) + router.log


def test_requests_that_share_a_callers_id_each_count_their_own_prefill(router):
    def send(content, **fields):
        request = greedy(content, model="reader", device="slow", **fields)
        return router.stub.Generate(request, metadata=[("x-request-id", "twice")])

    def work():
        models = summary(router, "slow").models
        return next(each for each in models if each.name == "reader").work

    long = send("x" * 16_000)
    wait_until(work)
    short = send("Hi", max_tokens=10_000, ignore_eos=True)
    wait_until(lambda: len(work()) == 2)
    route = router.stub.Route(greedy(model="reader", device="slow")).route
    long.cancel()
    short.cancel()
    # The long prompt is 4,000 tokens by the router's estimate, at a millisecond each.
    assert route.candidates[0].in_flight == 2
    assert route.candidates[0].wait_seconds > 2
    assert not any(each.request_id or each.call_id for each in work())
    wait_idle(router)


def test_messages_to_a_model_with_no_template_are_refused_by_one_worker_alone(router):
    with refused("FAILED_PRECONDITION", "no chat template"):
        reply(router.stub, model="base")
    assert [each.route.model for each in status(router).decisions].count("base") == 1


def test_token_ids_go_straight_to_a_worker_that_takes_raw_prompts(router):
    activate(router, "plain")
    request = pb.GenerateRequest(model="plain", token_ids=[65], params={"max_tokens": 2})
    (route,) = streamed(router, request).routes
    assert route.worker == "fast"
    assert "lacks the capability raw_completion" in route.candidates[1].excluded


def test_route_shows_a_decision_and_runs_nothing(router):
    before = router.metric("layaway_router_decisions_total")
    route = router.stub.Route(greedy(device="slow")).route
    assert (route.worker, route.model, route.policy) == ("slow", "m", "fastest")
    assert route.candidates[1].excluded == "the request names another device"
    assert router.metric("layaway_router_decisions_total") == before


def test_the_seed_is_fixed_by_the_router_and_zero_is_a_seed(router):
    first = reply(router.stub, temperature=40)
    assert reply(router.stub, temperature=40, seed=first.seed).text == first.text
    assert reply(router.stub, seed=0).seed == 0


@pytest.mark.parametrize(
    ("fields", "code", "words"),
    [
        ({"model": "nope"}, "NOT_FOUND", ["'nope'", "m, sized"]),
        ({"device": "tpu"}, "NOT_FOUND", ["'tpu'", "slow, fast"]),
        ({"temperature": float("nan")}, "INVALID_ARGUMENT", ["temperature"]),
        ({"messages": []}, "INVALID_ARGUMENT", ["exactly one"]),
        ({"model": "sized", "prompt": "z" * 600}, "INVALID_ARGUMENT", [600, 512]),
        ({"model": "fussy", "device": "slow"}, "FAILED_PRECONDITION", ["driver is too old"]),
        (
            {"model": "plain", "device": "slow", "constraint": {"regex": "a"}},
            "UNIMPLEMENTED",
            ["grammar"],
        ),
    ],
)
def test_a_bad_request_gets_a_clear_error_and_costs_no_worker(router, fields, code, words):
    with refused(code, *words):
        reply(router.stub, **fields)
    assert {each.health for each in status(router).workers} == {router_pb2.WORKER_HEALTH_READY}
    assert status(router).in_flight == 0


def test_a_long_prompt_goes_to_the_context_that_fits(router):
    activate(router, "sized")
    done = streamed(router, greedy(model="sized", prompt="z" * 300))
    assert [route.worker for route in done.routes] == ["slow", "fast"]
    assert done.result.usage.prompt_tokens == 300


def test_a_request_goes_only_where_its_needs_are_met(router):
    activate(router, "plain")
    assert reply(router.stub, model="plain").worker == "slow"
    done = streamed(router, greedy(model="plain", constraint={"regex": "yes"}))
    assert ([route.worker for route in done.routes], done.text) == (["fast"], "yes")


def test_after_a_failed_activation_requests_go_elsewhere(router):
    assert reply(router.stub, model="fussy").worker == "fast"
    done = streamed(router, greedy("Another", model="fussy"))
    assert [route.worker for route in done.routes] == ["fast"]
    assert "failed to activate" in done.routes[0].candidates[1].excluded


@pytest.mark.parametrize("home", ["slow", "fast"])
@pytest.mark.parametrize("session", ["", "chat"])
def test_a_conversation_stays_with_its_cache(router, home, session):
    activate(router, "twin")
    request = greedy(f"{home} {session} {STORY}", model="twin", device=home, session=session)
    result = router.stub.GenerateOnce(request).result
    for _ in range(3):
        request, before = next_turn(request, result), result.usage.prompt_tokens
        result = router.stub.GenerateOnce(request).result
        assert result.worker == home
        assert result.usage.reused_tokens >= before


def test_a_conversation_moves_rather_than_wait_and_its_session_follows(router):
    activate(router, "twin")
    request = greedy("Moving. " + STORY, model="twin", device="slow", session="mover")
    first = router.stub.GenerateOnce(request).result
    hog = router.stub.Generate(
        greedy(model="twin", device="slow", max_tokens=1900, ignore_eos=True)
    )
    until_token(hog)
    following = next_turn(request, first)
    wait_until(lambda: router.stub.Route(following).route.moved_from)
    moved = router.stub.GenerateOnce(following)
    hog.cancel()
    assert (moved.route.moved_from, moved.result.worker) == ("slow", "fast")
    assert moved.result.usage.reused_tokens >= first.usage.prompt_tokens
    assert router.metric("layaway_router_migrations_total", cause="faster") >= 1

    restored = restore(router.stub, "twin", save(router.stub, "twin", "mover"), session="copy")
    assert restored.tokens >= moved.result.usage.prompt_tokens


def test_a_large_state_is_saved_cleared_and_restored_through_a_default_client(router):
    request = greedy(STORY, model="big", session="large")
    first = router.stub.GenerateOnce(request).result
    state = save(router.stub, "big", "large")
    assert len(state) > 32 << 20
    assert router.stub.ClearState(pb.ClearStateRequest(session="large")).cleared == 1
    with refused("NOT_FOUND", "large"):
        save(router.stub, "big", "large")

    for damaged in (b"", state[:-5], b"junk" + state[4:]):
        with refused("INVALID_ARGUMENT"):
            restore(router.stub, "big", damaged, session="large")
    other = "slow" if first.worker == "fast" else "fast"
    restored = restore(router.stub, "big", state, session="large", device=other)
    assert (restored.worker, restored.rebuilt) == (other, False)
    following = router.stub.GenerateOnce(next_turn(request, first)).result
    assert following.usage.reused_tokens >= first.usage.prompt_tokens


def test_a_cleared_session_no_longer_counts_as_cached(router):
    request = greedy("Cleared. " + STORY, model="twin", session="gone", cache_salt="gone")
    following = next_turn(request, router.stub.GenerateOnce(request).result)
    assert any(each.cached_tokens for each in router.stub.Route(following).route.candidates)
    router.stub.ClearState(pb.ClearStateRequest(session="gone"))
    assert not any(each.cached_tokens for each in router.stub.Route(following).route.candidates)


def test_a_state_that_is_refused_is_answered_while_its_upload_is_still_open(router):
    answered = threading.Event()

    def parts():
        yield from [pb.RestoreStateRequest(model="big", data=b"junk" * 100)] * 2
        answered.wait()

    try:
        with refused("INVALID_ARGUMENT"):
            router.stub.RestoreState(parts(), timeout=60)
    finally:
        answered.set()


def test_a_batch_shares_its_prefix_and_a_bad_member_fails_alone(router):
    members = [greedy(f"Batch. {STORY}{n}", model="twin", device="fast") for n in range(3)]
    members.insert(1, greedy(model="nope"))
    items = router.stub.GenerateBatch(pb.GenerateBatchRequest(requests=members)).items
    assert items[1].error.code == grpc.StatusCode.NOT_FOUND.value[0]
    reused = sorted(
        item.reply.result.usage.reused_tokens for item in items if item.HasField("reply")
    )
    assert reused[0] < 100 < 700 < reused[1]


def test_tokens_logprobs_and_embeddings_are_relayed(router):
    stub = router.stub
    ids = stub.Tokenize(pb.TokenizeRequest(text="héllo")).ids
    assert stub.Detokenize(pb.DetokenizeRequest(ids=ids)).text == "héllo"
    assert (
        "Hi<|im_end|>"
        in stub.ApplyTemplate(pb.ApplyTemplateRequest(messages=greedy().messages)).prompt
    )
    scored = stub.EvaluateLogprobs(pb.EvaluateLogprobsRequest(token_ids=ids, device="slow"))
    assert len(scored.logprobs) == len(ids) - 1
    embedded = stub.Embed(pb.EmbedRequest(inputs=[{"text": "a"}, {"text": "b"}]))
    assert (len(embedded.embeddings), embedded.model) == (2, "m")
    assert len(stub.GenerateOnce(greedy(logprobs=True)).logprobs) == 12
    models = {each.name: each for each in stub.ListModels(router_pb2.ListModelsRequest()).models}
    assert (models["sized"].context, models["sized"].workers) == (512, ["slow", "fast"])


def test_an_operator_drives_a_model_through_its_states(router):
    stub, request = router.stub, router_pb2.WorkerModelRequest(worker="fast", model="big")
    states = [
        call(request).state for call in (stub.Unload, stub.Load, stub.Activate, stub.Deactivate)
    ]
    assert [worker_pb2.ModelState.Name(each)[12:] for each in states] == [
        "COLD",
        "WARM",
        "ACTIVE",
        "WARM",
    ]
    with refused("INVALID_ARGUMENT", "slow, fast"):
        stub.Load(router_pb2.WorkerModelRequest(model="big"))
    with refused("NOT_FOUND", "'nope'"):
        stub.Load(router_pb2.WorkerModelRequest(worker="nope"))


def test_short_requests_overtake_and_overload_is_refused_with_a_hint(router):
    def ask(tokens):
        request = greedy(model="one", device="fast", max_tokens=tokens, ignore_eos=True)
        return router.stub.Generate(request)

    hog = ask(2000)
    until_token(hog)
    waiting = []
    for tokens in (300, 2, 100):
        waiting.append(ask(tokens))
        wait_until(lambda: status(router).waiting == len(waiting))
    with pytest.raises(grpc.RpcError) as refusal:
        list(ask(1))
    assert refusal.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert int(dict(refusal.value.trailing_metadata())["grpc-retry-pushback-ms"]) > 0
    hog.cancel()
    for stream in waiting:
        list(stream)
    assert [each.completion_tokens for each in status(router).decisions[:3]] == [300, 100, 2]


def test_a_hundred_cancels_at_every_stage_leave_nothing_in_flight(router):
    for number in range(100):
        stream = router.stub.Generate(greedy(str(number), max_tokens=2000))
        for _ in range(number % 3):
            next(stream)
        stream.cancel()
    with refused("DEADLINE_EXCEEDED"):
        list(router.stub.Generate(greedy(max_tokens=2000), timeout=0.1))
    wait_idle(router)
    assert router.metric("layaway_router_in_flight_requests") == 0
    assert router.metric("layaway_router_requests_total", outcome="cancelled") >= 66


def test_a_client_that_stops_reading_holds_no_slot(router):
    options = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    with grpc.insecure_channel(router.address, options) as channel:
        request = greedy(model="one", device="fast", max_tokens=300, top_logprobs=20, logprobs=True)
        stalled = type(router.stub)(channel).Generate(request)
        until_token(stalled)
        assert reply(router.stub, model="one", device="fast").usage.completion_tokens == 12
        assert list(stalled)[-1].result.usage.completion_tokens == 300


def test_a_second_router_sees_the_first_ones_work_and_caches(router, tmp_path):
    addresses = [each.address for each in router.workers]
    activate(router, "twin")
    request = greedy("Shared. " + STORY, model="twin", device="slow")
    first = router.stub.GenerateOnce(request).result
    with Process(tmp_path, "router", worker=addresses) as second:
        assert second.stub.GenerateOnce(next_turn(request, first)).result.worker == "slow"
        hog = router.stub.Generate(
            greedy(model="twin", device="fast", max_tokens=1900, ignore_eos=True)
        )
        until_token(hog)
        wait_until(lambda: any(model.work for model in summary(second, "fast").models))
        route = second.stub.Route(greedy(model="twin")).route
        hog.cancel()
    assert [(each.worker, each.in_flight) for each in route.candidates] == [
        ("slow", 0),
        ("fast", 1),
    ]


def test_an_operator_drains_a_worker_and_puts_it_back(router):
    request = greedy("Drained. " + STORY, model="twin", device="slow")
    first = router.stub.GenerateOnce(request).result
    assert router.stub.Drain(router_pb2.DrainRequest(worker="slow")).moved_conversations >= 1
    following = router.stub.GenerateOnce(next_turn(request, first))
    assert (following.result.worker, following.route.moved_from) == ("fast", "")
    assert following.result.usage.reused_tokens >= first.usage.prompt_tokens
    assert following.route.candidates[1].excluded == "it is draining"
    router.stub.Drain(router_pb2.DrainRequest(worker="slow", undo=True))
    assert reply(router.stub, device="slow").worker == "slow"


def test_a_router_with_no_worker_yet_says_so_and_serves_once_one_starts(tmp_path):
    late = worker(tmp_path, "late", {"m": scripted()}, ports=free_ports(2))
    with Process(tmp_path, "router", worker=[late.address], worker_wait=0.2) as router:
        with refused("UNAVAILABLE", "no worker has answered", late.address):
            reply(router.stub)
        with late:
            wait_until(lambda: status(router).workers[0].name == "late")
            assert reply(router.stub).worker == "late"
        with refused("UNAVAILABLE", "no worker for m is up", "late"):
            reply(router.stub)
