"""Compiles llama-cpp-python with this folder's additions, and tells which build is installed.

Nothing here loads llama.cpp or needs the worker's extra. So a new environment can compile it once,
before pip would compile the stock one, and a build that can't be loaded can be replaced.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import requires
from importlib.util import find_spec
from pathlib import Path

from layaway.shared.errors import FailedPrecondition, InvalidArgument

SOURCES = Path(__file__).parent

# For each backend: the variable that may name its compiler, the usual name, and where to get it.
_COMPILERS = {
    "cpu": ("CXX", "c++", "llama.cpp is built from source, so install a C++ compiler"),
    "cuda": ("CUDACXX", "nvcc", "install the CUDA toolkit"),
    "vulkan": ("", "glslc", "install the Vulkan SDK"),
    "metal": ("", "xcrun", "Metal needs macOS and Xcode's tools"),
}
# Ninja prints "[12/300]", and Make "[  4%]".
_PROGRESS = re.compile(r"\s*\[ *(\d+)(?:/(\d+)|%)\]")
_ERROR = re.compile(r"\berror:|CMake Error", re.IGNORECASE)


@dataclass(frozen=True)
class LlamaBuild:
    backend: str = "cpu"
    tuned: bool = False
    """Built with Layaway's additions."""
    current: bool = False
    """Built with the additions of this version of Layaway."""


def installed_build() -> LlamaBuild:
    """Read from the binding's own files, so it stays true when pip replaces them."""
    spec = find_spec("llama_cpp")
    if not spec or not spec.origin:
        return LlamaBuild()
    package = Path(spec.origin).parent
    gpus = (name for name in _COMPILERS if name != "cpu" and any(package.glob(f"lib/*-{name}.*")))
    built_from = _read_sources(package / "layaway")  # llama.cmake puts them there.
    return LlamaBuild(next(gpus, "cpu"), bool(built_from), built_from == _read_sources(SOURCES))


def is_installed(backend: str) -> bool:
    # The binding turns Metal on for every build on a Mac.
    backend = "metal" if (backend, sys.platform) == ("cpu", "darwin") else backend
    return installed_build() == LlamaBuild(backend, tuned=True, current=True)


def check_compilers(backend: str) -> None:
    if backend not in _COMPILERS:
        raise InvalidArgument(f"unknown backend {backend!r}; choose {', '.join(_COMPILERS)}")
    for variable, usual, advice in (_COMPILERS["cpu"], _COMPILERS[backend]):
        command = os.environ.get(variable, "").strip() or usual
        # The variable may hold a path with spaces, or a command with arguments.
        if not (shutil.which(command) or shutil.which(command.split()[0])):
            raise FailedPrecondition(f"{command} isn't on PATH; {advice}")


def compile_and_install(backend: str, on_progress: Callable[[int], object]) -> None:
    """Reports progress in percent. pip replaces the old build only once the new one is made."""
    if not find_spec("pip"):
        # uv makes environments without it.
        _run([sys.executable, "-m", "ensurepip"], {}, on_progress)
    options = [f"-DCMAKE_PROJECT_llama.cpp_INCLUDE={SOURCES / 'llama.cmake'}"]
    if backend != "cpu":
        options.append(f"-DGGML_{backend.upper()}=ON")
    variables = {"CMAKE_ARGS": f"{shlex.join(options)} {os.environ.get('CMAKE_ARGS', '')}"}
    # A wheel from an index or from pip's cache wouldn't have been built with these options.
    from_source = ["--no-binary", "llama-cpp-python", "--no-cache-dir", "--force-reinstall"]
    pip = [sys.executable, "-P", "-m", "pip", "install", "--verbose", "--no-deps", *from_source]
    _run([*pip, _requirement()], variables, on_progress)


def _requirement() -> str:
    lines = (line.partition(";")[0].strip() for line in requires("layaway") or ())
    return next(line for line in lines if line.startswith("llama-cpp-python"))


def _run(
    command: list[str], variables: dict[str, str], on_progress: Callable[[int], object]
) -> None:
    lines = []
    with subprocess.Popen(
        command,
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    ) as process:
        for line in process.stdout or ():
            lines.append(line)
            if progress := _PROGRESS.match(line):
                on_progress(100 * int(progress[1]) // int(progress[2] or 100))
    if process.returncode:
        with tempfile.NamedTemporaryFile(
            "w", encoding="utf-8", prefix="layaway-build-", suffix=".log", delete=False
        ) as log:
            log.writelines(lines)
        raise FailedPrecondition(
            f"the build failed: {_first_error(lines)} The whole output is in {log.name}"
        )


def _first_error(lines: list[str]) -> str:
    """With the next line, where CMake gives the reason."""
    at = next((at for at, line in enumerate(lines) if _ERROR.search(line)), len(lines) - 1)
    return " ".join("".join(lines[at : at + 2]).split())[:400].rstrip(".") + "."


def _read_sources(folder: Path) -> dict[Path, bytes]:
    paths = (path for path in folder.rglob("*") if path.suffix in (".cmake", ".cpp", ".h"))
    return {path.relative_to(folder): path.read_bytes() for path in paths}
