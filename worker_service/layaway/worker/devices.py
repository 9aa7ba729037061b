"""The devices that llama.cpp can use.

`python -m layaway.worker.devices [SPEC]...` prints them as JSON, for a process that mustn't load
llama.cpp itself.
"""

import json
import platform
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from layaway.shared.cores import compute_cores, core_budget, own_cgroups, pinned_cores
from layaway.shared.errors import ConfigurationError
from layaway.worker.native.build import installed_build

if TYPE_CHECKING:
    from layaway.worker.libllama import NativeDevice

_GPU_RESERVE_BYTES = 384 << 20
"""Left free on each card for what its driver and libraries take while a step runs."""
_CGROUP_MEMORY = (
    ("memory.max", "memory.current", "memory.stat", ""),
    (
        "memory/memory.limit_in_bytes",
        "memory/memory.usage_in_bytes",
        "memory/memory.stat",
        "total_",
    ),
)
"""For cgroups v2 and v1: the files of the limit, the use and its parts, and the parts' prefix."""


@dataclass(frozen=True)
class Device:
    name: str = "cpu"
    description: str = ""
    kind: str = "cpu"
    """`cpu`, `gpu` or `igpu`."""
    memory_bytes: int = 0
    """What was free when it was found."""
    threads: int = 1
    handles: tuple[int, ...] = ()
    """ggml's device handles, one for each card."""

    @property
    def is_cpu(self) -> bool:
        return self.kind == "cpu"

    @property
    def card_names(self) -> list[str]:
        return [] if self.is_cpu else self.name.split("+")

    def free_bytes(self) -> int:
        """What a model may still take."""
        return _free_host_bytes() if self.is_cpu else sum(self.free_by_card().values())

    def free_by_card(self) -> dict[str, int]:
        found = {card.name: card for card in _found()}
        return {
            name: max(found[name].free_bytes - _GPU_RESERVE_BYTES, 1) for name in self.card_names
        }


def default_spec() -> str:
    """The first GPU, or else the CPU. Unlike `list_devices`, it opens no card."""
    return next((card.name for card in _found() if card.kind != "cpu"), "cpu")


def list_devices() -> list[Device]:
    """GPUs first. A card that two of llama.cpp's back ends report is listed under the first."""
    cards: dict[str, NativeDevice] = {}
    for card in _found():
        if card.kind != "cpu":
            cards.setdefault(card.bus_id or card.name, card)
    return [find_device(card.name) for card in cards.values()] + [find_device("cpu")]


def find_device(spec: str, threads: int | None = None) -> Device:
    spec = spec.lower()
    cores = pinned_cores(spec)
    threads = compute_threads(threads, cores)
    found = {device.name: device for device in _found()}
    if spec == "cpu" or cores:
        return Device(spec, found["cpu"].description, "cpu", _free_host_bytes(), threads)

    names = spec.split("+")
    if len(set(names)) < len(names) or any(name == "cpu" or name not in found for name in names):
        advice = rebuild_advice()
        raise ConfigurationError(
            f"unknown device {spec!r}; this machine has {', '.join(found)}"
            + (f". {advice}" if advice else "")
        )
    cards = [found[name] for name in names]
    return Device(
        name=spec,
        description=" + ".join(card.description for card in cards),
        kind=cards[0].kind,
        memory_bytes=sum(card.free_bytes for card in cards),
        threads=threads,
        handles=tuple(card.handle for card in cards),
    )


def compute_threads(wanted: int | None, cores: list[int] | None = None) -> int:
    """Held to the core budget. The default is the compute cores within it."""
    budget = min(core_budget(), len(cores)) if cores else core_budget()
    return min(wanted or compute_cores(), budget)


def describe_build() -> str:
    from layaway.worker.libllama import kernel_simd

    build, simd = installed_build(), kernel_simd()
    if not build.tuned:
        return f"llama.cpp: the stock build for {build.backend}. For a faster one: layaway build"
    kernels = f"Layaway's {simd} kernels" if simd else "no kernels of Layaway's for this processor"
    advice = "" if build.current else " It is from another version of Layaway; run: layaway build"
    return f"llama.cpp: the tuned build for {build.backend}, with {kernels}.{advice}"


def rebuild_advice(root: Path = Path("/")) -> str | None:
    """What to do when the machine has a GPU and this build of llama.cpp sees none."""
    if any(device.kind != "cpu" for device in _found()):
        return None
    if any(root.glob("dev/nvidia[0-9]*")):
        gpu, backend = "an NVIDIA GPU", "cuda"
    elif any(root.glob("dev/dri/renderD*")):
        gpu, backend = "a GPU", "vulkan"
    elif sys.platform == "darwin" and platform.machine() == "arm64":
        gpu, backend = "an Apple GPU", "metal"
    else:
        return None
    return (
        f"This machine has {gpu} that this build of llama.cpp can't use. "
        f"Rebuild it with: layaway build --backend {backend}"
    )


def _found() -> "list[NativeDevice]":
    # llama.cpp reads its thread settings on import, so it is imported after they are set.
    from layaway.worker.libllama import native_devices

    return native_devices()


def _free_host_bytes() -> int:
    return min([psutil.virtual_memory().available, *map(_free_in_cgroup, own_cgroups())])


def _free_in_cgroup(cgroup: Path) -> int:
    """Its limit less its use. Cached files count as free, since the kernel can drop them."""
    for limit, use, parts, prefix in _CGROUP_MEMORY:
        with suppress(OSError, ValueError):  # No limit reads "max".
            free = int((cgroup / limit).read_text())
            with suppress(OSError, ValueError):
                free -= int((cgroup / use).read_text())
                sizes = dict(map(str.split, (cgroup / parts).read_text().splitlines()))
                free += sum(int(sizes.get(f"{prefix}{kind}active_file", 0)) for kind in ("", "in"))
            return max(free, 0)
    return sys.maxsize


def _skip_high_level_binding() -> None:
    """The package's `__init__` imports numpy and much else, which would triple a listing's time."""
    if spec := find_spec("llama_cpp"):
        sys.modules[spec.name] = module_from_spec(spec)


def _main(specs: Sequence[str]) -> None:
    _skip_high_level_binding()
    try:
        devices = [find_device(spec) for spec in specs] or list_devices()
    except ConfigurationError as error:
        sys.exit(str(error))
    fields = ("name", "description", "kind", "memory_bytes")
    print(json.dumps([{field: getattr(device, field) for field in fields} for device in devices]))


if __name__ == "__main__":
    _main(sys.argv[1:])
