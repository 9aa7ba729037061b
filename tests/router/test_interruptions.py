"""A reply that is paused or moved equals one that was left alone."""

import asyncio
import json
import signal
from contextlib import ExitStack, aclosing, asynccontextmanager, suppress
from itertools import pairwise
from random import Random

import pytest

from layaway.router.kv import planned
from layaway.router.kv.transfer import transfer
from layaway.router.requests import interruptions
from layaway.router.requests.timeline import DECODE, Timeline
from layaway.router.scheduling import moves
from layaway.router.server import Router
from layaway.shared.errors import Unavailable
from layaway.shared.runtime.auth import Caller
from layaway.shared.settings import Settings
from layaway.v1 import generation_pb2 as pb
from layaway.v1 import router_pb2, worker_pb2
from tests.support.calls import greedy, named, refused
from tests.support.holds import held
from tests.support.routing import Streamed, until_token, worker
from tests.support.scripted import scripted
from tests.support.stack import wait_until
from tests.support.vocabulary import HERMES

CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Paris, in France"}}\n</tool_call>'
WEATHER = pb.Tool(
    name="weather",
    parameters=json.dumps({"type": "object", "properties": {"city": {"type": "string"}}}),
)
NUMBERS = "[1, 22, 333, 4444, 55555, 666666, 7777777, 88888888, 999999999]"
REQUESTS = {
    "plain text": ("Hello", {}),
    "drawn": ("Hello", {"temperature": 30, "ignore_eos": True}),
    "logprobs": ("Hello", {"logprobs": True}),
    "split characters": (f"say({'🙂' * 12})", {}),
    "a stop string": (f"say({'abSTAY' * 8}STOP two)", {"stop": ["STOP"]}),
    "a schema": (
        f"say({NUMBERS})",
        {"constraint": {"json_schema": '{"type": "array", "items": {"type": "integer"}}'}},
    ),
    "a tool call": (f"say({CALL})", {"tools": [WEATHER]}),
    "a recurrent model": ("Hello", {"model": "recurrent"}),
}
PREFILLED = "layaway_worker_prefill_tokens_total"


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("interruptions")
    models = {
        "m": scripted(step_seconds=0.004, settings={"chat_template": HERMES}),
        "recurrent": scripted("recurrent", step_seconds=0.004, recurrent=True),
        "single": scripted("single", slots=1, step_seconds=0.004),
        "slow to load": scripted("slow to load", load_seconds=0.3, token_seconds=0.0005),
    }
    # On the model `split`, a is quick at prompts and b at replies.
    speeds = {"a": {"step_seconds": 0.04}, "b": {"step_seconds": 0.002, "token_seconds": 0.002}}
    both = [
        worker(folder, name, models | {"split": scripted("split", **speeds[name])}, preload=True)
        for name in "ab"
    ]
    with ExitStack() as stack:
        for each in both:
            stack.callback(each.start(wait=False).stop, 9)
        for each in both:
            wait_until(each._ready)
        yield both


@asynccontextmanager
async def router_for(*workers, **settings):
    router = Router(Settings(worker=[each.address for each in workers], **settings))
    await router.start()
    try:
        await asyncio.gather(*(until_heard(each) for each in router._fleet.workers))
        yield router
    finally:
        await router.close()


async def until_heard(handle):
    async with asyncio.timeout(60):
        while not handle.view.replicas:
            await asyncio.sleep(0.005)


@pytest.fixture
def eager_moves(monkeypatch):
    """Every worker but a reply's own looks far better, so it moves as often as it can."""

    def running(request, worker, costs):
        rest = unbiased(request, worker, costs)
        rest.decode *= 1e6 if worker is request.placement.worker else 1
        return rest

    unbiased = moves._running
    monkeypatch.setattr(moves, "_running", running)
    monkeypatch.setattr(moves, "_SETTLE_SECONDS", 0)
    monkeypatch.setattr(moves, "_MIN_TOKENS", 1)
    monkeypatch.setattr(interruptions, "REVIEW_SECONDS", 0.01)


def running(router):
    return [
        request for view in router._fleet.views for request in view.requests if request.pausable
    ]


async def disturbed(router, message, disturb=lambda _: None, attempts=1):
    """Calls `disturb` with the running request after each event that it can.

    The reply is held open until it has begun so many `attempts`.
    """
    reply = Streamed([])
    with held() as release:
        async for event in router.gateway.generate(message, Caller()):
            reply.events.append(event)
            if len(reply.routes) >= attempts:
                release()
            for request in running(router) if event.HasField("token") else ():
                disturb(request)
    return reply


