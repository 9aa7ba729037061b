#!/bin/sh
# Installs Layaway into a virtual environment. `make install` and `make demo` run it.
#
#   PYTHON      the interpreter; python3 by default
#   VENV        the environment; .venv by default
#   EXTRAS      dev, the default, includes the development tools; all leaves them out
#   BACKEND     cpu, cuda, vulkan or metal; by default the last one built there, or else cpu
#   CMAKE_ARGS  further options for llama.cpp's build
set -eu
cd "$(dirname "$0")/.."

python=${PYTHON:-python3}
venv=${VENV:-.venv}
extras=${EXTRAS:-dev}

if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "Layaway needs Python 3.11 or later. Name one with: make install PYTHON=python3.12" >&2
    exit 1
fi
[ -x "$venv/bin/pip" ] || "$python" -m venv "$venv"

# The command comes first, or else pip would compile a stock llama.cpp for the worker's extra.
"$venv/bin/pip" install --quiet --editable .
"$venv/bin/layaway" build ${BACKEND:+--backend "$BACKEND"}
"$venv/bin/pip" install --quiet --editable ".[$extras]"
# pip compiles only what it copies, and where Python may not write bytecode, every start would.
"$venv/bin/python" -m compileall -q ./*/layaway

# The Makefile's stamps.
touch "$venv/runnable"
[ "$extras" != dev ] || touch "$venv/installed"
"$venv/bin/layaway" devices
