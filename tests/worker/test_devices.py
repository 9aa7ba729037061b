"""Finding devices, what they have free, and their speed."""

from dataclasses import dataclass, replace
from random import Random
from types import SimpleNamespace

import psutil
import pytest

from layaway.shared import cores
from layaway.shared.cores import allowed_cores, core_budget
from layaway.shared.errors import ConfigurationError
from layaway.worker import devices, libllama
from layaway.worker.backends.base import Chunk
from layaway.worker.backends.llama.free_cores import FreeCores
from layaway.worker.engine.speed import SpeedModel, StepShape
from layaway.worker.residency.speeds import SpeedStore
from tests.support.scripted import scripted
from tests.support.stack import Process


@dataclass
class Card:
    handle: int
    name: str
    description: str
    kind: str
    free_bytes: int
    bus_id: str | None


CPU = Card(1, "cpu", "A processor", "cpu", 0, None)
CARD = Card(2, "cuda0", "A card", "gpu", 100, "0000:01:00.0")


@pytest.fixture
def machine(monkeypatch):
    return lambda *found: monkeypatch.setattr(devices, "_found", lambda: [*found, CPU])


def test_a_card_under_two_back_ends_is_one_device(machine):
    integrated = Card(4, "vulkan1", "Integrated", "igpu", 50, None)
    machine(CARD, replace(CARD, handle=3, name="vulkan0"), integrated)
    assert [device.name for device in devices.list_devices()] == ["cuda0", "vulkan1", "cpu"]


def test_two_cards_make_one_device(machine):
    machine(CARD, replace(CARD, handle=3, name="cuda1", bus_id="0000:02:00.0"))
    device = devices.find_device("CUDA0+cuda1")
    assert (device.handles, device.memory_bytes) == ((2, 3), 200)


@pytest.mark.parametrize("spec", ["cuda7", "cuda0+cuda0", "cuda0+cpu", "cpu@x", "cpu@4000", ""])
def test_a_bad_device_is_named(machine, spec):
    machine(CARD)
    with pytest.raises(ConfigurationError) as caught:
        devices.find_device(spec)
    assert repr(spec) in str(caught.value)


@pytest.mark.parametrize(("node", "backend"), [("nvidia0", "cuda"), ("dri/renderD128", "vulkan")])
def test_a_gpu_that_the_build_cannot_use_gets_the_command_that_rebuilds(
    machine, tmp_path, node, backend
):
    (tmp_path / "dev/dri").mkdir(parents=True)
    (tmp_path / "dev" / node).touch()
    machine()
    assert f"layaway build --backend {backend}" in devices.rebuild_advice(tmp_path)
    machine(CARD)
    assert devices.rebuild_advice(tmp_path) is None


def test_threads_never_exceed_the_cores():
    assert devices.find_device("cpu", threads=999).threads == core_budget()
    assert devices.find_device(f"cpu@{allowed_cores()[0]}", threads=999).threads == 1


def test_a_worker_on_named_cores_keeps_to_them(tmp_path):
    core = allowed_cores()[-1]
    with Process(tmp_path, "worker", "--device", f"cpu@{core}", models={"m": scripted()}) as worker:
        assert psutil.Process(worker.pid).cpu_affinity() == [core]


def test_a_worker_asks_only_its_own_card_for_its_memory(machine, monkeypatch):
    asked = set()

    def properties(card):
        asked.add(card.name)
        return libllama._Properties(free=1 << 30)

    monkeypatch.setattr(libllama.NativeDevice, "_properties", properties)
    assert libllama.native_devices()
    machine(*(libllama.NativeDevice(n, f"cuda{n}", "A card", "gpu") for n in range(3)))
    assert devices.find_device("cpu").free_bytes() > 0
    assert (devices.default_spec(), asked) == ("cuda0", set())
    assert devices.find_device("cuda1").free_bytes() == 640 << 20
    assert asked == {"cuda1"}


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


