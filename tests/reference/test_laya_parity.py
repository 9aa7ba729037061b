"""Both engines against the `laya` package, on real ModernBERT encoders under a seeded head."""

import os

import pytest

from tests.support.laya import modernbert_stand_in
from tests.support.laya_gate import CASES, ask_reference, assert_within_gate, load

pytestmark = pytest.mark.timeout(1800)


@pytest.fixture(scope="module", params=["base", "large"])
def stand_in(request):
    return modernbert_stand_in(request.param)


@pytest.fixture(scope="module")
def replies(stand_in):
    return ask_reference(stand_in)


@pytest.fixture(scope="module", params=["numpy", "onnx"])
def laya(request, stand_in):
    threads = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 2
    return load(stand_in, request.param, stand_in.parent / "graphs", threads)


@pytest.mark.parametrize("case", CASES)
def test_answers_are_within_the_gate(laya, replies, case):
    error = assert_within_gate(laya, CASES[case], replies[case])
    print(f"worst logit error {error:.1e}")
