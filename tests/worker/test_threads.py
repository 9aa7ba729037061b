"""Where a worker's threads may run."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import psutil
import pytest

from layaway.shared.cores import allowed_cores
from layaway.worker.devices import compute_threads
from layaway.worker.engine import generation
from tests.support.calls import reply
from tests.support.ggufs import write_llama
from tests.support.stack import Process


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux binds threads")
def test_compute_threads_that_fill_the_cores_get_one_each_and_other_threads_get_all(tmp_path):
    cores = set(allowed_cores()[:2])
    if compute_threads(None) < 2 or len(allowed_cores()) > psutil.cpu_count(logical=False):
        pytest.skip("needs two cores, each with one hardware thread")
    model, device = write_llama(tmp_path / "m.gguf"), "cpu@" + "+".join(map(str, cores))
    with Process(tmp_path, "worker", f"m={model}", device=[device], share_cores=False) as worker:
        reply(worker.stub, max_tokens=1)
        masks = [os.sched_getaffinity(each.id) for each in psutil.Process(worker.pid).threads()]
        assert os.sched_getaffinity(worker.pid) == cores
    assert all({core} in masks for core in cores)


@pytest.mark.skipif(len(allowed_cores()) < 2 or sys.platform != "linux", reason="needs two cores")
def test_a_grammars_thread_does_not_share_the_one_core_of_the_thread_that_starts_it():
    def start_from_a_bound_thread():
        os.sched_setaffinity(0, allowed_cores()[:1])
        # Each waits for the others, so the pool must start threads beyond any idle ones.
        count = len(generation._GRAMMAR_THREADS._threads) + 1
        barrier = Barrier(count)

        def cores():
            barrier.wait(30)
            return allowed_cores()

        return [generation._GRAMMAR_THREADS.submit(cores) for _ in range(count)]

    with ThreadPoolExecutor(1) as device:
        started = device.submit(start_from_a_bound_thread).result()
    assert all(each.result() == allowed_cores() for each in started)
