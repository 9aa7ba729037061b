"""Perplexity with our kernels and with llama.cpp's own, on Python's language reference."""

from collections.abc import Iterator
from pydoc_data.topics import topics

import numpy as np
from scipy.special import log_softmax
from scipy.stats import sem

from benchmarks.harness import model_path, print_table
from benchmarks.steps import activated
from layaway.worker.backends.base import Chunk, Context
from tests.native.ggml import stock_kernels

WINDOW = 1024
# Q8_0 weights have ggml round activations to 8 bits, which magnifies any change in a last bit, so
# they need more text. F16 weights show the attention kernel without that noise.
WINDOWS = {"q8_0": 32, "f16": 6}
# Attention has one path for prefill and another for a few tokens.
STEPS = (64, 16)


def losses(context: Context, tokens: list[int], step: int) -> np.ndarray:
    """Each token's negative log-probability."""
    found = []
    for first in range(0, len(tokens) - WINDOW, WINDOW):
        context.trim(0, 0)
        for at in range(first, first + WINDOW, step):
            logits = context.decode([Chunk(0, at - first, tokens[at : at + step], step)])
            found.extend(-log_softmax(logits, axis=1)[range(step), tokens[at + 1 : at + step + 1]])
    return np.array(found, np.float64)


def measure(weights: str) -> Iterator[list]:
    with activated(model_path(quant=weights), ctx=WINDOW, slots=1) as (_, vocabulary, context):
        count = WINDOWS[weights] * WINDOW
        tokens = vocabulary.tokenize("\n".join(topics.values())[: 8 * count])[: count + 1]
        for step in STEPS:
            with stock_kernels():
                stock = losses(context, tokens, step)
            ours = losses(context, tokens, step)
            perplexities = [f"{np.exp(each.mean()):.4f}" for each in (stock, ours)]
            change = f"{np.expm1((ours - stock).mean()):+.3%}"
            yield [
                weights.upper(),
                WINDOWS[weights],
                step,
                *perplexities,
                change,
                f"{sem(ours - stock):.3%}",
            ]


def main() -> None:
    rows = [row for weights in WINDOWS for row in measure(weights)]
    header = ["Weights", "Windows", "Tokens a step", "Stock", "Ours", "Change", "Standard error"]
    print_table(f"Perplexity over windows of {WINDOW:,} tokens", header, rows)
