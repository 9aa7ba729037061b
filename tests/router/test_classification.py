"""The scorer steers requests, and never stops one."""

import signal

import httpx2
import psutil
import pytest

from layaway.shared.cores import core_budget
from layaway.shared.questions import DEVICE_QUESTION, describe_device
from layaway.v1 import scorer_pb2
from tests.support.calls import greedy, reply
from tests.support.laya import write_tiny_checkpoint
from tests.support.routing import PINNED, fleet, status, streamed, summary, until_token, worker
from tests.support.scripted import scripted
from tests.support.stack import Process, wait_until
from tests.support.vocabulary import CHATML

MODELS = {"m": scripted()}
CODE = "Write a Python function that reverses a linked list."
SHORT = "What is the capital of France?"
DEVICES = [PINNED, "cpu"]


def laya_picks(scorer, text):
    options = [{"label": name, "description": {"text": describe_device(name)}} for name in DEVICES]
    question = scorer_pb2.Question(
        type="QUESTION_TYPE_CHOICE", instructions={"text": DEVICE_QUESTION}, options=options
    )
    request = scorer_pb2.ScoreRequest(state={"text": text}, questions=[question])
    return scorer.stub.Score(request).answers[0].choice


def test_requests_reach_the_worker_that_laya_chose_and_no_other_is_started(tmp_path):
    checkpoint = write_tiny_checkpoint(tmp_path / "laya")
    with Process(tmp_path, "scorer", laya=checkpoint, laya_engine="numpy") as scorer:
        texts = (f"{chr(33 + n) * (1 + n % 7)} {n} " * (1 + n % 20) for n in range(90))
        by_choice = {laya_picks(scorer, text): text for text in texts}
    assert set(by_choice) == set(DEVICES)

    models = MODELS | {"lone": scripted(settings={"devices": [PINNED]})}
    settings = {"policy": "laya", "laya": checkpoint, "laya_engine": "numpy", "device": DEVICES}
    with Process(tmp_path, "serve", models=models, **settings) as server:
        for _ in range(3):
            assert reply(server.stub, by_choice["cpu"]).worker == "cpu"
        assert not summary(server, PINNED).HasField("pid")
        for model in ("m", "lone"):
            done = server.stub.GenerateOnce(greedy(by_choice[PINNED], model=model))
            assert (done.result.worker, done.route.reason) == (PINNED, "Laya chose it")
        assert server.metric("layaway_scorer_requests_total", method="score") == 3


def test_without_laya_its_policy_routes_by_load_and_says_so(tmp_path):
    settings = {"policy": "laya", "laya": tmp_path / "missing"}
    with Process(tmp_path, "serve", models=MODELS, **settings) as server:
        for number in range(3):
            route = server.stub.GenerateOnce(greedy(str(number))).route
            assert "routed by load, as Laya is unavailable" in route.reason
        assert server.log.count("routing without the scorer") == 1


def test_the_status_says_that_laya_could_not_be_had(tmp_path):
    with Process(tmp_path, "serve", models=MODELS, laya=tmp_path / "missing") as server:
        question = {"state": CODE, "questions": {"q": {"type": "noul", "instructions": "Code?"}}}
        assert httpx2.post(f"{server.url}/v1/systemone", json=question, timeout=60).is_error
        wait_until(lambda: status(server).scorer == "Laya is unavailable")


def test_a_rule_turns_thinking_off_for_short_questions(tmp_path):
    template = "{{ 'say(off)' if enable_thinking is false else 'say(on)' }}" + CHATML
    models = {"m": scripted(settings={"chat_template": template})}
    rules = [{"class": "short", "reasoning_effort": "none"}]
    with Process(tmp_path, "serve", models=models, rules=rules) as server:
        done = server.stub.GenerateOnce(greedy(SHORT, model="m"))
        assert (done.result.text, done.route.reasoning_effort) == ("off", "none")
        assert reply(server.stub, CODE, model="m").text == "on"
        assert reply(server.stub, SHORT, model="m", reasoning_effort="low").text == "on"


