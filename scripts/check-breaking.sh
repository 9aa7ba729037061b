#!/bin/sh
# Fails if the protos would break a program written against the last release.
set -eu
cd "$(dirname "$0")/.."

release=$(sed -n 's/^Last release: commit `\([0-9a-f]*\)`.*/\1/p' docs/compatibility.md)
[ -n "$release" ] || { echo "docs/compatibility.md names no last release" >&2; exit 1; }
if [ "$(git rev-list --count HEAD 2>/dev/null || echo 0)" -le 1 ]; then
    echo "This copy has no history, so the protos were not compared with $release." >&2
    exit 0
fi
released=$(mktemp -d)
trap 'rm -r "$released"' EXIT
git archive "$release" protos | tar -x -C "$released"
buf breaking protos --against "$released/protos"
