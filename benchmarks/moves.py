"""One move behind a long prompt on real workers, and split prefill on scripted ones."""

import statistics
import tempfile
import time
from itertools import pairwise

from benchmarks.harness import machine, medians, print_table
from benchmarks.texts import handbook
from benchmarks.two_workers import has_two_cores, two_workers, uncached
from layaway.v1 import generation_pb2 as pb
from layaway.v1 import router_pb2
from tests.support.calls import together
from tests.support.routing import fleet, status, until_token, wait_idle, worker
from tests.support.scripted import scripted
from tests.support.stack import Process

_CONTEXT = 4000
_SLOTS = 8
_ROUNDS = 3
_TOKENS_BEFORE, _TOKENS_AFTER = 30, 20
_PREFILLED = "layaway_worker_prefill_tokens_total"


def _watch_a_move(router: Process, source: Process, target: Process, ids: list[int]) -> tuple:
    """A reply shares its worker with seven others, and then an idle worker comes back."""
    router.stub.Drain(router_pb2.DrainRequest(worker="slow"))
    params = pb.Params(max_tokens=600, ignore_eos=True, seed=1, speculation=False)
    stream = router.stub.Generate(pb.GenerateRequest(token_ids=ids, params=params))
    until_token(stream)
    others = [source.stub.Generate(uncached(600)) for _ in range(_SLOTS - 1)]
    prefilled, before, after, moved = target.metric(_PREFILLED), [], [], False
    for event in stream:
        if event.HasField("route"):
            moved = True
            continue
        (after if moved else before).append(time.perf_counter())
        if len(before) == _TOKENS_BEFORE and not moved:
            router.stub.Drain(router_pb2.DrainRequest(worker="slow", undo=True))
        if len(after) == _TOKENS_AFTER:
            break
    for call in (stream, *others):
        call.cancel()
    assert moved, f"the reply didn't move: {status(router).workers}"
    wait_idle(router)
    target.stub.ClearState(pb.ClearStateRequest(all=True))

    spans = status(router).timelines[0].spans
    copy = next(span for span in spans if span.stage == router_pb2.REQUEST_STAGE_MOVE)
    gaps = [1000 * (later - earlier) for earlier, later in pairwise(before + after)]
    switch = len(before) - 1
    return (
        *(statistics.median(gaps[:_TOKENS_BEFORE]), max(gaps[_TOKENS_BEFORE - 1 : switch])),
        *(gaps[switch], statistics.median(gaps[switch + 1 :])),
        *(1000 * copy.seconds, int(target.metric(_PREFILLED) - prefilled)),
    )


def move_behind_a_long_prompt() -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        two_workers(folder, ctx=_CONTEXT + 1024, slots=_SLOTS, busy_loops=0) as workers,
        Process(folder, "router", worker=[each.address for each in workers]) as router,
    ):
        ids = router.stub.Tokenize(pb.TokenizeRequest(text=handbook(0, 400))).ids[:_CONTEXT]
        rows = [_watch_a_move(router, *workers, ids) for _ in range(_ROUNDS)]
    print_table(
        f"A reply behind {len(ids):,} tokens moves between workers of one core ({machine()})",
        (
            *("usual gap before (ms)", "longest during the copy", "at the switch", "usual after"),
            *("the copy (ms)", "tokens computed again"),
        ),
        rows,
    )


def split_prefill() -> None:
    """Each worker is 5 times as fast as the other at one half of the work."""
    speeds = {
        "reads": {"step_seconds": 0.0246, "token_seconds": 0.0004},
        "writes": {"step_seconds": 0.003, "token_seconds": 0.002},
    }

    def seconds(device: str, clients: int) -> float:
        requests = [uncached(80, device, prompt="") for _ in range(clients)]
        for request in requests:
            request.token_ids.extend([97] * 1000)
        results = together(router.stub, requests)
        return statistics.fmean(
            sum(it.queue_seconds + it.elapsed_seconds for it in each.timings.attempts)
            for each in results
        )

    rows = []
    with tempfile.TemporaryDirectory() as folder:
        workers = [
            worker(folder, name, {"m": scripted(token_bytes=23_040, **speed)}, preload=True)
            for name, speed in speeds.items()
        ]
        with fleet(folder, workers) as router:
            for clients in (1, 4):
                times = medians(
                    {it: lambda _, it=it, n=clients: seconds(it, n) for it in (*speeds, "")}
                )
                lead = min(times["reads"], times["writes"]) / times[""]
                rows.append((clients, *times.values(), lead))
    print_table(
        "Prompts of 1,000 tokens and replies of 80, on scripted workers with opposite strengths",
        ("at once", "on the reader (s)", "on the writer", "the router's choice", "lead"),
        rows,
    )


def main() -> None:
    split_prefill()
    if has_two_cores():
        move_behind_a_long_prompt()


if __name__ == "__main__":
    main()
