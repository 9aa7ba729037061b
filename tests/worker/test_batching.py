"""Sharing a device: slots, chunked prefill, shared prefixes, a full cache, callers who leave."""

import grpc
import pytest

from layaway.shared.runtime.auth import SHARE
from layaway.v1 import generation_pb2 as pb
from layaway.v1.worker_pb2 import MODEL_STATE_COLD
from layaway.v1.worker_pb2_grpc import WorkerServiceStub
from tests.support.calls import first_token, greedy, model_status, named, refused, reply, together
from tests.support.holds import held
from tests.support.scripted import scripted
from tests.support.stack import Process, wait_until

SYSTEM = "Answer as a careful clerk would. " * 20


@pytest.fixture(scope="module")
def worker(tmp_path_factory, tiny_llama):
    models = {
        "fast": scripted("fast"),
        "slow": scripted("slow", slots=2, step_seconds=0.004, settings={"prefill_chunk": 16}),
        "one": scripted("one", ctx=8192, slots=1, step_seconds=0.01, settings={"batch": 32}),
        "two": scripted("two", ctx=8192, slots=2, step_seconds=0.02),
        "tight": {"source": tiny_llama, "ctx": 256, "kv_tokens": 256},
        "roomy": {"source": tiny_llama},
        "cramped": scripted("cramped", ctx=256, step_seconds=0.001, settings={"kv_tokens": 256}),
    }
    folder = tmp_path_factory.mktemp("batching")
    with Process(folder, "worker", models=models, stream_interval=0, max_waiting=12) as process:
        yield process


def prefilled(worker, model):
    return worker.metric("layaway_worker_prefill_tokens_total", model=model)


def test_replies_share_steps(worker):
    def steps_without_the_first():
        status = model_status(worker.stub, "slow")
        return status.steps - status.work[0].generated_tokens

    stream = worker.stub.Generate(greedy(model="slow", max_tokens=-1, speculation=False))
    first_token(stream)
    before = steps_without_the_first()
    assert reply(worker.stub, "b", model="slow", max_tokens=100).usage.steps > 50
    assert steps_without_the_first() - before < 10
    stream.cancel()
    wait_until(lambda: not model_status(worker.stub, "slow").work)


def test_a_freed_slot_goes_to_a_share_that_has_none(worker):
    def shares(running):
        submitted = (it for it in model_status(worker.stub, "two").work if it.context_tokens)
        return [it.share for it in submitted if it.running == running]

    def send(share):
        request = greedy(model="two", max_tokens=-1, speculation=False)
        return worker.stub.Generate(request, metadata=[(SHARE, share)])

    streams = [send("batch"), send("batch")]
    wait_until(lambda: len(shares(running=True)) == 2)
    for share in ("batch", "person"):
        streams.append(send(share))
        wait_until(lambda share=share: share in shares(running=False))
    streams[0].cancel()
    wait_until(lambda: "person" in shares(running=True))
    for stream in streams:
        stream.cancel()
    wait_until(lambda: not model_status(worker.stub, "two").work)


def test_a_long_prompt_is_read_in_chunks_while_a_reply_goes_on(worker):
    stream = worker.stub.Generate(greedy(model="slow", max_tokens=-1, speculation=False))
    first_token(stream)
    before = model_status(worker.stub, "slow").work[0].generated_tokens
    long = reply(worker.stub, model="slow", token_ids=[65] * 800, max_tokens=1)
    assert long.usage.steps == 800 / 16
    assert model_status(worker.stub, "slow").work[0].generated_tokens - before >= 50
    stream.cancel()


@pytest.mark.parametrize("model", ["fast", "roomy"])
def test_a_batch_computes_its_shared_prefix_once(worker, model):
    requests = [greedy(SYSTEM + f"{number}?", model=model) for number in range(8)]
    before = prefilled(worker, model)
    items = worker.stub.GenerateBatch(pb.GenerateBatchRequest(requests=requests)).items
    usages = [item.reply.result.usage for item in items]
    length = usages[0].prompt_tokens
    assert sorted(length - usage.reused_tokens < 20 for usage in usages) == [False] + [True] * 7
    assert prefilled(worker, model) - before < length + 8 * 20


def test_requests_that_arrive_together_share_a_prefix_and_say_what_they_would_alone(worker):
    texts = [f"Together. {SYSTEM}{number}?" for number in range(6)]
    results = together(worker.stub, [greedy(text, model="slow") for text in texts])
    assert sum(result.usage.reused_tokens < len(SYSTEM) / 2 for result in results) == 1
    alone = [reply(worker.stub, text, model="fast", cache_salt=text[-2:]) for text in texts]
    assert [result.text for result in results] == [result.text for result in alone]


def test_a_running_reply_shares_its_prefix(worker):
    stream = worker.stub.Generate(greedy("Live. " + SYSTEM, model="slow", max_tokens=-1))
    first_token(stream)
    assert reply(worker.stub, f"Live. {SYSTEM}!", model="slow").usage.reused_tokens > 600
    stream.cancel()


