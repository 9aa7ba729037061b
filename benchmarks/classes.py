"""What knowing requests' classes is worth in a burst: short answers overtake long ones.

Without classes the router takes shorter prompts first. That sorts a burst just as well when every
task is worded at more length than the questions, so the tasks come in two wordings.
"""

import statistics
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from functools import partial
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
TERSE_TASKS = (
    "Write a story about a lighthouse.",
    "Explain how vaccines work.",
    "Write a letter to my landlord.",
    "Describe a market in autumn.",
    "Write an essay on trees in cities.",
    "Give me detailed job interview advice.",
    "Explain the French Revolution.",
    "Write a blog post about baking bread.",
    "Write merge sort in Python.",
    "Compare village life with city life.",
    "Write a wedding speech.",
    "Write a bash script for nightly backups.",
)
WORDY_TASKS = (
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


def _burst(router: Process, tasks: tuple[str, ...], order: int) -> float:
    prompts, salt = [*QUESTIONS, *tasks], uuid.uuid4().hex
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
        routers, rows = {"with": knowing, "without": blind}, []
        for wording, tasks in {"like the questions": TERSE_TASKS, "longer": WORDY_TASKS}.items():
            means = medians({name: partial(_burst, each, tasks) for name, each in routers.items()})
            gain = means["without"] / means["with"]
            rows.append((wording, means["without"], means["with"], f"{gain:.2f}x"))
    print_table(
        f"Mean seconds in a burst of {len(QUESTIONS)} questions and as many writing tasks on "
        f"{_SLOTS} slots, classed by the first tier, {model_path('360M').name} ({machine()})",
        ("tasks' length", "without classes", "with classes", "gain"),
        rows,
    )


if __name__ == "__main__":
    main()
