import asyncio
import inspect
import json
import socket
import time

import pytest

from layaway.client import (
    AsyncClient,
    Client,
    DeadlineExceeded,
    FailedPrecondition,
    InvalidArgument,
    NotFound,
    Options,
    PermissionDenied,
    Raw,
    Reply,
    TooLong,
    Unauthenticated,
    Unavailable,
    build_request,
)
from layaway.router.joining.tokens import JoinToken
from layaway.shared.errors import ConfigurationError
from layaway.v1 import generation_pb2 as pb
from layaway.v1 import router_pb2, worker_pb2
from tests.support.scripted import scripted
from tests.support.stack import Process, free_ports, wait_until


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    models = {
        "toy": scripted(ctx=512, token_bytes=1 << 16),
        "slow": scripted(step_seconds=0.02, ctx=100_000),
    }
    folder = tmp_path_factory.mktemp("client")
    keys = {"api_key": "user", "operator_key": "operator"}
    ports = dict(zip(("join_port", "fleet_port"), free_ports(2), strict=True))
    with Process(folder, "serve", "--device=cpu", models=models, **keys, **ports) as process:
        yield process


class Blocking:
    """An AsyncClient whose calls block, so that one test serves both clients."""

    def __init__(self, runner, client):
        self._runner, self._client = runner, client

    def __getattr__(self, name):
        return lambda *args, **kwargs: self._runner.run(
            getattr(self._client, name)(*args, **kwargs)
        )


@pytest.fixture(params=["blocking", "asyncio"])
def connect(request, stack):
    async def make(address, **arguments):
        return AsyncClient(address, **arguments)

    def connect(address=stack.address, api_key="operator", **arguments):
        if request.param == "blocking":
            made.append(Client(address, api_key=api_key, **arguments))
        else:
            made.append(Blocking(runner, runner.run(make(address, api_key=api_key, **arguments))))
        return made[-1]

    made = []
    with asyncio.Runner() as runner:
        yield connect
        for client in made:
            client.close()


def test_a_reply_says_what_was_written_and_where(connect):
    client = connect()
    reply = client.generate("say(hello)", stop="lo")
    assert (reply.text, reply.finish_reason, reply.route.worker) == ("hel", "stop", "cpu")
    assert client.route("Hi").worker == "cpu"
    assert client.generate(Raw("say(x)")).text == client.generate(Raw(list(b"say(x)"))).text == "x"


def test_constraints_and_tools_take_plain_values(connect):
    client = connect()
    assert client.generate("Hi", choices=["yes"]).text == "yes"
    assert json.loads(client.generate("Hi", json_schema={"const": [1]}).text) == [1]
    schema = {"type": "object", "properties": {}, "additionalProperties": False}
    tools = [{"name": "ping", "parameters": schema}]
    reply = client.generate(
        "Hi", model="slow", tools=tools, tool_choice="ping", parallel_tool_calls=False
    )
    assert [call.name for call in reply.message.tool_calls] == ["ping"]


def test_a_batch_returns_each_failure_in_its_place(connect):
    good, bad = connect().batch(["say(x)", build_request("Hi", model="absent")])
    assert good.text == "x"
    assert isinstance(bad, NotFound)


def test_a_string_in_place_of_a_list_is_one_entry_and_not_its_letters(connect):
    client = connect()
    assert [reply.text for reply in client.batch("say(x)")] == ["x"]
    assert client.generate("Hi", choices="yes").text == "yes"


def test_tokens_templates_scores_and_vectors(connect):
    client = connect()
    assert client.detokenize(client.tokenize("héllo")) == "héllo"
    assert client.apply_template("Hi").endswith("Hi<|im_end|>\n<|im_start|>assistant\n")
    assert len(client.evaluate_logprobs("xyz").logprobs) == 2
    assert [len(client.embed(texts)) for texts in ("one", ["one", [1, 2]])] == [1, 2]


def test_a_state_larger_than_a_message_part_is_saved_and_restored(connect):
    client = connect()
    chat = [{"role": "user", "content": "Remember this. " * 4}]
    chat += [client.generate(chat, session="s", max_tokens=4).message, chat[0]]
    state = client.save_state("s")
    assert len(state) > 4 << 20
    assert client.clear_state(None) > 0
    with pytest.raises(NotFound):
        client.save_state("s")
    restored = client.restore_state(state, "s")
    assert client.generate(chat, max_tokens=1).usage.reused_tokens >= restored.tokens - 1 > 0


def test_a_state_is_any_kind_of_bytes_and_nothing_else(connect):
    client = connect()
    client.generate("say(x)", session="kinds")
    assert client.restore_state(bytearray(client.save_state("kinds"))).tokens > 0
    with pytest.raises(InvalidArgument, match="bytes from save_state, not a str"):
        client.restore_state("kinds")


def test_only_an_operator_changes_a_models_state(connect):
    client = connect()
    steps = (client.unload, client.load, client.activate, client.deactivate)
    names = [worker_pb2.ModelState.Name(step("slow").state) for step in steps]
    assert names == [f"MODEL_STATE_{state}" for state in ("COLD", "WARM", "ACTIVE", "WARM")]
    assert [model.name for model in client.models()] == ["toy", "slow"]
    client.drain("cpu")
    assert client.status().workers[0].health == router_pb2.WORKER_HEALTH_DRAINING
    client.drain("cpu", undo=True)
    with pytest.raises(PermissionDenied):
        connect(api_key="user").unload("slow")


