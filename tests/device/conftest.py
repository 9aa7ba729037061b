"""The tests of one real device, which `DEVICE` names. docs/testing.md says how to run them."""

import os

import pytest

from layaway.worker.devices import default_spec, find_device


@pytest.fixture(scope="session")
def device():
    return find_device(os.environ.get("DEVICE") or default_spec())


@pytest.fixture(scope="session")
def gpu(device):
    if device.is_cpu:
        pytest.skip("this needs a GPU")
    return device
