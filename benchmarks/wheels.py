"""The wheels of `make wheels`, installed with no compiler, beside this machine's own build."""

import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks.harness import medians, model_path, print_table
from benchmarks.servers import Ask, Layaway, turn
from benchmarks.texts import handbook
from benchmarks.throughput import rate
from tests.install.environments import Environment, run
from tests.support.stack import ROOT

WHEELS = ROOT / "dist/wheels"
SLOTS = 4
NO_COMPILER = {"PATH": "", "PYTHONPATH": ""}


def prefill(server: Layaway, number: int) -> float:
    answer = server.over_grpc(Ask([turn("user", handbook(number, 60))], {"max_tokens": 1}))
    return answer.prompt_tokens / answer.seconds


def decode(clients: int, server: Layaway, number: int) -> float:
    return rate(server.over_grpc, clients, "", number, speculation=False)


CASES = {"Prefill": prefill, "1 client": partial(decode, 1), "4 clients": partial(decode, SLOTS)}


def main() -> None:
    if not WHEELS.exists():
        subprocess.run(["make", "wheels"], cwd=ROOT, check=True)
    model, rows = model_path(), []
    with tempfile.TemporaryDirectory() as folder, Layaway(model, SLOTS) as native:
        began = time.perf_counter()
        offline = ("--no-index", "--find-links", WHEELS)
        clean = Environment(Path(folder), *offline, "layaway[all]", **NO_COMPILER)
        portable = Layaway(model, SLOTS, env=NO_COMPILER)
        portable.command[0] = str(clean.layaway)
        with portable:
            ask = Ask([turn("user", "What is the capital of France?")], {"temperature": 0})
            assert "Paris" in portable.over_grpc(ask).text
            print(f"Installed and answered in {time.perf_counter() - began:.0f} s")
            print(run(clean.layaway, "devices"))
            native.over_grpc(ask)
            for case, measure in CASES.items():
                both = {"native": partial(measure, native), "wheels": partial(measure, portable)}
                own, wheels = medians(both, rounds=7).values()
                rows.append([case, own, wheels, f"{wheels / own:.0%}"])
    print_table("Tokens a second", ["Case", "Native build", "Wheels", "Share"], rows)