def outputs(reply):
    tokens, result = [event.token for event in reply.events], reply.result
    arguments = "".join(call.arguments for token in tokens for call in token.tool_calls)
    logprobs = [each.id for token in tokens for each in token.logprobs]
    whole = (result.text, result.ids, result.tool_calls, result.finish_reason)
    return reply.text, reply.ids, arguments, logprobs, whole


async def last_timeline(router):
    status = await router.gateway.status(router_pb2.GetStatusRequest(), Caller())
    assert status.decisions[0].timeline_id == status.timelines[0].id
    return status.timelines[0]


def stages(timeline):
    return [
        f"{router_pb2.RequestStage.Name(span.stage).removeprefix('REQUEST_STAGE_')} {span.worker}"
        for span in timeline.spans
    ]


@pytest.mark.parametrize("case", REQUESTS)
async def test_a_reply_that_is_paused_again_and_again_is_unchanged(workers, case):
    content, fields = REQUESTS[case]
    message = greedy(content, **{"max_tokens": 80, "speculation": False, "seed": 1} | fields)
    async with router_for(workers[0]) as router:
        paused = await disturbed(router, message, lambda request: request.pause(), attempts=3)
        whole = await disturbed(router, message)
    assert len(paused.routes) > 2
    assert outputs(paused) == outputs(whole)
    assert {each.outcome for each in paused.result.timings.attempts[:-1]} == {"paused"}


@pytest.mark.parametrize("model", ["m", "recurrent"])
async def test_a_paused_reply_computes_nothing_twice_and_shows_in_the_status(workers, model):
    message = greedy("A long story. " * 20, model=model, max_tokens=60, speculation=False)
    before = workers[0].metric(PREFILLED)
    async with router_for(workers[0]) as router:
        reply = await disturbed(router, message, lambda it: it.pauses or it.pause(), attempts=2)
        timeline = await last_timeline(router)
    usage = reply.result.usage
    assert usage.reused_tokens < 10
    assert workers[0].metric(PREFILLED) - before == usage.prompt_tokens - usage.reused_tokens - 1
    twice = ["PREFILL a", "DECODE a"]
    assert stages(timeline) == ["QUEUED ", *twice, "PAUSED a", *twice]
    assert (timeline.model, timeline.outcome) == (model, "ok")
    total = sum(span.seconds for span in timeline.spans)
    assert total == pytest.approx(timeline.spans[-1].start_seconds + timeline.spans[-1].seconds)


@pytest.mark.parametrize("case", REQUESTS)
async def test_a_reply_that_moves_to_and_fro_is_unchanged(workers, eager_moves, case):
    content, fields = REQUESTS[case]
    message = greedy(content, **{"max_tokens": 80, "speculation": False, "seed": 1} | fields)
    async with router_for(*workers) as router:
        moved = await disturbed(router, message, attempts=2)
        message.device = "a"
        whole = await disturbed(router, message)
    assert len(whole.routes) == 1 < len(moved.routes)
    assert outputs(moved) == outputs(whole)
    assert {each.outcome for each in moved.result.timings.attempts[:-1]} == {"moved"}
    assert all(one.worker == after.moved_from for one, after in pairwise(moved.routes))


async def test_a_prompt_is_read_on_one_worker_and_answered_on_another(workers):
    message = greedy("x" * 1500, model="split", max_tokens=60, ignore_eos=True, speculation=False)
    before = workers[1].metric(PREFILLED)
    async with router_for(*workers) as router:
        reply = await disturbed(router, message)
        timeline = await last_timeline(router)
    assert stages(timeline) == [
        *("QUEUED ", "PREFILL a", "DECODE a"),
        *("MOVE b", "PREFILL b", "DECODE b"),
    ]
    assert "for b to finish" in reply.routes[0].reason
    # Only what was written during the copy is computed again.
    written_on_a = reply.result.timings.attempts[0].generated_tokens
    assert workers[1].metric(PREFILLED) - before < written_on_a < 60
    assert reply.result.usage.reused_tokens < 10


async def test_with_live_moves_off_a_reply_stays(workers, eager_moves):
    async with router_for(*workers, live_moves=False) as router:
        assert len((await disturbed(router, greedy(max_tokens=40))).routes) == 1


@pytest.mark.parametrize("lost", ["source", "target"])
async def test_a_reply_outlives_the_loss_of_either_worker_during_its_move(
    workers, eager_moves, monkeypatch, lost
):
    async def lose_one(model, conversation, source, target, *rest):
        link = source if lost == "source" else target
        if not cut:
            cut.append(next(it for it in router._fleet.workers if it.link is link))
            cut[0]._mark_down(link, "the test cut it off")
        await transfer(model, conversation, source, target, *rest)

    cut = []
    monkeypatch.setattr(planned, "transfer", lose_one)
    message = greedy("Hello", max_tokens=80, speculation=False, seed=1)
    async with router_for(*workers) as router:
        broken = await disturbed(router, message, attempts=2)
        assert not any(view.arriving or view.requests for view in router._fleet.views)
    assert broken.routes[-1].failovers == (lost == "source")
    assert cut
    assert broken.ids == list(workers[0].stub.GenerateOnce(message).result.ids)