def test_rules_pick_the_model_and_device_once_a_conversation(tmp_path):
    models = {"small": scripted(), "coder": scripted("coder")}
    rules = [
        {"class": "code", "min_confidence": 0.5, "model": "coder", "device": PINNED},
        {"model": "small", "device": PINNED},
    ]
    with Process(tmp_path, "serve", models=models, rules=rules, device=DEVICES[::-1]) as server:
        request = greedy(CODE, model="auto")
        route = server.stub.GenerateOnce(request).route
        assert (route.model, route.worker, route.request_class) == ("coder", PINNED, "code")
        assert route.reason == "the rule for code picks it"

        request.messages.add(role="assistant", content="Here it is.")
        request.messages.add(role="user", content="Thanks! Is that fast?")
        assert server.stub.GenerateOnce(request).result.model == "coder"
        assert server.metric("layaway_scorer_requests_total", method="classify") == 1
        assert reply(server.stub, SHORT).model == "small"
        assert reply(server.stub, CODE, model="small").model == "small"

        # A scorer that dies is started again.
        (scorer,) = [
            c for c in psutil.Process(server.pid).children() if "layaway.scorer" in c.cmdline()
        ]
        scorer.kill()
        # The first thread turns zombie early; the router sees the death once all have gone.
        wait_until(lambda: scorer.status() == psutil.STATUS_ZOMBIE and scorer.num_threads() <= 1)
        assert reply(server.stub, CODE + " Add tests.").model == "coder"


def test_the_scorer_is_left_alone_until_a_class_can_reorder_the_queue(tmp_path):
    models = {"m": scripted(slots=1, ctx=100_000, step_seconds=0.002)}
    with Process(tmp_path, "serve", models=models) as server:
        reply(server.stub, SHORT, max_tokens=40)
        assert len(psutil.Process(server.pid).children()) == 1

        hog = server.stub.Generate(greedy(max_tokens=-1))
        until_token(hog)
        waiting = []
        for text in (CODE, SHORT):
            waiting.append(server.stub.GenerateOnce.future(greedy(text, max_tokens=100)))
            wait_until(lambda: status(server).waiting == len(waiting))
        wait_until(lambda: server.metric("layaway_router_scoring_seconds_count") == 2)
        hog.cancel()
        assert [each.result().route.request_class for each in waiting] == ["code", "short"]
        assert [each.route.request_class for each in status(server).decisions[:2]] == [
            "code",
            "short",
        ]


@pytest.fixture
def scorer(tmp_path):
    scorer = Process(tmp_path, "scorer").start()
    yield scorer
    scorer.stop(signal.SIGKILL)


def test_every_request_is_served_with_the_scorer_overwhelmed_frozen_or_dead(tmp_path, scorer):
    models = {"m": scripted(ctx=100_000)}
    workers = [worker(tmp_path, name, models) for name in "ab"]
    with fleet(tmp_path, workers, scorer=scorer.address) as router:

        def route_of(text):
            done = streamed(router, greedy(text, max_tokens=20))
            assert len(done.ids) == 20
            return done.routes[0]

        assert router.stub.Route(greedy("word " * 15_000)).route.request_class == "long_doc"
        assert route_of("字" * 1000).worker
        scorer.popen.send_signal(signal.SIGSTOP)
        assert "no class, as the scorer is too slow" in route_of(CODE).reason
        scorer.popen.kill()
        wait_until(lambda: "the scorer isn't answering" in route_of(SHORT).reason)

        # Each outage is logged, and the status gives the present state with no request between.
        assert status(router).scorer == "the scorer isn't answering"
        scorer.start()
        wait_until(lambda: status(router).scorer == "Laya is off")
        wait_until(lambda: route_of(SHORT).request_class)
        scorer.popen.kill()
        wait_until(lambda: "the scorer isn't answering" in route_of(CODE).reason)
        assert router.log.count("while the scorer isn't answering") == 2


@pytest.mark.skipif(
    min(core_budget(), psutil.cpu_count(logical=False)) < 2, reason="one thread never spins"
)
def test_a_worker_spins_until_laya_loads_and_shares_its_cores_from_then_on(tmp_path):
    laya = {"laya": write_tiny_checkpoint(tmp_path / "laya"), "laya_engine": "numpy"}
    with Process(tmp_path, "serve", models=MODELS, share_cores=False, **laya) as server:
        first = reply(server.stub, CODE)
        spinning = summary(server, "cpu").pid
        question = {"state": CODE, "questions": {"q": {"type": "noul", "instructions": "Code?"}}}
        httpx2.post(f"{server.url}/v1/systemone", json=question, timeout=60).raise_for_status()
        wait_until(lambda: summary(server, "cpu").pid not in (0, spinning))
        assert "it must share its cores with Laya" in server.log
        assert reply(server.stub, CODE).usage.reused_tokens >= first.usage.prompt_tokens - 1
        assert summary(server, "cpu").restarts == 0
