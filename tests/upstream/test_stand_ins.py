"""Upstreams behind a real `layaway serve`. They are stand-ins, so that faults can be forced."""

import json
import os
import signal
import ssl
import threading
from types import SimpleNamespace

import grpc
import httpx2
import pytest
import trustme

from layaway.v1 import generation_pb2 as pb
from layaway.v1 import router_pb2, worker_pb2
from tests.support.scripted import scripted
from tests.support.stack import Process, wait_until
from tests.support.stand_in import TEXT, StandIn, after, answer, hang

Code = grpc.StatusCode
TOOLS = [pb.Tool(name="look", parameters='{"type": "object"}')]


def ask(content="Hi", model="m", **fields):
    return pb.GenerateRequest(
        model=model, messages=[{"role": "user", "content": content}], **fields
    )


def stream(fleet, request, key="ann"):
    """The workers tried, the text that was streamed, and the result or the error."""
    reply = SimpleNamespace(workers=[], text="", ids=[], result=None, error=None)
    try:
        for event in fleet.server.stub.Generate(request, metadata=[("x-api-key", key)]):
            reply.workers += [event.route.worker] if event.HasField("route") else []
            reply.text += event.token.text
            reply.ids += event.token.ids
        reply.result = event.result
    except grpc.RpcError as error:
        reply.error = error
    return reply


def http(fleet, path, body=None):
    method, headers = "POST" if body else "GET", {"authorization": "Bearer ann"}
    return httpx2.request(method, fleet.server.url + path, json=body, headers=headers)


def die(handler):
    handler.stand_in.stop()


@pytest.fixture(scope="module")
def _fleet(tmp_path_factory):
    with (
        StandIn(key="upstream-key") as first,
        StandIn() as second,
        StandIn(vllm=False, models=["org/m-4bit", "own"]) as plain,
    ):
        upstreams = [
            {"url": first.url, "name": "first", "api_key": "upstream-key", "aliases": {"m": "m"}},
            {"url": f"{second.url}/v1/", "name": "second", "aliases": {"m": "m"}, "timeout": 2},
            {"url": plain.url, "name": "plain", "aliases": {"org/m-4bit": "m"}},
        ]
        folder = tmp_path_factory.mktemp("upstreams")
        # The rule makes `first` every request's first choice.
        settings = {"rules": [{"device": "first"}], "stall_timeout": 2, "api_key": ["ann", "bob"]}
        with Process(folder, "serve", upstream=upstreams, **settings) as server:

            def workers():
                request, key = router_pb2.GetStatusRequest(), [("x-api-key", "ann")]
                return {it.name: it for it in server.stub.GetStatus(request, metadata=key).workers}

            yield SimpleNamespace(
                server=server, first=first, second=second, plain=plain, workers=workers
            )


@pytest.fixture
def fleet(_fleet):
    """`layaway serve` over two stand-ins for vLLM and a plain one, which all serve `m`."""
    for stand_in in (_fleet.first, _fleet.second, _fleet.plain):
        stand_in.thawed.set()
        stand_in.reset()
        if not stand_in.running:
            stand_in.start()
    ready = router_pb2.WORKER_HEALTH_READY
    wait_until(lambda: all(it.health == ready for it in _fleet.workers().values()))
    for name in _fleet.workers():
        # A success ends the back-off that an earlier test's fault began.
        _fleet.server.stub.GenerateOnce(ask(device=name), metadata=[("x-api-key", "ann")])
        getattr(_fleet, name).requests.clear()
    return _fleet


def test_serve_lists_the_upstreams_models_and_fetches_none(fleet):
    assert [each["id"] for each in http(fleet, "/v1/models").json()["data"]] == ["m", "own"]
    workers = fleet.workers()
    assert [each.description for each in workers.values()] == ["vLLM", "vLLM", "OpenAI-compatible"]
    (model,) = workers["first"].models
    assert model.context == 1000
    wait_until(lambda: fleet.workers()["first"].models[0].speed.step_seconds > 0)
    assert worker_pb2.CAPABILITY_EMBEDDINGS not in model.capabilities
    assert worker_pb2.CAPABILITY_TOKENIZER not in workers["plain"].models[0].capabilities
    assert fleet.server.metric("layaway_worker_generated_tokens_total", model="m") > 0


