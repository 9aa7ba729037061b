"""Runs the `layaway` command that follows, and forks its workers with their imports done.

Imports are most of a worker's start, and a thousand restarts would spend their time on little else.
The children are still whole workers in processes of their own, supervised by the real router.
"""

import multiprocessing
import os
import runpy
import sys
from types import SimpleNamespace

_PRELOADED = [
    "layaway.worker.server",
    "layaway.worker.api.service",
    "layaway.worker.backends.llama.backend",
    "layaway.shared.runtime.child",
    "tests.support.scripted",
]
_forks = multiprocessing.get_context("forkserver")


def _become(arguments: list[str], stdin, stdout) -> None:
    os.setsid()
    os.dup2(stdin.fileno(), 0)
    os.dup2(stdout.fileno(), 1)
    sys.stdin = os.fdopen(0, closefd=False)
    sys.argv = arguments
    runpy.run_module(arguments[0], run_name="__main__")


class ForkedProcess:
    """What the router uses of `subprocess.Popen`, for `python -m MODULE ARGUMENTS`."""

    def __init__(self, command: list[str], **_: object) -> None:
        arguments = command[command.index("-m") + 1 :]
        (its_input, ours_in), (ours_out, its_output) = _forks.Pipe(False), _forks.Pipe(False)
        with its_input, its_output, ours_in, ours_out:
            process = _forks.Process(target=_become, args=(arguments, its_input, its_output))
            process.start()
            self.stdin = os.fdopen(os.dup(ours_in.fileno()), "wb", buffering=0)
            self.stdout = os.fdopen(os.dup(ours_out.fileno()), "rb", buffering=0)
        self.pid, self.kill, self.terminate = process.pid, process.kill, process.terminate
        self.poll, self.wait = lambda: process.exitcode, process.join


if __name__ == "__main__":
    # A worker sets these before its imports, which here have already happened.
    os.environ.update(OPENBLAS_NUM_THREADS="1", RAYON_NUM_THREADS="1", OMP_WAIT_POLICY="passive")
    _forks.set_forkserver_preload(_PRELOADED)

    from layaway.cli.main import main
    from layaway.router.fleet import spawning

    spawning.subprocess = SimpleNamespace(Popen=ForkedProcess, PIPE=None)
    del sys.argv[0]
    main()