@pytest.mark.parametrize(
    ("files", "free"),
    [
        (
            {
                "unit/memory.max": "max",
                "memory.max": 1000,
                "memory.current": 900,
                "memory.stat": "anon 600\nactive_file 100\ninactive_file 200",
            },
            400,
        ),
        ({"unit/memory.max": 500, "unit/memory.current": 450, "memory.max": 1000}, 50),
        (
            {
                "memory/memory.limit_in_bytes": 1000,
                "memory/memory.usage_in_bytes": 900,
                "memory/memory.stat": "inactive_file 1\ntotal_inactive_file 50",
            },
            150,
        ),
    ],
)
def test_what_a_cgroup_uses_is_not_free_except_cached_files(tmp_path, monkeypatch, files, free):
    write_files(tmp_path, files)
    monkeypatch.setattr(devices, "own_cgroups", lambda: [tmp_path / "unit", tmp_path])
    assert devices.Device().free_bytes() == free


@pytest.mark.parametrize(("allowed", "count"), [(range(12), 2), ([0, 1, 4], 1), (range(4, 10), 6)])
def test_efficiency_cores_are_left_out_unless_they_are_all_there_is(
    tmp_path, monkeypatch, allowed, count
):
    """Two performance cores of two threads each, and eight efficiency cores."""
    siblings = "system/cpu/cpu{}/topology/thread_siblings_list"
    pairs = {siblings.format(n): pair for n, pair in enumerate(["0-1", "0-1", "2-3", "2-3"])}
    write_files(tmp_path, {"cpu_core/cpus": "0-3", **pairs})
    monkeypatch.setattr(cores, "allowed_cores", lambda: list(allowed))
    monkeypatch.setattr(cores, "_apple_performance_cores", lambda: 0)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 10)
    assert cores.compute_cores(tmp_path) == count


def test_a_gpus_cpu_layers_get_the_cores_that_others_leave():
    now = used = 0
    free, counts = FreeCores(4096, lambda: now, lambda: used), []
    for seconds, busy in [(0.5, 9), (0.5, 1), (2, 5000), (1, 0.1)]:
        now, used = now + seconds, used + busy * seconds
        counts.append(free.count())
    assert counts == [4096, 4091, 1, 4096]


def test_speeds_are_learned_from_steps_of_any_mix():
    true, learned = SpeedModel(0.03, 0.006, 0.003), SpeedModel(0.004, 0.004, 0.0005)
    for rows, prefill in [(1, 0), (8, 0), (1, 0), (4, 0), (2, 128)] * 200:
        learned.observe(StepShape(rows, prefill), true.predict(rows, prefill))
    for shape in [(1, 0), (6, 0), (1, 500)]:
        assert learned.predict(*shape) == pytest.approx(true.predict(*shape), rel=0.1)


def test_the_cost_of_a_long_context_is_learned_from_one_noisy_request():
    true = SpeedModel(0.007, 0.003, 0.002, row_context=4e-6, prefill_context=1.5e-6)
    learned, noise = SpeedModel(0.007, 0.003, 0.002), Random(0)
    prompt = [Chunk(0, start, [0] * 500, 0) for start in range(0, 4000, 500)]
    short, long = ([Chunk(0, start + n, [0], 1) for n in range(60)] for start in (20, 4000))
    for chunk in (*short, *prompt, *long):
        shape = StepShape.of([chunk])
        learned.observe(shape, true.predict(*shape) * noise.uniform(0.7, 1.3))
    for chunk in (short[0], long[0], prompt[1], prompt[-1]):
        shape = StepShape.of([chunk])
        assert learned.predict(*shape) == pytest.approx(true.predict(*shape), rel=0.2)


def test_speeds_that_were_saved_with_no_cost_of_context_still_load(tmp_path):
    store = SpeedStore(tmp_path, SimpleNamespace(description="cpu", threads=1))
    store.write("f", learned := SpeedModel(0.1, 0.2, 0.3, row_context=1e-6))
    assert store.read("f") == learned
    saved = '{"step":0.1,"row":0.2,"prefill_token":0.3,"load":2.0,"state_token_bytes":9}'
    next(tmp_path.iterdir()).write_text(saved)
    assert store.read("f") == SpeedModel(0.1, 0.2, 0.3, 2.0, 9)


def test_a_wrong_calibration_of_batching_is_unlearned_in_one_noisy_reply():
    true, learned = SpeedModel(0.007, 0.003, 0.002), SpeedModel(0.001, 0.012, 0.002)
    noise = Random(0)
    for rows in [1] * 500 + [3] * 60:
        learned.observe(StepShape(rows), true.predict(rows) * noise.uniform(0.7, 1.3))
    for rows in (1, 3):
        assert learned.predict(rows) == pytest.approx(true.predict(rows), rel=0.15)