def test_models_come_and_go_and_a_name_with_an_escape_is_left_out(fleet):
    def names():
        return [each.name for each in fleet.workers()["plain"].models]

    fleet.plain.models = ["org/m-4bit", "new:latest", "\x1b[2Jbad"]
    wait_until(lambda: names() == ["m", "new"])
    assert stream(fleet, ask(model="new")).text == TEXT
    assert fleet.plain.requests[0].body["model"] == "new:latest"
    assert stream(fleet, ask(model="own")).error.code() is Code.NOT_FOUND


def test_every_protocol_is_served(fleet):
    messages = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "stream": False}
    chat = http(fleet, "/v1/chat/completions", messages).json()
    assert chat["choices"][0]["message"]["content"] == TEXT
    assert chat["usage"]["prompt_tokens_details"]["cached_tokens"] == 7
    anthropic = http(fleet, "/v1/messages", messages | {"max_tokens": 99}).json()
    assert anthropic["content"][0]["text"] == TEXT
    assert http(fleet, "/api/chat", messages).json()["message"]["content"] == TEXT
    responses = http(fleet, "/v1/responses", {"model": "m", "input": "Hi"}).json()
    assert responses["output"][0]["content"][0]["text"] == TEXT
    assert http(fleet, "/api/show", {"model": "m"}).status_code == 200
    assert http(fleet, "/v1/messages/count_tokens", messages).json()["input_tokens"] == 52


def test_a_raw_prompt_isnt_cut_at_vllms_default_of_16_tokens(fleet):
    assert stream(fleet, pb.GenerateRequest(model="m", prompt="Go")).text == TEXT


def test_embeddings_come_in_order_and_of_length_one(fleet):
    data = http(fleet, "/v1/embeddings", {"model": "m", "input": ["four", "a" * 40]}).json()["data"]
    assert data[0]["embedding"] == pytest.approx([0.6, 0.8, 0])
    assert data[1]["embedding"][1] > 0.99


def test_dimensions_keeps_at_most_that_many_values(fleet):
    def embed(dimensions):
        request = pb.EmbedRequest(model="m", inputs=[{"text": "four"}], dimensions=dimensions)
        return fleet.server.stub.Embed(request, metadata=[("x-api-key", "ann")]).embeddings[0]

    assert list(embed(1).values) == [1]
    assert list(embed(99).values) == pytest.approx([0.6, 0.8, 0])


def test_the_upstream_gets_its_own_key_and_a_salt_for_each_of_ours(fleet):
    for key in ("ann", "bob", "ann"):
        stream(fleet, ask(), key)
    stream(fleet, ask(device="second"))
    first, other, again = (each.body["cache_salt"] for each in fleet.first.requests)
    assert first == again != other
    assert fleet.first.requests[0].headers["authorization"] == "Bearer upstream-key"
    (sent,) = fleet.second.requests
    assert "authorization" not in sent.headers
    assert "ann" not in json.dumps([sent.body, sent.headers.items()])


def test_options_are_sent_under_vllms_names(fleet):
    params = {"repeat_penalty": 1.5, "top_k": 3, "logit_bias": {5: -float("inf")}, "seed": 7}
    stream(fleet, ask(params=params, constraint={"regex": ".*"}, template_kwargs='{"a": 1}'))
    expected = {
        "repetition_penalty": 1.5,
        "top_k": 3,
        "logit_bias": {"5": -100},
        "seed": 7,
        "structured_outputs": {"regex": ".*"},
        "chat_template_kwargs": {"a": 1},
    }
    body = fleet.first.requests[0].body
    assert expected.items() <= body.items() and "temperature" not in body


