"""The example compiled model, built from a tiny checkpoint, sound or with one fault."""

import os
import runpy
import subprocess
from pathlib import Path

from tests.support.checkpoints import write_checkpoint

EXAMPLE = Path(__file__).parents[2] / "worker_service" / "examples" / "ck"
FAULTS = Path(__file__).with_name("ck_faults.c")
TRIGGER = "~"
"""The faults CRASH and DAMAGE_CANARY strike when a prompt ends with this."""

export = runpy.run_path(str(EXAMPLE / "export.py"))["export"]


def build_model(folder, seed=0, context=2048, **config):
    """Returns its settings, as the table `[models.NAME]`. Its vocabulary is that of `ggufs`."""
    checkpoint = write_checkpoint(Path(folder) / "checkpoint", seed, **config)
    export(str(checkpoint), Path(folder), context)
    return {
        "backend": "ck",
        "source": str(Path(folder) / "weights.bin"),
        "library": _compile(EXAMPLE / "llama.c", Path(folder) / "libmodel.so"),
        "tokenizer": str(checkpoint),
    }


def with_fault(settings, fault):
    """The same model from another library. ck_faults.c lists the faults."""
    library = Path(settings["library"]).with_name(f"lib{fault.lower()}.so")
    return settings | {"library": _compile(FAULTS, library, f"-D{fault}")}


def _compile(source, library, *flags):
    compiler = [os.environ.get("CC", "cc"), "-std=c11", "-O1", "-fopenmp-simd", "-Wall", "-Wextra"]
    paths = [f"-I{EXAMPLE}", f"-I{library.parent}", source, "-o", library]
    subprocess.run([*compiler, "-shared", "-fPIC", *flags, *paths, "-lm"], check=True)
    return str(library)
