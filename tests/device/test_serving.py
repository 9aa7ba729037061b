"""A second kind of device. docs/devices.md says how to get one from a software driver."""

import psutil
import pytest

from layaway.v1 import generation_pb2 as pb
from layaway.v1 import router_pb2
from layaway.v1.worker_pb2 import MODEL_STATE_WARM
from tests.support import ggufs
from tests.support.calls import greedy, model_status, named, refused, reply, restore, save
from tests.support.contract import Contract
from tests.support.stack import Process


@pytest.fixture(scope="module")
def process(tmp_path_factory, tiny_llama):
    folder = tmp_path_factory.mktemp("vulkan")
    with Process(folder, "worker", f"m={tiny_llama}", ctx=256, device=["vulkan0"]) as worker:
        yield worker


class TestContract(Contract):
    pass


def test_layers_are_fitted_to_the_memory_on_offer(tmp_path, tiny_llama):
    flags = {"ctx": 256, "device": ["vulkan0"]}
    with Process(tmp_path, "worker", f"m={tiny_llama}", **flags) as whole:
        expected = reply(whole.stub, max_tokens=2).ids
        needed = model_status(whole.stub, "m").required_bytes
        assert "2 of 2 layers go to vulkan0" in whole.log
    with Process(tmp_path, "worker", f"m={tiny_llama}", memory_budget=needed // 2, **flags) as half:
        assert reply(half.stub, max_tokens=2, cache_salt="again").ids == expected
        assert "1 of 2 layers go to vulkan0" in half.log
    with Process(tmp_path, "worker", f"m={tiny_llama}", memory_budget=1000, **flags) as none:
        with refused("FAILED_PRECONDITION", "no layer fits"):
            none.stub.Activate(named("m"))
        status = model_status(none.stub, "m")
        assert (status.state, "no layer fits" in status.last_error) == (MODEL_STATE_WARM, True)


@pytest.fixture(scope="module")
def stack(tmp_path_factory, smol):
    flags = ("--device", "cpu", "--device", "vulkan0", "--ctx", "512", "--slots", "1")
    with Process(tmp_path_factory.mktemp("both"), "serve", f"m={smol}", *flags) as router:
        yield router


def workers(stack):
    return {each.name: each for each in stack.stub.GetStatus(router_pb2.GetStatusRequest()).workers}


def test_both_serve_and_fastest_learns_which_is_slower(stack):
    seconds = {}
    for device in ("cpu", "vulkan0"):
        result = reply(stack.stub, "What is the capital of France?", device=device, max_tokens=8)
        seconds[device] = result.timings.decode_seconds
        print(f"\n{device}: {result.text!r}, {7 / seconds[device]:.1f} tokens a second")
        assert (result.worker, "Paris" in result.text) == (device, True)
    answers = [stack.stub.GenerateOnce(greedy(f"Count to {n}.", max_tokens=8)) for n in range(4)]
    print(answers[-1].route.reason)
    assert {answer.route.worker for answer in answers} == {min(seconds, key=seconds.get)}


@pytest.mark.parametrize(("here", "there"), [("cpu", "vulkan0"), ("vulkan0", "cpu")])
def test_a_conversation_moves_and_goes_on(stack, here, there):
    stack.stub.ClearState(pb.ClearStateRequest(all=True))
    turns = [{"role": "user", "content": "My cat is called Biscuit. Say hello to her."}]
    first = reply(stack.stub, messages=turns, device=here, session="cat", max_tokens=6)
    restored = restore(stack.stub, "m", save(stack.stub, "m", "cat"), session="cat", device=there)
    assert (restored.worker, restored.rebuilt) == (there, False)
    turns += [{"role": "assistant", "content": first.text}]
    turns += [{"role": "user", "content": "What is my cat called?"}]
    second = reply(stack.stub, messages=turns, device=there, session="cat")
    reused, total = second.usage.reused_tokens, second.usage.prompt_tokens
    print(f"\n{here} to {there}: {second.text!r}, {reused} of {total} tokens reused")
    assert (reused >= first.usage.prompt_tokens, "Biscuit" in second.text) == (True, True)


def test_deactivating_frees_the_device(stack):
    """The software driver's device memory is its process's, so there the kernel can confirm it."""

    def resident_bytes():
        return psutil.Process(workers(stack)["vulkan0"].pid).memory_info().rss

    target = router_pb2.WorkerModelRequest(worker="vulkan0", model="m")
    stack.stub.Deactivate(target)  # So that WARM's own mapping is counted on both sides.
    held, before = stack.stub.Activate(target).device_bytes, resident_bytes()
    status = stack.stub.Deactivate(target)
    freed = before - resident_bytes()
    print(f"\ndevice bytes {held} to {status.device_bytes}; the process gave back {freed}")
    assert (status.state, status.device_bytes) == (MODEL_STATE_WARM, 0)
    assert "llvmpipe" not in workers(stack)["vulkan0"].description or freed > 0.8 * held


def test_a_file_replaced_under_a_warm_model_does_not_reach_the_device(tmp_path):
    path = ggufs.write_llama(tmp_path / "m.gguf")
    with Process(tmp_path, "worker", f"m={path}", device=["vulkan0"]) as worker:
        worker.stub.Load(named("m"))
        ggufs.write_llama(tmp_path / "new.gguf", seed=1).replace(path)
        with refused("FAILED_PRECONDITION", "has changed"):
            worker.stub.Activate(named("m"))
        worker.stub.Unload(named("m"))
        assert reply(worker.stub, max_tokens=1).ids