def test_what_one_cant_honour_goes_elsewhere_or_is_refused(fleet):
    assert stream(fleet, ask(params={"mirostat": 2})).error.details().endswith("honour mirostat")
    refused = stream(fleet, ask(params={"top_k": 3}, device="plain")).error
    assert refused.code() is Code.UNIMPLEMENTED and "top_k" in refused.details()
    assert stream(fleet, ask(resume_ids=[84])).error.code() is Code.UNIMPLEMENTED
    assert stream(fleet, ask(params={"top_p": 7})).error.code() is Code.INVALID_ARGUMENT
    assert not (fleet.first.requests or fleet.second.requests or fleet.plain.requests)
    too_long = stream(fleet, ask("x" * 2000, device="first")).error
    assert "2050 tokens, too many for the context of 1000" in too_long.details()


def test_a_constraint_that_was_ignored_is_an_error(fleet):
    reply = stream(fleet, ask(constraint={"json_object": True}, device="plain"))
    assert "was asked for JSON" in reply.error.details()


def test_reasoning_and_calls_arrive_as_from_our_own_workers(fleet):
    def call(**part):
        return {"tool_calls": [{"index": 0, **part}]}

    fleet.first.deltas = [
        {"reasoning": "Hm"},
        call(id="a", function={"name": "look", "arguments": "{"}),
        call(id="a", function={"name": "look", "arguments": "}"}),
        call(id="b", function={"name": "look", "arguments": "{}"}),
    ]
    result = stream(fleet, ask(tools=TOOLS)).result
    assert (result.reasoning, result.finish_reason) == ("Hm", pb.FINISH_REASON_TOOL_CALLS)
    calls = [(it.index, it.id, it.name, it.arguments) for it in result.tool_calls]
    assert calls == [(0, "a", "look", "{}"), (1, "b", "look", "{}")]
    assert len(stream(fleet, ask(tools=TOOLS, parallel_tool_calls=False)).result.tool_calls) == 1


def test_a_conversation_stays_where_it_is_cached(fleet):
    request = ask("Tell me. " * 90, device="second")
    stream(fleet, request)
    wait_until(lambda: not fleet.workers()["second"].models[0].work)
    request.messages.add(role="assistant", content=TEXT)
    request.messages.add(role="user", content="More")
    route = fleet.server.stub.Route(request, metadata=[("x-api-key", "ann")]).route
    assert route.candidates[0].cached_tokens > 200


@pytest.mark.parametrize(
    "fault",
    [
        *map(answer, (400, 401, 404, 429, 500, 503)),
        lambda handler: handler.send(200, "a page, and no stream"),
        lambda handler: None,
        after(0),
        after(0, lambda handler: handler.event("{not JSON")),
        after(0, lambda handler: handler.event({"choices": [{"delta": {"content": 5}}]})),
        after(0, lambda handler: handler.event({"error": {"message": "out of memory"}})),
    ],
)
def test_a_failure_before_the_first_token_goes_elsewhere(fleet, fault):
    fleet.first.faults = [fault]
    reply = stream(fleet, ask(tools=TOOLS))
    assert reply.text == reply.result.text == TEXT
    assert reply.workers[0] == "first" != reply.workers[-1]


def test_a_redirect_isnt_followed(fleet):
    with StandIn() as elsewhere:
        fleet.first.faults = [answer(307, location=f"{elsewhere.url}/v1/chat/completions")]
        assert stream(fleet, ask()).text == TEXT
        assert not elsewhere.requests
    assert "redirects aren't followed" in fleet.server.log


def test_an_upstreams_error_is_quoted_as_text_and_without_its_key(fleet):
    fleet.first.faults = [answer(400, "\x1b[2J upstream-key " + "x" * 9999)]
    details = stream(fleet, ask(device="first")).error.details()
    assert "answered 400:  [2J *** x" in details and len(details) < 400


def test_an_upstreams_error_stays_out_of_the_status(fleet):
    fleet.first.faults = [answer(503, "it can't read: my secret")]
    assert stream(fleet, ask()).text == TEXT
    assert "my secret" in fleet.server.log
    assert "my secret" not in str(fleet.workers())


