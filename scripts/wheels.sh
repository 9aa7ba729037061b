#!/bin/sh
# Makes wheels of Layaway and all that it needs, for machines with no compiler. `make wheels` runs it.
#
#   PYTHON      the interpreter; python3 by default
#   BACKEND     cuda or vulkan adds that kind of GPU
#   CMAKE_ARGS  further options for llama.cpp's build
set -eu
cd "$(dirname "$0")/.."

wheels=dist/wheels
tools=$(mktemp -d)
trap 'rm -r "$tools"' EXIT
"${PYTHON:-python3}" -m venv "$tools"

options="'-DCMAKE_PROJECT_llama.cpp_INCLUDE=$PWD/worker_service/layaway/worker/native/llama.cmake'"
options="$options -DLAYAWAY_PORTABLE=ON"
case ${BACKEND:-cpu} in
    cpu) ;;
    cuda) options="$options -DGGML_CUDA=ON" ;;
    vulkan) options="$options -DGGML_VULKAN=ON" ;;
    *) echo "unknown backend $BACKEND; choose cpu, cuda or vulkan" >&2; exit 2 ;;
esac

echo "Building llama.cpp for every x86-64 processor. This takes about three times as long as make install."
rm -rf "$wheels"
# A wheel from an index or from pip's cache wouldn't have been built with these options.
CMAKE_ARGS="$options ${CMAKE_ARGS:-}" "$tools/bin/pip" wheel --quiet --no-cache-dir \
    --no-binary llama-cpp-python --wheel-dir "$wheels" ".[all]"
echo "Copy $wheels to the other machine, and run there:"
echo "    pip install --no-index --find-links wheels 'layaway[all]'"
