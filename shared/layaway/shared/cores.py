"""The cores that this process may use. More compute threads than that are ten times slower."""

import os
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from layaway.shared.errors import ConfigurationError

_CGROUP = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_DEVICES = Path("/sys/devices")
_MAX_CORES = 4096


def allowed_cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def unbind_thread() -> None:
    """Gives this thread the main thread's cores. It has those of the thread that started it."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, os.sched_getaffinity(os.getpid()))


def core_budget(cgroup: Path = _CGROUP, membership: Path = _MEMBERSHIP) -> int:
    """The smaller of the affinity and the container's or service's quota, and at least 1."""
    quotas = filter(None, map(_quota, own_cgroups(cgroup, membership)))
    return max(1, int(min([len(allowed_cores()), *quotas])))


def compute_cores(devices: Path = _DEVICES) -> int:
    """The physical cores within the affinity, without a hybrid processor's efficiency cores.

    A step waits for its slowest thread, so one on a slow core or on half a core only delays it.
    """
    import psutil  # A client imports this module too, and has no psutil.

    allowed = allowed_cores()
    fast = _apple_performance_cores() if sys.platform == "darwin" else 0
    fast = fast or _intel_performance_cores(devices, allowed)
    return min(fast or psutil.cpu_count(logical=False) or len(allowed), len(allowed))


def _apple_performance_cores() -> int:
    with suppress(OSError, ValueError):
        command = ["/usr/sbin/sysctl", "-n", "hw.perflevel0.physicalcpu"]
        return int(subprocess.run(command, capture_output=True, check=False).stdout)
    return 0


def _intel_performance_cores(devices: Path, allowed: list[int]) -> int:
    """Linux has `cpu_core` only on a hybrid processor. 0 if none of its cores is allowed."""
    with suppress(OSError):
        fast = _read_cores((devices / "cpu_core/cpus").read_text().strip().split(",")) or set()
        siblings = "system/cpu/cpu{}/topology/thread_siblings_list"
        return len({(devices / siblings.format(n)).read_text() for n in fast & set(allowed)})
    return 0


def own_cgroups(cgroup: Path = _CGROUP, membership: Path = _MEMBERSHIP) -> list[Path]:
    """The folders of this process's cgroup and of those above it, whose limits all apply.

    In a container its own is the root, and under systemd the unit's.
    """
    try:
        found = re.search(r"^0::/(.*)", membership.read_text(), re.MULTILINE)
    except OSError:
        found = None
    own = Path(found[1] if found else "")
    return [cgroup / group for group in (own, *own.parents)]


def _quota(cgroup: Path) -> float | None:
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = " ".join((cgroup / name).read_text() for name in files).split()
        except (OSError, ValueError):
            continue
        return None if quota in ("max", "-1") else int(quota) / int(period)
    return None


def pinned_cores(device: str) -> list[int] | None:
    """The cores of `cpu@0`, `cpu@1-3` or `cpu@0+4-5`; None for a device that names none."""
    if not device.startswith("cpu@"):
        return None
    cores = _read_cores(device.removeprefix("cpu@").split("+"))
    if cores is None:
        raise ConfigurationError(f"device {device!r}: write cores as cpu@0 or cpu@1-3")
    if missing := cores.difference(allowed_cores()):
        raise ConfigurationError(
            f"device {device!r}: core {min(missing)} is not among those allowed, {allowed_cores()}"
        )
    return sorted(cores)


def _read_cores(parts: list[str]) -> set[int] | None:
    """The cores of parts such as `0` and `1-3`. None if a part is neither."""
    cores: set[int] = set()
    for part in parts:
        span = re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", part)
        first, last = (int(span[1]), int(span[2] or span[1])) if span else (0, -1)
        if not first <= last < _MAX_CORES:
            return None
        cores.update(range(first, last + 1))
    return cores