@pytest.mark.parametrize("then", [die, lambda handler: None, lambda it: it.event("{")])
def test_a_reply_goes_on_from_its_ids_where_the_templates_match(fleet, then):
    fleet.first.faults = [after(10, then)]
    reply = stream(fleet, ask(params={"max_tokens": 30}))
    assert reply.text == reply.result.text == TEXT[:30]
    assert reply.workers == ["first", "second"] and not reply.ids
    (resumed,) = fleet.second.requests
    assert resumed.body["prompt"][-10:] == list(map(ord, TEXT[:10]))
    assert (reply.result.usage.prompt_tokens, reply.result.usage.completion_tokens) == (52, 30)


def test_with_tools_on_offer_its_text_is_continued_as_often_as_it_takes(fleet):
    fleet.first.faults, fleet.second.faults = [after(10)], [after(5)]
    reply = stream(fleet, ask(tools=TOOLS, params={"max_tokens": 30}))
    assert reply.text == reply.result.text == TEXT[:30]
    assert reply.workers[:2] == ["first", "second"] and "plain" not in reply.workers
    assert fleet.second.requests[0].body["messages"][1:] == [
        {"role": "assistant", "content": TEXT[:10]}
    ]
    assert (reply.result.usage.prompt_tokens, reply.result.usage.completion_tokens) == (52, 30)


def test_ids_dont_cross_to_another_template(fleet):
    def formats():
        return {it.models[0].resumption.prompt_format for it in fleet.workers().values()}

    fleet.second.system, fleet.second.context = "Be kind.", 999
    wait_until(lambda: len(formats()) == 3)
    fleet.first.faults = [after(10, die)]
    assert stream(fleet, ask()).text == TEXT
    assert fleet.second.requests[0].body["continue_final_message"]
    fleet.second.reset()
    wait_until(lambda: len(formats()) == 2)


def test_ids_that_ran_ahead_of_the_text_arent_used(fleet):
    def ahead(handler):
        handler.event({"choices": [{"delta": {"content": "T"}, "token_ids": [84, 104]}]})

    fleet.first.faults = [after(0, ahead)]
    assert stream(fleet, ask()).text == TEXT
    assert fleet.second.requests[0].body["messages"][-1]["content"] == "T"


@pytest.mark.parametrize(
    ("fields", "delta", "why"),
    [
        ({"constraint": {"json_object": True}}, {"content": "{"}, "it is held to a grammar"),
        ({}, {"reasoning": "Hm"}, "it had not begun its answer"),
        ({"tools": TOOLS}, {"tool_calls": [{"function": {"name": "look"}}]}, "begun a tool call"),
    ],
)
def test_a_reply_that_cant_go_on_ends_with_the_reason(fleet, fields, delta, why):
    fleet.first.deltas, fleet.first.faults = [delta], [after(1)]
    reply = stream(fleet, ask(**fields))
    assert reply.error.code() is Code.UNAVAILABLE and why in reply.error.details()
    assert reply.workers == ["first"]


def test_a_plain_server_isnt_asked_to_continue(fleet):
    fleet.plain.faults = [after(10)]
    reply = stream(fleet, ask(device="plain"))
    assert reply.text == TEXT[:10] and "can't continue a message" in reply.error.details()


def test_cancelling_reaches_the_upstream(fleet):
    fleet.first.faults = [after(1, hang)]
    call = fleet.server.stub.Generate(ask(), metadata=[("x-api-key", "ann")])
    next(event for event in call if event.token.text)
    call.cancel()
    assert fleet.first.hung_up.wait(25)  # The stand-in gives up by itself at 30.


def test_a_request_that_is_never_answered_holds_up_no_other(fleet):
    fleet.second.faults = [hang]
    stuck = fleet.server.stub.GenerateOnce.future(
        ask(device="second"), metadata=[("x-api-key", "ann")]
    )
    wait_until(lambda: fleet.second.requests)
    assert stream(fleet, ask(device="second")).text == TEXT
    reply = stuck.result()
    assert reply.result.text == TEXT and reply.route.failovers == 1
    assert "sent nothing for 2 s, the limit (timeout)" in fleet.server.log


