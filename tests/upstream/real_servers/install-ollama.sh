#!/bin/sh
# Installs conda-forge's CPU build of Ollama where the tests look for it, unless it is there.
set -eu

folder="${XDG_CACHE_HOME:-$HOME/.cache}/layaway/ollama"
if [ ! -x "$folder/bin/ollama" ]; then
    micromamba create --yes --quiet --prefix "$folder" --channel conda-forge "ollama=*=cpu*"
fi
