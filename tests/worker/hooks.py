"""An operator's hooks, for test_residency.py."""

import sys


def broken(event):
    raise RuntimeError("this hook has a bug")


def licence(event):
    return "its licence has lapsed" if event.model == "vetoed" else None


def farewell(event):
    print(f"unloading {event.model} from {event.device}", file=sys.stderr, flush=True)
