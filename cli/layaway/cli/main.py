"""The entry point. It imports little, so that `serve` can start a worker's process at once."""

import sys

from layaway.router.fleet.spawning import SpareProcess
from layaway.shared.runtime.importing import without_collections


def main() -> None:
    spare = SpareProcess()
    try:
        if sys.argv[1:2] == ["serve"]:
            spare.start()
        with without_collections():
            from layaway.cli import commands
        commands.run(spare)
    finally:
        spare.discard()
