"""Where a worker's threads may run."""

import os
import sys

import psutil
import pytest

from layaway.shared.cores import allowed_cores
from layaway.worker.devices import compute_threads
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