def test_a_worker_stops_only_the_callers_own_reply(workers):
    stub, named = workers[0].stub, worker_pb2.ReplyRequest(call_id="one")
    own = (("x-layaway-tenant", "t"), ("x-layaway-call-id", "one"))
    stream = stub.Generate(greedy("Hello", max_tokens=1500), metadata=own)
    until_token(stream)
    for rpc in (stub.PauseReply, stub.SnapshotReply):
        with refused("NOT_FOUND"):
            rpc(named)
    copy = stub.SnapshotReply(named, metadata=own)
    assert list(stub.SaveState(pb.SaveStateRequest(conversation=copy.id)))
    stub.PauseReply(named, metadata=own)
    events = []
    with refused("CANCELLED"):
        events.extend(stream)
    paused = events[-1].paused
    assert paused.kept_tokens == paused.usage.prompt_tokens + paused.usage.completion_tokens - 1
    assert paused.kept_tokens >= copy.tokens


async def while_paused(router, message, meanwhile):
    """The reply, which another key pauses. `meanwhile` is awaited before it can go on."""
    events = router.gateway.generate(message, Caller("batch"))
    endless = greedy(model="single", device="a", max_tokens=1500, ignore_eos=True)
    with held():
        seen = [await anext(events), await anext(events)]
        async with aclosing(router.gateway.generate(endless, Caller("person"))) as other:
            await anext(other)
            await meanwhile()
    return Streamed(seen + [event async for event in events])


@pytest.mark.parametrize("clear", [{"all": True}, {"session": "s"}, {"session": "another"}])
async def test_a_reply_that_is_cleared_while_paused_leaves_no_session(workers, clear):
    message = greedy(model="single", session="s", max_tokens=100, ignore_eos=True)
    request, caller = pb.ClearStateRequest(**clear), Caller("batch")
    async with router_for(workers[0]) as router:
        reply = await while_paused(
            router, message, lambda: router.gateway.clear_state(request, caller)
        )
        left = await router.gateway.clear_state(pb.ClearStateRequest(session="s"), caller)
    assert (len(reply.routes), len(reply.ids)) == (2, 100)
    assert left.cleared == (request.session == "another")


async def test_a_reply_that_another_router_clears_leaves_nothing_after_a_pause(workers):
    def clear_and_pause(request):
        if not request.pauses:
            workers[0].stub.ClearState(pb.ClearStateRequest(all=True))
            request.pause()

    message = greedy(max_tokens=100, ignore_eos=True)
    async with router_for(workers[0]) as router:
        reply = await disturbed(router, message, clear_and_pause, attempts=2)
    assert len(reply.routes) == 2
    assert not workers[0].stub.ClearState(pb.ClearStateRequest(all=True)).cleared


@pytest.mark.parametrize(("device", "ends_on"), [("a", "a"), ("", "b")])
async def test_a_paused_reply_ends_on_a_drained_worker_only_if_it_must(workers, device, ends_on):
    async def drain():
        router._fleet.named("a").set_drained(True)
        router._fleet.named("b").set_drained(False)

    message = greedy(model="single", device=device, max_tokens=100, ignore_eos=True)
    async with router_for(*workers, worker_wait=0.2, live_moves=False) as router:
        router._fleet.named("b").set_drained(True)
        reply = await while_paused(router, message, drain)
    assert [route.worker for route in reply.routes] == ["a", ends_on]
    assert len(reply.ids) == 100


def test_a_reply_is_not_paused_once_its_model_has_been_replaced(tmp_path):
    """It would go on with other weights, to which its ids may mean something else."""
    own = (("x-layaway-call-id", "one"),)
    with worker(tmp_path, "c", {"m": scripted(ctx=100_000, step_seconds=0.005)}) as it:
        stream = it.stub.Generate(greedy(max_tokens=50_000, ignore_eos=True), metadata=own)
        until_token(stream)
        it.configure(models={"m": scripted("other")})
        it.popen.send_signal(signal.SIGHUP)
        wait_until(lambda: "reloaded" in it.log)
        with refused("FAILED_PRECONDITION", "replaced"):
            it.stub.PauseReply(worker_pb2.ReplyRequest(call_id="one"), metadata=own)
        stream.cancel()


