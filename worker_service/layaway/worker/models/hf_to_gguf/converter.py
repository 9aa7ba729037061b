"""Runs the installed converter on a staged checkpoint, offline and with no credentials."""

import os
import re
import shutil
from pathlib import Path

from layaway.shared.errors import FailedPrecondition
from layaway.worker.models.conversion.checkpoint import read_tensors, refusing
from layaway.worker.models.hf_to_gguf.installation import Installation
from layaway.worker.models.hf_to_gguf.staging import stage
from layaway.worker.models.hf_to_gguf.steps import StepFailed, run_step
from layaway.worker.models.progress import progress

# No other variable of ours reaches the converter, so no token or key does.
_INHERITED = ("PATH", "LD_LIBRARY_PATH", "OMP_NUM_THREADS")
_PROGRESS_LINE = re.compile(r"Writing: +(?P<percent>\d+)%")
_ERROR_LINE = re.compile(r"ERROR:|[\w.]+(Error|Exception)\b")


def convert(
    installation: Installation, folder: Path, name: str, target: Path, quant: str, *flags: str
) -> None:
    """`quant` is one of `quants.DIRECT`. Hold the lock of the entry that `target` belongs to."""
    with refusing(name):
        tensors = read_tensors(folder)
    # The name is fixed, so that what a killed conversion left is cleared by the next.
    scratch = target.with_name(f"{target.name}.scratch")
    shutil.rmtree(scratch, ignore_errors=True)
    try:
        # The converter names the model after its folder.
        checkpoint = scratch / "checkpoint" / Path(os.path.normpath(name)).name
        stage(folder, tensors, checkpoint)
        command: list[str | Path] = [installation.python, installation.script, checkpoint]
        command += ["--outtype", quant, "--outfile", "model.gguf", *flags]
        total = sum(tensor.size_bytes for tensor in tensors.values())
        _run(command, scratch, f"Converting {checkpoint.name} to {quant}", total)
        (scratch / "model.gguf").replace(target)
    except StepFailed as failure:
        raise FailedPrecondition(
            f"llama.cpp's converter can't convert {name}: {_cause(failure.last_lines)}"
        ) from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _run(command: list[str | Path], scratch: Path, description: str, total_bytes: int) -> None:
    variables = {name: os.environ[name] for name in _INHERITED if name in os.environ}
    # With an empty home, the hub's client finds no saved token and no code that was cached.
    variables |= {"HOME": str(scratch), "HF_HUB_OFFLINE": "1", "PYTHONUTF8": "1"}
    done = 0
    with progress(description, total_bytes) as advance:

        def follow(line: str) -> None:
            nonlocal done
            if written := _PROGRESS_LINE.match(line):
                before, done = done, total_bytes * int(written["percent"]) // 100
                advance(done - before)

        run_step(command, scratch, variables, follow)


def _cause(lines: list[str]) -> str:
    """From the last error on, without the traceback that leads to it."""
    errors = [n for n, line in enumerate(lines) if _ERROR_LINE.match(line)]
    return " ".join(lines[max(errors, default=-1) :])
