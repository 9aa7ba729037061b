#!/bin/sh
# For the Dockerfile: compiles the llama.cpp binding that pyproject.toml asks for, with the
# arguments as further CMake options. pyproject.toml and llama.cmake lie beside this file.
set -eu

here=$(dirname "$0")
requirement=$(sed -n 's/^ *"\(llama-cpp-python[^"]*\)",$/\1/p' "$here/pyproject.toml")

CMAKE_ARGS="-DGGML_NATIVE=OFF -DLLAVA_BUILD=OFF -DCMAKE_PROJECT_llama.cpp_INCLUDE=$here/llama.cmake $*" \
    pip install --no-binary llama-cpp-python "$requirement"
