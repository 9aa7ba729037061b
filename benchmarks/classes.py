"""What knowing requests' classes is worth in a burst: short answers overtake long ones."""

import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from random import Random

from benchmarks.harness import machine, medians, model_path, print_table
from layaway.v1 import generation_pb2 as pb
from tests.support.stack import Process

QUESTIONS = (
    "What is the capital of Australia?",
    "How many legs does a spider have?",
    "Who painted the Mona Lisa?",
    "What is 12 times 12?",
    "Which planet is closest to the Sun?",
    "In what year did the Berlin Wall fall?",
    "What is the chemical symbol for gold?",
    "Is a tomato a fruit? Yes or no.",
    "What language is spoken in Brazil?",
    "How many minutes are there in three hours?",
    "Which ocean is the largest?",
    "What is the opposite of ancient?",
)
TASKS = (
    "Write a story about a lighthouse keeper who finds a message in a bottle.",
    "Explain how vaccines train the immune system.",
    "Write a letter to my landlord asking him to repair the heating.",
    "Describe a walk through a market in autumn.",
    "Write an essay on why cities should plant more trees.",
    "Give me detailed advice on preparing for a job interview.",
    "Explain the causes of the French Revolution.",
    "Write a blog post about learning to bake bread.",
    "Write a Python function that merges two sorted lists, and explain it.",
    "Compare living in a village with living in a city.",
    "Write a speech for my sister's wedding.",
    "Write a bash script that backs up a folder every night.",
)
_MAX_TOKENS = 128
_SLOTS = 2


def _burst(router: Process, salt: str, order: int) -> float:
    prompts = [*QUESTIONS, *TASKS]
    Random(order).shuffle(prompts)
    began = time.perf_counter()

    def finish(stream) -> float:
        for _ in stream:
            pass
        return time.perf_counter() - began

    params = pb.Params(max_tokens=_MAX_TOKENS, temperature=0)
    streams = [
        router.stub.Generate(
            pb.GenerateRequest(
                messages=[pb.Message(role="user", content=prompt)], params=params, cache_salt=salt
            )
        )
        for prompt in prompts
    ]
    with ThreadPoolExecutor(len(streams)) as pool:
        return statistics.fmean(pool.map(finish, streams))


def main() -> None:
    settings = {"slots": _SLOTS, "ctx": 512, "preload": True, "share_cores": False}
    with (
        tempfile.TemporaryDirectory() as folder,
        Process(folder, "worker", model_path("360M"), **settings) as worker,
        Process(folder, "scorer") as scorer,
        Process(folder, "router", worker=[worker.address], scorer=scorer.address) as knowing,
        Process(folder, "router", worker=[worker.address]) as blind,
    ):
        means = medians(
            {
                "with classes": lambda number: _burst(knowing, f"with {number}", number),
                "without": lambda number: _burst(blind, f"without {number}", number),
            },
            rounds=3,
        )
    print_table(
        f"A burst of {len(QUESTIONS)} questions and {len(TASKS)} writing tasks on {_SLOTS} slots, "
        f"classed by the built-in classifier, {model_path('360M').name} ({machine()})",
        ("router", "mean latency (s)", "against classes"),
        [(name, mean, mean / means["with classes"]) for name, mean in means.items()],
    )


if __name__ == "__main__":
    main()