def test_an_upstream_that_freezes_loses_no_reply_and_is_shown_as_down(fleet):
    def freeze(handler):
        handler.stand_in.thawed.clear()
        hang(handler)

    fleet.first.faults = [after(10, freeze)]
    assert stream(fleet, ask()).text == TEXT
    first = fleet.workers()["first"]
    assert first.health == router_pb2.WORKER_HEALTH_DOWN and "hasn't answered" in first.last_error


def test_a_killed_adapter_loses_no_reply_and_comes_back(fleet):
    pid = fleet.workers()["first"].pid
    fleet.first.faults = [after(10, hang)]
    call = fleet.server.stub.Generate(ask(), metadata=[("x-api-key", "ann")])
    begun = next(event for event in call if event.token.text).token.text
    os.kill(pid, signal.SIGKILL)
    assert begun + "".join(event.token.text for event in call) == TEXT
    wait_until(lambda: fleet.workers()["first"].pid not in (0, pid))


def test_a_worker_stands_for_an_upstream_with_mutual_tls_and_a_key_from_a_variable(tmp_path):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.configure_trust(tls)
    tls.verify_mode = ssl.CERT_REQUIRED
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("layaway").private_key_and_cert_chain_pem.write_to_path(
        tmp_path / "us.pem"
    )
    with StandIn(key="secret", tls=tls) as secure:
        upstream = {"url": secure.url, "api_key_variable": "THEIR_KEY", "tls_ca": "ca.pem"}
        upstream |= {"tls_cert": "us.pem", "tls_key": "us.pem"}
        with Process(tmp_path, "worker", env={"THEIR_KEY": "secret"}, upstream=upstream) as worker:
            assert worker.stub.GenerateOnce(ask()).result.text == TEXT
            with pytest.raises(grpc.RpcError, match="can't honour Unload"):
                worker.stub.Unload(worker_pb2.ModelRequest())
            with pytest.raises(grpc.RpcError, match="can't honour SaveState"):
                list(worker.stub.SaveState(pb.SaveStateRequest(session="s")))
            secure.key = "rotated"
            outage = wait_until(lambda: worker.stub.GetInfo(worker_pb2.GetInfoRequest()).outage)
            assert "check its api_key" in outage and "secret" not in outage + worker.log


def test_the_tokens_of_a_reply_that_is_cut_off_are_counted(tmp_path):
    with StandIn() as stand_in, Process(tmp_path, "worker", upstream=stand_in.url) as worker:
        stand_in.faults = [after(5)]
        with pytest.raises(grpc.RpcError):
            worker.stub.GenerateOnce(ask())
        assert worker.metric("layaway_worker_generated_tokens_total", model="m") == 5


def test_only_a_session_on_an_upstream_is_one_that_cant_be_saved(tmp_path):
    def saving(session):
        with pytest.raises(grpc.RpcError) as refusal:
            list(router.stub.SaveState(pb.SaveStateRequest(session=session)))
        return refusal.value.code()

    with (
        StandIn() as stand_in,
        Process(tmp_path, "worker", upstream=stand_in.url) as adapter,
        Process(tmp_path, "worker", "--device=cpu", models={"own": scripted()}) as ours,
        Process(tmp_path, "router", worker=[adapter.address, ours.address]) as router,
    ):
        wait_until(lambda: len(router.stub.ListModels(router_pb2.ListModelsRequest()).models) == 2)
        router.stub.GenerateOnce(ask(session="theirs"))
        assert saving("unknown") is Code.NOT_FOUND
        assert saving("theirs") is Code.UNIMPLEMENTED


def test_the_adapter_sends_its_headers_before_the_first_token(tmp_path):
    with StandIn() as stand_in, Process(tmp_path, "worker", upstream=stand_in.url) as worker:
        go_on = threading.Event()

        def finish(handler):
            go_on.wait()
            handler.event({"choices": [{"delta": {"content": "a"}, "finish_reason": "stop"}]})

        stand_in.faults = [after(0, finish)]
        call = worker.stub.Generate(ask(), timeout=60)
        call.initial_metadata()
        go_on.set()
        assert [event.WhichOneof("event") for event in call] == ["token", "result"]
