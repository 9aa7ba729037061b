"""A GPU and the CPU behind one router."""

import subprocess

import psutil
import pytest

from layaway.v1 import generation_pb2 as pb
from layaway.v1 import router_pb2
from layaway.v1.worker_pb2 import MODEL_STATE_WARM
from tests.support import ggufs
from tests.support.calls import first_token, greedy, named, refused, reply, restore, save
from tests.support.stack import LAYAWAY, Process


@pytest.fixture(scope="module")
def stack(tmp_path_factory, smol, gpu):
    flags = ("--device", "cpu", "--device", gpu.name, "--ctx", "512", "--slots", "1")
    with Process(tmp_path_factory.mktemp("both"), "serve", f"m={smol}", *flags) as router:
        yield router


def workers(stack):
    return {each.name: each for each in stack.stub.GetStatus(router_pb2.GetStatusRequest()).workers}


def test_both_serve_and_fastest_learns_which_is_slower(stack, gpu):
    seconds = {}
    for device in ("cpu", gpu.name):
        reply(stack.stub, device=device, max_tokens=8)  # A GPU compiles its kernels at first.
        result = reply(stack.stub, "What is the capital of France?", device=device, max_tokens=8)
        seconds[device] = result.timings.decode_seconds
        print(f"\n{device}: {result.text!r}, {7 / seconds[device]:.1f} tokens a second")
        assert (result.worker, "Paris" in result.text) == (device, True)
    answers = [stack.stub.GenerateOnce(greedy(f"Count to {n}.", max_tokens=8)) for n in range(4)]
    print(answers[-1].route.reason)
    assert {answer.route.worker for answer in answers} == {min(seconds, key=seconds.get)}


@pytest.mark.parametrize("to_gpu", [True, False])
def test_a_conversation_moves_and_goes_on(stack, gpu, to_gpu):
    here, there = ("cpu", gpu.name) if to_gpu else (gpu.name, "cpu")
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


def test_status_shows_what_is_on_the_gpu(stack, gpu):
    reply(stack.stub, device=gpu.name, max_tokens=1)
    command = [LAYAWAY, "status", "--address", stack.address]
    shown = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    print(f"\n{shown}")
    assert f"{gpu.name} m {gpu.card_names[0]} 31" in " ".join(shown.split())


def test_deactivating_frees_the_device(stack, gpu):
    def free_bytes():
        """A software driver's device memory is its process's, so there the kernel is asked."""
        if "llvmpipe" not in gpu.description:
            return gpu.free_bytes()
        return -psutil.Process(workers(stack)[gpu.name].pid).memory_info().rss

    target = router_pb2.WorkerModelRequest(worker=gpu.name, model="m")
    stack.stub.Deactivate(target)  # So that WARM's own mapping is counted on both sides.
    held, before = stack.stub.Activate(target).device_bytes, free_bytes()
    status = stack.stub.Deactivate(target)
    freed = free_bytes() - before
    print(f"\ndevice bytes {held} to {status.device_bytes}; the device got back {freed}")
    assert (status.state, status.device_bytes) == (MODEL_STATE_WARM, 0)
    # Metal counts only the asking process's own memory.
    assert gpu.name.startswith("mtl") or freed > 0.8 * held


def test_a_reply_outlives_its_worker_on_the_other_device(stack, gpu):
    request = greedy("Count from 1 to 100.", max_tokens=400, ignore_eos=True, speculation=False)
    pids = {name: each.pid for name, each in workers(stack).items()}
    stream = stack.stub.Generate(request)
    first = next(event.route.worker for event in stream if event.HasField("route"))
    ids = list(first_token(stream).ids)
    psutil.Process(pids[first]).kill()
    *events, last = stream
    ids += [each for event in events for each in event.token.ids]
    print(f"\nfrom {first} to {last.result.worker}: {last.result.text[:60]!r}")
    assert (ids, len(ids)) == (last.result.ids, 400)
    assert {first, last.result.worker} == {"cpu", gpu.name}


def test_the_cpus_worker_opens_no_nvidia_card(tmp_path, tiny_llama, gpu):
    if not gpu.name.startswith("cuda"):
        pytest.skip("only CUDA makes a context on a card that is asked for its memory")
    before = gpu.free_bytes()
    with Process(tmp_path, "worker", f"m={tiny_llama}", device=["cpu"]) as worker:
        worker.stub.Activate(named("m"))
        assert before - gpu.free_bytes() < 50 << 20


def test_a_file_replaced_under_a_warm_model_does_not_reach_the_device(tmp_path, gpu):
    path = ggufs.write_llama(tmp_path / "m.gguf")
    with Process(tmp_path, "worker", f"m={path}", device=[gpu.name]) as worker:
        worker.stub.Load(named("m"))
        ggufs.write_llama(tmp_path / "new.gguf", seed=1).replace(path)
        with refused("FAILED_PRECONDITION", "has changed"):
            worker.stub.Activate(named("m"))
        worker.stub.Unload(named("m"))
        assert reply(worker.stub, max_tokens=1).ids
