"""Our kernels, as llama.cpp calls them. A build without them skips these tests."""

from dataclasses import replace

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from layaway.shared.settings.models import ModelSettings
from layaway.worker.backends.base import Chunk
from layaway.worker.backends.llama.backend import LlamaBackend
from layaway.worker.devices import Device
from layaway.worker.libllama import kernel_simd
from layaway.worker.native.build import installed_build
from tests.native.cases import (
    TOLERANCE,
    Case,
    Stored,
    error,
    product_error,
    random_case,
    random_product,
)
from tests.native.ggml import attend, multiply, stock_kernels

# A tuned build is never skipped, so that one which has lost the kernels fails.
pytestmark = pytest.mark.skipif(
    not (installed_build().tuned or kernel_simd()), reason="needs `layaway build`"
)


def by_stock(case):
    with stock_kernels():
        return attend(case)


def plain_case(width=64, type=Type.F16, tokens=3, **fields):
    """Two sequences behind one prefix. Nobody lists cell 0, or cells from 152 on."""
    random = np.random.default_rng(0)
    cells = np.full((2, 256), -1, np.int32)
    cells[:, :149], cells[:, 149] = np.arange(1, 150), [150, 151]
    mask = np.where(cells < 0, -np.inf, 0).astype(np.float16)[:, None].repeat(tokens, axis=1)
    keys, values = (Stored.of(random.normal(size=(160, 2, width)), type) for _ in range(2))
    queries = random.normal(size=(2, tokens, 4, width)).astype(np.float32)
    return replace(Case(queries, keys, values, cells, mask, None, 0.125, 0, 2), **fields)


def test_attention_is_within_rounding_of_exact_and_no_further_off_than_stock():
    for seed in range(200):
        case = random_case(seed)
        ours, stock = error(case, attend(case)), error(case, by_stock(case))
        assert ours < TOLERANCE, seed
        # With F16 keys both compute in float32, and differ only in how their sums round.
        assert ours <= stock + (TOLERANCE / 2 if case.keys.type == Type.F16 else 0), seed


@pytest.mark.parametrize("type", [Type.F16, Type.Q8_0])
def test_our_attention_is_what_runs(type):
    case = plain_case(type=type)
    assert not np.array_equal(attend(case), by_stock(case))


@pytest.mark.parametrize(
    "fields",
    [{"width": 32}, {"width": 72}, {"width": 576}, {"alibi": 8}]
    + [{"type": type} for type in (Type.F32, Type.BF16, Type.Q4_0)],
    ids=str,
)
def test_attention_that_is_not_covered_goes_to_stock(fields):
    case = plain_case(**fields)
    assert np.array_equal(attend(case), by_stock(case))


@pytest.mark.parametrize("tokens", [1, 40])
def test_nan_in_cells_that_a_sequence_does_not_list_leaves_it_alone(tokens):
    case = plain_case(tokens=tokens)
    clean = attend(case)
    for cache in (case.keys, case.values):
        cache.data[0] = cache.data[151:] = 0xFF
    output = attend(case)
    assert np.array_equal(output[0], clean[0])
    assert np.isnan(output[1]).all()


@pytest.mark.parametrize("tokens", [1, 40])
def test_nan_in_cells_that_the_mask_hides_leaves_a_query_alone(tokens):
    """Sequences that have unequal numbers of tokens in a step share one list of cells."""
    case = plain_case(tokens=tokens)
    case.mask[:, :, 100:] = -np.inf
    clean = attend(case)
    for cache in (case.keys, case.values):
        cache.data[101:] = 0xFF
    assert np.array_equal(attend(case), clean)


@pytest.mark.parametrize("tokens", [1, 40])
def test_scores_far_beyond_the_range_of_exp_pick_the_best_cell(tokens):
    case = plain_case(tokens=tokens, scale=1e6)
    listed = case.cells[0, :150]
    best = listed[np.argmax(case.keys.values[listed, 0] @ case.queries[0, 0, 0])]
    assert attend(case)[0, 0, 0] == pytest.approx(case.values.values[best, 0])


def test_a_q8_0_product_is_within_rounding_of_exact():
    for seed in range(100):
        weights, activations, threads = random_product(seed)
        output = multiply(weights, activations, threads)
        assert product_error(weights, activations, output) < TOLERANCE, seed


@pytest.mark.parametrize(("rows", "tokens"), [(31, 2), (32, 1)])
def test_a_product_that_is_not_covered_goes_to_stock(rows, tokens):
    random = np.random.default_rng(0)
    operands = [Stored.of(random.normal(size=(n, 256)), Type.Q8_0) for n in (rows, tokens)]
    with stock_kernels():
        stock = multiply(*operands, threads=2)
    assert np.array_equal(multiply(*operands, threads=2), stock)


@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
def test_a_real_model_predicts_as_with_stock_behind_a_shared_prefix(smol, kv_type):
    settings = ModelSettings(source=str(smol), ctx=256, kv_type_k=kv_type, kv_type_v=kv_type)
    backend = LlamaBackend(settings, Device())
    backend.inspect()
    text = "One, two, three, four, five, six, seven, eight, nine, ten. " * 4
    tokens = backend.load().tokenize(text)

    def probabilities():
        context = backend.activate(1 << 32)
        context.decode([Chunk(0, 0, tokens[:70], 0)])
        assert context.copy(0, 1, 66)
        chunks = [Chunk(0, 70, tokens[70:73], 3), Chunk(1, 66, tokens[66:69], 3)]
        odds = np.exp(context.decode(chunks))
        context.close()
        return odds / odds.sum(axis=1, keepdims=True)

    ours = probabilities()
    with stock_kernels():
        stock = probabilities()
    backend.unload()
    assert list(ours.argmax(axis=1)) == [*tokens[71:74], *tokens[67:70]]
    assert np.abs(ours - stock).max() < 0.02
