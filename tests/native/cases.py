"""Seeded problems for the kernels, laid out as llama.cpp lays them out, and their exact answers."""

from dataclasses import dataclass

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import dequantize, quantize

WIDTHS = (64, 64, 80, 96, 112, 128, 128, 192, 256, 512)
# Several times float32's rounding, as a share of the largest value.
TOLERANCE = 5e-6


@dataclass
class Stored:
    type: Type
    data: np.ndarray
    """The last axis is a row's bytes."""

    @classmethod
    def of(cls, values, type):
        return cls(type, quantize(values.astype(np.float32), type).view(np.uint8))

    @property
    def values(self):
        return dequantize(self.data, self.type)


@dataclass
class Case:
    queries: np.ndarray
    """[slice][token][head][width]"""
    keys: Stored
    values: Stored
    """Both [cell][K/V head][width]"""
    cells: np.ndarray | None
    """[slice][column]"""
    mask: np.ndarray | None
    """[slice][token][column]"""
    sinks: np.ndarray | None
    scale: float
    soft_cap: float
    threads: int
    alibi: float = 0

    @property
    def columns(self):
        return len(self.keys.data) if self.cells is None else self.cells.shape[1]

    @property
    def output_shape(self):
        return (*self.queries.shape[:3], self.values.values.shape[2])


def random_case(seed):
    random = np.random.default_rng(seed)

    def one_of(*choices):
        return choices[random.integers(len(choices))]

    def cache(width):
        type = one_of(Type.F16, Type.F16, Type.Q8_0) if width % 32 == 0 else Type.F16
        return Stored.of(random.normal(size=(size, kv_heads, width)), type)

    listed = one_of(True, True, True, False)
    slices = one_of(1, 1, 2, 3, 5, 9, 36) if listed else 1
    tokens = one_of(1, 1, 2, 5, 13, 33, 70) if slices < 5 else one_of(1, 1, 2, 4)
    kv_heads = one_of(1, 2, 3)
    heads = kv_heads * one_of(1, 2, 3, 4, 7, 8)
    width, size = one_of(*WIDTHS), int(random.integers(1, one_of(20, 150, 500)))
    cells = _cell_lists(random, slices, size) if listed else None
    columns = cells.shape[1] if listed else size
    mask = np.stack([one_of(*_MASKS)(random, tokens, columns) for _ in range(slices)])
    if listed:
        mask = np.where(cells[:, None] < 0, -np.inf, mask)
    return Case(
        queries=random.normal(size=(slices, tokens, heads, width)).astype(np.float32),
        keys=cache(width),
        values=cache(one_of(width, width, one_of(*WIDTHS))),
        cells=cells,
        mask=mask.astype(np.float16) if listed or one_of(True, False) else None,
        sinks=one_of(None, random.normal(scale=4, size=heads).astype(np.float32)),
        scale=float(np.float32(one_of(0.2, 1, 4) / width**0.5)),
        soft_cap=one_of(0, 0, 2, 50),
        threads=one_of(1, 2, 2, 3, 4, 7),
    )


def exact(case):
    """In float64, one slice at a time."""
    group = case.queries.shape[2] // case.keys.data.shape[1]
    keys, values = (
        cache.values.astype(np.float64).repeat(group, axis=1).swapaxes(0, 1)
        for cache in (case.keys, case.values)
    )
    outputs = []
    for index, queries in enumerate(case.queries):
        cells = np.arange(case.columns) if case.cells is None else case.cells[index]
        scores = queries.swapaxes(0, 1) @ keys[:, cells].swapaxes(1, 2) * case.scale
        if case.soft_cap:
            scores = case.soft_cap * np.tanh(scores / case.soft_cap)
        weights = np.exp(scores if case.mask is None else scores + case.mask[index])
        totals = weights.sum(axis=2, keepdims=True)
        if case.sinks is not None:
            totals += np.exp(case.sinks.astype(np.float64))[:, None, None]
        outputs.append((weights @ values[:, cells] / np.where(totals, totals, 1)).swapaxes(0, 1))
    return np.stack(outputs)


def error(case, output):
    return np.abs(output - exact(case)).max() / np.abs(case.values.values).max()


def random_product(seed):
    """Q8_0 weights with every byte value, the activations of some tokens, and a thread count."""
    random = np.random.default_rng(seed)
    rows, width = 32 * random.integers(1, [8, 20])
    weights = Stored.of(random.normal(size=(rows, width)), Type.Q8_0)
    # Other quantizers than ggml's may write -128.
    weights.data[weights.data == 0x81] = 0x80
    tokens = random.choice([random.integers(2, 14), random.integers(14, 70)])
    activations = Stored.of(random.normal(size=(tokens, width)) ** 3, Type.Q8_0)
    return weights, activations, int(random.choice([1, 2, 3, 9]))


def product_error(weights, activations, output):
    exact = activations.values.astype(np.float64) @ weights.values.T
    return np.abs(output - exact).max() / np.abs(exact).max()


def _cell_lists(random, slices, size):
    """A shared prefix, of which each slice has some, and cells of each slice's own."""
    order = np.arange(size)
    layout = random.choice(["prefix first", "prefix last", "scattered", "unsorted"])
    if layout != "prefix first":
        order = order[::-1] if layout == "prefix last" else random.permutation(size)
    prefix, rest = np.split(order, [random.integers(size + 1)])
    lists = np.full((slices, size + random.integers(70)), -1, np.int32)
    for index, row in enumerate(lists):
        shared = random.choice([len(prefix), len(prefix), random.integers(len(prefix) + 1)])
        cells = np.concatenate([prefix[:shared], rest[index::slices]])
        row[: len(cells)] = np.sort(cells)
        if layout == "unsorted":
            random.shuffle(row)
    return lists


def _causal(random, tokens, columns, window=np.inf):
    last = random.integers(columns // 2, columns)
    age = np.arange(last - tokens + 1, last + 1)[:, None] - np.arange(columns)
    return np.where((age >= 0) & (age < window), 0, -np.inf)


def _window(random, tokens, columns):
    return _causal(random, tokens, columns, window=random.integers(1, 200))


def _scattered(random, tokens, columns):
    """With finite biases, and some queries that see nothing."""
    hidden = random.random((tokens, columns)) < random.choice([0.1, 0.9, 1], (tokens, 1))
    return np.where(hidden, -np.inf, random.normal(size=(tokens, columns)))


def _open(random, tokens, columns):
    return np.zeros((tokens, columns))


_MASKS = (_causal, _causal, _window, _scattered, _open)