def test_a_batch_and_an_evaluation_leave_other_conversations_cached(worker):
    first = reply(worker.stub, "Kept. " + SYSTEM, model="roomy")
    requests = [greedy(str(number), model="roomy") for number in range(12)]
    worker.stub.GenerateBatch(pb.GenerateBatchRequest(requests=requests))
    worker.stub.EvaluateLogprobs(pb.EvaluateLogprobsRequest(model="roomy", text=SYSTEM))
    again = reply(worker.stub, "Kept. " + SYSTEM, model="roomy")
    assert again.usage.reused_tokens == first.usage.prompt_tokens - 1


def test_an_evaluation_needs_no_slot(worker):
    stream = worker.stub.Generate(greedy(model="one", max_tokens=-1))
    first_token(stream)
    evaluated = worker.stub.EvaluateLogprobs(pb.EvaluateLogprobsRequest(model="one", text="abc"))
    assert len(evaluated.logprobs) == 1
    assert model_status(worker.stub, "one").work[0].running
    stream.cancel()


def test_a_full_cache_preempts_and_every_reply_is_whole(worker):
    texts = [f"{number} apples" for number in range(6)]
    requests = [greedy(text, model="cramped", max_tokens=200) for text in texts]
    with held():
        calls = [worker.stub.GenerateOnce.future(each, timeout=120) for each in requests]
        wait_until(lambda: len(model_status(worker.stub, "cramped").work) == len(calls))
    results = [call.result().result for call in calls]
    assert worker.metric("layaway_worker_preemptions_total", model="cramped") > 0
    alone = [reply(worker.stub, text, model="fast", max_tokens=200) for text in texts]
    assert [result.text for result in results] == [result.text for result in alone]


def test_llama_cpp_never_runs_out_of_cells(worker):
    requests = [greedy(f"{number} pears", model="tight", max_tokens=-1) for number in range(8)]
    items = worker.stub.GenerateBatch(pb.GenerateBatchRequest(requests=requests)).items
    usages = [item.reply.result.usage for item in items]
    assert [usage.prompt_tokens + usage.completion_tokens for usage in usages] == [256] * 8
    assert worker.metric("layaway_worker_preemptions_total", model="tight") > 0


def test_a_caller_who_leaves_frees_the_slot_whether_queued_in_prefill_or_streaming(worker):
    def work():
        return model_status(worker.stub, "one").work

    wait_until(lambda: not work())
    in_prefill = worker.stub.Generate(greedy(model="one", token_ids=[66] * 8000))
    wait_until(lambda: work() and work()[0].running)
    queued = worker.stub.Generate(greedy("queued", model="one", max_tokens=-1))
    wait_until(lambda: len(work()) == 2)
    streaming = worker.stub.Generate(greedy("streaming", model="one", max_tokens=-1))
    before = prefilled(worker, "one")
    queued.cancel()
    in_prefill.cancel()
    first_token(streaming)
    assert prefilled(worker, "one") - before < 4000
    streaming.cancel()
    assert len(reply(worker.stub, model="one").ids) == 12
    assert not work()


def test_a_deadline_ends_the_work(worker):
    with refused("DEADLINE_EXCEEDED"):
        worker.stub.GenerateOnce(greedy(model="one", max_tokens=-1), timeout=0.2)
    wait_until(lambda: not worker.metric("layaway_worker_running_requests", model="one"))


def test_a_client_that_stops_reading_holds_no_slot_and_loses_nothing(worker):
    fields = {"model": "fast", "max_tokens": 1500, "logprobs": True, "top_logprobs": 20}
    unread = [worker.stub.Generate(greedy(str(number), **fields)) for number in range(4)]
    for stream in unread:
        first_token(stream)
    assert len(reply(worker.stub, model="fast").ids) == 12
    assert [len(list(stream)[-1].result.ids) for stream in unread] == [1500] * 4


def test_a_full_queue_refuses_at_once(worker):
    streams = [worker.stub.Generate(greedy(model="one", max_tokens=-1)) for _ in range(12)]
    wait_until(lambda: len(model_status(worker.stub, "one").work) == 12)
    with refused("RESOURCE_EXHAUSTED", "max_waiting", 12):
        reply(worker.stub, model="fast")
    for stream in streams:
        stream.cancel()
    wait_until(lambda: not model_status(worker.stub, "one").work)


def test_a_client_that_stops_reading_does_not_hold_its_model_on_the_device(worker):
    # With a small window that never grows, the worker's writes block early in the reply.
    options = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    with grpc.insecure_channel(worker.address, options) as channel:
        fields = {"model": "slow", "max_tokens": 300, "logprobs": True, "top_logprobs": 20}
        unread = WorkerServiceStub(channel).Generate(greedy(**fields))
        first_token(unread)
        assert worker.stub.Unload(named("slow"), timeout=60).state == MODEL_STATE_COLD
        assert not model_status(worker.stub, "slow").work
        *tokens, last = unread
        assert len(last.result.ids) == 300
        assert max(len(event.token.ids) for event in tokens) <= 256


def test_tokens_are_not_kept_back_while_their_reply_sits_out_steps(tmp_path):
    models = {"m": scripted(step_seconds=0.01)}
    with Process(tmp_path, "worker", models=models, stream_interval=3600) as worker, held(tokens=9):
        stream, ids = worker.stub.Generate(greedy(speculation=False), timeout=60), []
        while len(ids) < 9:
            ids += first_token(stream).ids
        assert model_status(worker.stub, "m").work[0].generated_tokens == len(ids) == 9
        stream.cancel()
