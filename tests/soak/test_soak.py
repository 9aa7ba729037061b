"""`layaway serve` under mixed load and faults, for SOAK_SECONDS. SOAK_SEED varies the load."""

import os
import statistics
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import psutil
import pytest

from tests.soak.clients import ERRANDS, SLOTS, Client
from tests.soak.disks import start_on_small_disk
from tests.soak.faults import FAULTS, SURVIVOR, Faults
from tests.soak.protocols import Protocols
from tests.support.routing import PINNED, child, status, summary, wait_idle
from tests.support.scripted import scripted
from tests.support.stack import Process, wait_until

SECONDS = float(os.environ.get("SOAK_SECONDS", 1200))
SEED = int(os.environ.get("SOAK_SEED", 0))
CLIENTS = 8
MIB = 1 << 20


@dataclass
class Record:
    failures: list = field(default_factory=list)
    counts: Counter = field(default_factory=Counter)
    samples: dict = field(default_factory=lambda: defaultdict(list))
    """Readings in order of time, by process and measure."""
    children: set = field(default_factory=set)
    survivors: set = field(default_factory=set)
    over_budget: int = 0

    def sample(self, server):
        router, survivor = psutil.Process(server.pid), child(server, SURVIVOR)
        self.children.update(router.children(recursive=True))
        self.survivors.add(survivor.pid)
        for name, process in {"router": router, "worker": survivor}.items():
            self.samples[name, "MiB"].append(process.memory_info().rss / MIB)
            self.samples[name, "descriptors"].append(process.num_fds())
            self.samples[name, "threads"].append(process.num_threads())
        workers = status(server).workers
        self.over_budget += any(w.memory_used_bytes > w.memory_budget_bytes for w in workers)

    def quarters(self, process, measure):
        """The median of each quarter of the run. Caches fill during the first."""
        values = self.samples[process, measure]
        size = len(values) // 4
        return [statistics.median(values[size * n : size * (n + 1)]) for n in range(4)]

    def print(self):
        print(f"\n{len(self.failures)} failures;", dict(sorted(self.counts.items())))
        for key in self.samples:
            print(*key, "by quarter:", *(f"{value:.1f}" for value in self.quarters(*key)))


@pytest.fixture(scope="module")
def machine(tmp_path_factory, tiny_llama):
    """`left` and `right` don't fit together, and the caches are small enough to overflow."""
    pace = {"step_seconds": 0.005, "token_bytes": 512}
    server = Process(
        tmp_path_factory.mktemp("soak"),
        "serve",
        models={
            "main": scripted("main", **pace),
            "left": scripted("left", weight_bytes=400 * MIB, load_seconds=0.05, **pace),
            "right": scripted("right", weight_bytes=400 * MIB, load_seconds=0.05, **pace),
            "crowded": scripted("crowded", token_seconds=0.002),
            "tiny": {"source": tiny_llama, "ctx": 1024},
        },
        device=[SURVIVOR, PINNED],
        threads=1,
        slots=SLOTS,
        memory_budget=600 * MIB,
        state_memory=2 * MIB,
        state_disk=6 * MIB,
        log_level="warning",
    )
    disk = start_on_small_disk(server)
    yield server, disk
    server.stop()


@pytest.fixture(scope="module")
def server(machine):
    return machine[0]


@pytest.fixture(scope="module")
def record(machine):
    server, disk = machine
    record, faults = Record(), Faults(server, disk, SEED)
    clients = [Client(server, f"{SEED}/{number}") for number in range(CLIENTS)]
    calm, over = threading.Event(), threading.Event()
    print(f"\n{SECONDS:.0f} s, seed {SEED}, {type(disk).__name__}, log in {server.log_path}")
    with ThreadPoolExecutor(CLIENTS + 1) as pool:
        loads = [pool.submit(client.run, over) for client in clients]
        try:
            wait_until(lambda: summary(server, SURVIVOR).pid, what="the first worker")
            blows = pool.submit(faults.run, calm, interval=min(12, SECONDS / 20))
            end = time.monotonic() + SECONDS
            while time.monotonic() < end and not blows.done():
                record.sample(server)
                time.sleep(1)
            calm.set()
            blows.result()
        finally:
            calm.set()
            over.set()
    for client, load in zip(clients, loads, strict=True):
        load.result()
        record.failures += client.failures
        record.counts += client.counts
    record.counts += faults.counts
    record.counts["replies"] = int(server.metric("layaway_router_requests_total", outcome="ok"))
    record.counts["failovers"] = int(server.metric("layaway_router_failovers_total"))
    for kind in ("paused", "moved"):
        record.counts[kind] = int(server.metric("layaway_router_interruptions_total", kind=kind))
    loads = server.metric("layaway_worker_load_seconds_count", model="left", state="active")
    record.counts["swaps"] = int(loads) - 2
    record.print()
    return record


def test_every_errand_and_every_fault_happened(record):
    wanted = [*ERRANDS, *FAULTS, "states restored", "failovers", "paused", "moved", "swaps"]
    assert [name for name in wanted if record.counts[name] <= 0] == []


def test_replies_moved_on_every_protocol_and_background_work_was_paused(record):
    wanted = [f"moved over {each}" for each in Protocols.ALL]
    wanted += [f"paused over {each}" for each in Protocols.PLACEABLE]
    assert [name for name in wanted if record.counts[name] <= 0] == []


def test_no_reply_is_lost_or_wrong(record):
    assert record.failures == []


def test_few_sessions_lose_their_state(record):
    assert record.counts["states gone"] < record.counts["states restored"] / 5


def test_models_stay_inside_the_memory_budget(record):
    assert record.over_budget == 0


def test_nothing_is_left_in_flight(record, server):
    wait_idle(server)
    assert server.metric("layaway_router_in_flight_requests") == 0


def test_the_worker_that_was_spared_never_restarted(record):
    assert len(record.survivors) == 1


@pytest.mark.parametrize("process", ["router", "worker"])
@pytest.mark.parametrize(("measure", "slack"), [("MiB", 5), ("descriptors", 4), ("threads", 3)])
def test_resources_are_flat(record, process, measure, slack):
    _, early, _, late = record.quarters(process, measure)
    assert late <= early + slack


def test_the_router_exits_cleanly_and_leaves_no_process(record, server):
    record.children.update(psutil.Process(server.pid).children(recursive=True))
    assert server.stop() == 0
    assert [each for each in record.children if each.is_running()] == []


def test_nothing_logged_a_traceback(record, server):
    assert "Traceback" not in server.log
