"""How far the router's predicted time for a request is from the true one, by the prompt's length.

The worker is new, so all that it knows of long contexts comes from the requests that are measured.
"""

import argparse
import inspect
import statistics
import tempfile
import time
from random import Random

from benchmarks.harness import machine, model_path, print_table
from benchmarks.texts import handbook
from benchmarks.two_workers import uncached
from layaway.v1 import generation_pb2 as pb
from tests.support.stack import Process

_PROMPT_TOKENS = (50, 110, 250, 550, 1200, 2700, 6000)
_REPLY_TOKENS = 48


def _measure(server: Process, text: str, tokens: int) -> tuple[float, float]:
    """The predicted seconds and the true ones. The router sees text, and guesses its tokens."""
    ids = server.stub.Tokenize(pb.TokenizeRequest(text=text)).ids[:tokens]
    prompt = server.stub.Detokenize(pb.DetokenizeRequest(ids=ids)).text
    began = time.perf_counter()
    route = server.stub.GenerateOnce(uncached(_REPLY_TOKENS, prompt=prompt)).route
    return route.candidates[0].finish_seconds, time.perf_counter() - began


def main() -> None:
    texts = {"prose": handbook(0, 500), "code": inspect.getsource(argparse)[:40_000]}
    cases = [(kind, tokens) for kind in texts for tokens in _PROMPT_TOKENS]
    Random(0).shuffle(cases)
    settings = {"device": ["cpu"], "ctx": 8192, "preload": True}
    with (
        tempfile.TemporaryDirectory() as folder,
        Process(folder, "serve", model_path(), **settings) as server,
    ):
        results = [(*case, *_measure(server, texts[case[0]], case[1])) for case in cases]
    errors = [predicted / true - 1 for *_, predicted, true in results]
    print_table(
        f"Predicted times, in the order sent: the median error is "
        f"{statistics.median(map(abs, errors)):.0%} ({machine()})",
        ("text", "prompt tokens", "predicted (s)", "true (s)", "error"),
        [(*result, f"{error:+.0%}") for result, error in zip(results, errors, strict=True)],
    )


if __name__ == "__main__":
    main()
