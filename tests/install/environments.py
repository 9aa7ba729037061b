"""Virtual environments that hold only what is installed into them."""

import os
import subprocess
import sys
import tomllib
import venv

from packaging.requirements import Requirement

from tests.support.stack import ROOT, Process

PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def run(*command, **variables):
    """Returns what it printed."""
    env = os.environ | {"PYTHONPATH": ""} | variables
    done = subprocess.run(list(map(str, command)), env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def requirements(*extras):
    """What the package and these extras name, apart from Layaway itself."""
    project = PYPROJECT["project"]
    lines = [line for extra in extras for line in project["optional-dependencies"][extra]]
    parsed = map(Requirement, project["dependencies"] + lines)
    return [each for each in parsed if each.name != "layaway"]


def write_floors(path, requirements):
    """A file of constraints that holds each requirement at its lowest version."""
    with path.open("w") as file:
        for each in requirements:
            (floor,) = (clause.version for clause in each.specifier if clause.operator == ">=")
            print(f"{each.name}=={floor}", file=file)
    return path


class Environment:
    def __init__(self, folder, *pip_arguments, **variables):
        self.folder = folder
        self.python = folder / "bin/python"
        self.layaway = folder / "bin/layaway"
        venv.create(folder, symlinks=True)
        pip = (sys.executable, "-m", "pip", "--python", self.python)
        run(*pip, "install", "--no-compile", *pip_arguments, **variables)

    def process(self, command, *arguments, **settings):
        process = Process(
            self.folder / "run", command, *arguments, env={"PYTHONPATH": ""}, **settings
        )
        process.command[0] = str(self.layaway)
        return process

    def has(self, module):
        code = f"import importlib.util; print(bool(importlib.util.find_spec({module!r})))"
        return run(self.python, "-c", code).strip() == "True"

    def import_all(self, package):
        """Finds an undeclared dependency even of a module that is imported only on demand."""
        (folder,) = self.folder.glob(f"lib/*/site-packages/layaway/{package}")
        paths = (path.relative_to(folder.parents[1]) for path in folder.rglob("[!_]*.py"))
        modules = (".".join(path.with_suffix("").parts) for path in paths)
        run(self.python, "-c", f"import {', '.join(modules)}")
