"""Runs the benchmarks named, or all of them, one after another. Run nothing else meanwhile."""

import subprocess
import sys
import time

from benchmarks.harness import machine

NAMES = (
    *("neighbours", "shares", "router_kills"),
    *("coding_session", "long_context", "steps", "perplexity", "hybrid", "default_context"),
    *("throughput", "prefixes", "restore", "decoding", "tools", "workload", "startup", "sampler"),
    *("bursts", "moves", "predictions"),
    *("upstreams", "wheels"),
    *("retrieval", "images"),
    *("placement", "classes", "simulation", "relay", "faults", "scale", "scorer", "entropy"),
)

if unknown := set(sys.argv[1:]).difference(NAMES):
    sys.exit(f"unknown benchmark {', '.join(unknown)}; choose from {', '.join(NAMES)}")
print(machine(), flush=True)
failed = []
for name in sys.argv[1:] or NAMES:
    began = time.monotonic()
    # Each gets a process of its own, so that no thread pool or cache carries over.
    if subprocess.call([sys.executable, "-c", f"from benchmarks.{name} import main; main()"]):
        failed.append(name)
    print(f"\n{name} took {time.monotonic() - began:.0f} s", flush=True)
sys.exit(f"failed: {', '.join(failed)}" if failed else 0)
