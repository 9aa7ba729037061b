"""Runs the parsers that we wrote under atheris: `python -m tests.fuzz [TARGET...]`.

A target is a module here with `seeds()`, which yields valid inputs, and `check(data)`, which
raises only if the parser is at fault. It may also have `mutate`, a custom mutator for atheris.

A run lasts FUZZ_SECONDS, and a hang is an input that takes HANG_SECONDS. Both are CPU time, so a
busy machine changes neither. The corpus and the inputs that failed stay in .fuzz/TARGET/.
"""

import faulthandler
import importlib
import os
import signal
import subprocess
import sys
import time
import traceback
from pathlib import Path

import atheris

TARGETS = ("gguf_header", "state_envelope", "gbnf", "chat_formats", "requests")
SECONDS = float(os.environ.get("FUZZ_SECONDS", 600))
HANG_SECONDS = 10
FOLDER = Path(".fuzz")


class Run:
    """Goes on after a fault, and keeps one input for each line that raised."""

    def __init__(self, name, check):
        self.name, self.check = name, check
        self.faults, self.inputs = set(), 0
        self.current = (FOLDER / name / "last-input").open("wb", buffering=0)
        self.end = time.process_time() + SECONDS

    def __call__(self, data):
        # A hang or a crash in native code ends the process, and leaves its input here.
        os.pwrite(self.current.fileno(), data, 0)
        self.current.truncate(len(data))
        signal.setitimer(signal.ITIMER_PROF, HANG_SECONDS)
        try:
            self.check(data)
        except BaseException as error:  # A panic in Rust isn't an Exception.
            self.keep(data, error)
        self.inputs += 1
        if time.process_time() > self.end:
            summary = f"{self.inputs} inputs in {SECONDS:.0f} s, {len(self.faults)} faults"
            print(f"{self.name}: {summary}", flush=True)
            os._exit(bool(self.faults))

    def keep(self, data, error):
        frame = traceback.extract_tb(error.__traceback__)[-1]
        fault = f"{type(error).__name__}-{Path(frame.filename).stem}-{frame.lineno}"
        if fault not in self.faults:
            self.faults.add(fault)
            (FOLDER / self.name / fault).write_bytes(data)
            print(f"FAULT {FOLDER / self.name / fault}", file=sys.stderr)
            traceback.print_exception(error)


def fuzz(name):
    with atheris.instrument_imports(include=["layaway", "llguidance"], exclude=["layaway.v1"]):
        target = importlib.import_module(f"tests.fuzz.{name}")
    corpus = FOLDER / name / "corpus"
    corpus.mkdir(parents=True, exist_ok=True)
    for index, seed in enumerate(target.seeds()):
        (corpus / f"seed-{index}").write_bytes(seed)
    faulthandler.register(signal.SIGPROF, chain=True)
    # libFuzzer's own time limits follow the clock, so they are set out of reach.
    flags = ["-timeout=1000000", "-report_slow_units=1000000", "-verbosity=0"]
    flags.append(f"-artifact_prefix={FOLDER / name}/")
    mutator = {"custom_mutator": target.mutate} if hasattr(target, "mutate") else {}
    atheris.Setup([name, str(corpus), *flags], Run(name, target.check), **mutator)
    atheris.Fuzz()


def main(names):
    if len(names) == 1:
        fuzz(names[0])
    # atheris runs only once in a process.
    failed = [name for name in names if subprocess.call([sys.executable, "-m", __package__, name])]
    sys.exit(f"See {FOLDER}/ for: {', '.join(failed)}" if failed else 0)


main(sys.argv[1:] or TARGETS)