async def test_a_user_sees_only_their_own_timelines_and_the_operator_all(workers):
    async def seen_by(key):
        status = await router.gateway.status(router_pb2.GetStatusRequest(), callers[key])
        assert [it.timeline_id for it in status.decisions] == [it.id for it in status.timelines]
        return [each.key for each in status.timelines]

    keys = {name: {"key": name} for name in ("one", "two", "idle")}
    async with router_for(workers[0], keys=keys, operator_key="boss") as router:
        # They all give the same request id, which is the caller's to choose.
        headers = {key: {"x-api-key": key, "x-request-id": "same"} for key in (*keys, "boss")}
        callers = {key: router.gate.admit(each) for key, each in headers.items()}
        for key in ("one", "two", "boss", "one"):
            await router.gateway.generate_once(greedy(max_tokens=1), callers[key])
        assert {key: await seen_by(key) for key in callers} == {
            "one": ["one", "one"],
            "two": ["two"],
            "idle": [],
            "boss": ["one", "operator", "two", "one"],
        }


async def test_a_timeline_shows_the_wait_for_a_cold_model(workers):
    workers[0].stub.Unload(named("slow to load"))
    async with router_for(workers[0]) as router:
        await disturbed(router, greedy("x" * 1000, model="slow to load"))
        timeline = await last_timeline(router)
    assert stages(timeline) == ["QUEUED ", "LOADING a", "PREFILL a", "DECODE a"]
    assert timeline.spans[1].seconds >= 0.3


async def test_a_timeline_shows_a_failover(workers):
    def lose_worker(request):
        handle = router._fleet.handle(request.placement.worker)
        if handle.link and not request.failovers:
            handle._mark_down(handle.link, "the test cut it off")

    message = greedy(max_tokens=100, ignore_eos=True)
    async with router_for(*workers, live_moves=False) as router:
        reply = await disturbed(router, message, lose_worker, attempts=2)
        timeline = await last_timeline(router)
    lost, other = (route.worker for route in reply.routes)
    assert [each for each in stages(timeline) if not each.startswith("TRANSFER")] == [
        *("QUEUED ", f"PREFILL {lost}", f"DECODE {lost}"),
        *(f"FAILOVER {lost}", f"PREFILL {other}", f"DECODE {other}"),
    ]
    assert timeline.outcome == "ok"


def test_a_long_timeline_keeps_its_first_and_its_latest_spans():
    timeline = Timeline(Caller())
    for number in range(1, 200):
        timeline.enter(DECODE, str(number))
    kept = [int(span.worker or 0) for span in timeline.read().spans]
    assert kept == [*range(32), *range(168, 200)]


async def test_a_move_activates_a_cold_target(workers, eager_moves):
    message = greedy(model="single", max_tokens=200, ignore_eos=True, speculation=False)
    workers[1].stub.Unload(named("single"))
    async with router_for(*workers) as router:
        cold = router._fleet.named("b")
        cold.set_drained(True)
        moved = await disturbed(router, message, lambda _: cold.set_drained(False), attempts=2)
    assert [route.worker for route in moved.routes[:2]] == ["a", "b"]
    assert moved.ids == list(workers[0].stub.GenerateOnce(message).result.ids)


@pytest.mark.parametrize("seed", range(2))
async def test_no_mix_of_disturbances_alters_a_reply_or_leaks_a_slot(workers, eager_moves, seed):
    random = Random(seed)
    message = greedy("Hello", max_tokens=60, ignore_eos=True, speculation=False)
    whole = list(workers[0].stub.GenerateOnce(message).result.ids)

    async def ask(caller, wanted):
        ids = []
        async with aclosing(router.gateway.generate(message, caller)) as events:
            async for event in events:
                ids += event.token.ids
                if len(ids) > wanted:
                    break
        assert ids == whole[: max(wanted, len(ids))]

    async def disturb():
        handle, draw = random.choice(router._fleet.workers), random.random()
        if draw < 0.7 and (replies := running(router)):
            random.choice(replies).pause()
        elif draw < 0.8:
            await router.gateway.clear_state(pb.ClearStateRequest(all=True), callers[0])
        elif draw < 0.97:
            handle.set_drained(random.random() < 0.3)
        elif handle.link and not any(it.deaths for it in handle.view.requests):
            handle._mark_down(handle.link, "the test cut it off")

    callers = [Caller(name) for name in "xyz"]
    async with router_for(*workers) as router, asyncio.timeout(60):
        asking = asyncio.gather(
            *(ask(random.choice(callers), random.choice([9, 60, 60])) for _ in range(16))
        )
        while not (await asyncio.wait([asking], timeout=0.02))[0]:
            with suppress(Unavailable):  # ClearState says so while a worker is down.
                await disturb()
        await asking
        scheduler = router._scheduler
        assert not (scheduler.waiting or scheduler._claims or +scheduler._slots_held)
        assert not any(view.arriving for view in router._fleet.views)