def test_an_operator_adds_updates_and_removes_a_model(connect, tiny_llama):
    client, steps = connect(), []
    added = client.add_model(str(tiny_llama), name="new", aliases=["n"], on_progress=steps.append)
    assert (added, steps[-1].done) == ("new", True)
    assert client.update_model("n") == "new"
    assert client.describe("n").status.name == "new"
    assert client.remove_model("n").model == "new"
    assert [model.name for model in client.models()] == ["toy", "slow"]
    with pytest.raises(NotFound):
        client.update_model("new")
    with pytest.raises(PermissionDenied):
        connect(api_key="user").add_model(str(tiny_llama))


def test_an_operator_reloads_invites_and_revokes(connect):
    client = connect()
    assert client.reload() == router_pb2.ReloadResponse()
    invitation = client.invite(seconds=5)
    assert JoinToken.decode(invitation.token).hosts == tuple(invitation.addresses)
    assert invitation.expires_unix_seconds <= time.time() + 5
    with pytest.raises(NotFound, match="absent"):
        client.revoke("absent")


def test_failures_are_typed(connect):
    with pytest.raises(TooLong) as raised:
        connect().generate("x" * 600, model="toy")
    assert raised.value.tokens > raised.value.context == 512
    with pytest.raises(Unauthenticated):
        connect(api_key="wrong").models()
    with pytest.raises(DeadlineExceeded):
        connect(timeout=0.2).generate("Hi", model="slow")
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        with pytest.raises(Unavailable, match="layaway serve"):
            connect(f"127.0.0.1:{reserved.getsockname()[1]}").status()


def test_a_stream_gives_tokens_then_the_reply_and_leaving_it_cancels(stack, monkeypatch):
    monkeypatch.setenv("LAYAWAY_ADDRESS", stack.address)
    monkeypatch.setenv("LAYAWAY_API_KEY", "user")
    with Client() as client:
        with client.stream("say(xyz)", logprobs=True) as stream:
            assert "".join(token.text for token in stream) == stream.reply.text == "xyz"
        assert len(stream.reply.logprobs) == len(stream.reply.ids)
        with client.stream("Hi", model="slow") as stream:
            next(iter(stream))
            assert (stream.route.worker, client.status().in_flight) == ("cpu", 1)
        wait_until(lambda: client.status().in_flight == 0)
        with pytest.raises(FailedPrecondition):
            _ = stream.reply


async def test_so_does_an_asynchronous_stream(stack):
    async with AsyncClient(stack.address, api_key="user") as client:
        async with client.stream("say(xyz)") as stream:
            assert "".join([token.text async for token in stream]) == stream.reply.text == "xyz"
        with pytest.raises(NotFound):
            await anext(aiter(client.stream("Hi", model="absent")))
        async with client.stream("Hi", model="slow") as stream:
            async for _ in stream:
                break
        async with asyncio.timeout(60):
            while (await client.status()).in_flight:
                await asyncio.sleep(0.02)


def test_the_two_clients_have_the_same_methods():
    def methods(kind):
        public = [name for name in vars(kind) if name == "__init__" or name[0] != "_"]
        return {name: inspect.signature(getattr(kind, name)).parameters for name in public}

    assert methods(Client) == methods(AsyncClient)


def test_every_parameter_and_constraint_is_an_option():
    fields = {*pb.Params.DESCRIPTOR.fields_by_name, *pb.Constraint.DESCRIPTOR.fields_by_name}
    assert fields <= Options.__optional_keys__


def test_a_zero_option_is_sent_and_none_is_not():
    params = build_request("Hi", temperature=0, top_p=None).params
    assert (params.HasField("temperature"), params.HasField("top_p")) == (True, False)


def test_mistakes_are_refused_before_anything_is_sent():
    with pytest.raises(TypeError, match="temprature"):
        build_request("Hi", temprature=1)
    with pytest.raises(InvalidArgument, match="seed"):
        build_request("Hi", seed=-1)
    with pytest.raises(InvalidArgument, match="choices and regex"):
        build_request("Hi", regex="a", choices=["a"])
    with pytest.raises(ConfigurationError, match="gRPC port"):
        Client("http://127.0.0.1:1")


@pytest.mark.parametrize(
    ("input", "options", "message"),
    [
        ({"role": "user", "content": "Hi"}, {}, "messages: give a list of turns"),
        ([{"role": "user", "content": [{"text": "Hi"}]}], {}, "messages: give a list of turns"),
        (Raw([-1]), {}, "token_ids: .*-1"),
        (Raw("\ud83d"), {}, "prompt: "),
        ("Hi", {"tools": [{"type": "function", "function": {}}]}, "tools: each needs its name"),
    ],
)
def test_an_input_of_the_wrong_shape_is_named(input, options, message):
    with pytest.raises(InvalidArgument, match=message):
        build_request(input, **options)


def test_a_reply_keeps_each_workers_attempt():
    attempts = [
        pb.Attempt(worker="a", outcome="unavailable", generated_tokens=14),
        pb.Attempt(worker="b", outcome="ok", generated_tokens=4),
    ]
    result = pb.Result(timings=pb.Timings(attempts=attempts))
    reply = Reply.from_response(pb.GenerateOnceResponse(result=result))
    assert list(reply.timings.attempts) == attempts
