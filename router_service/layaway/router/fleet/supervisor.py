"""Owns the child processes of `layaway serve`, and shares this machine's cores among them."""

from collections.abc import Mapping, Sequence
from time import monotonic
from typing import Any

from layaway.router.fleet.child import Child
from layaway.router.fleet.devices import LocalDevice, laya_threads, share_cores
from layaway.shared.cores import compute_cores, core_budget
from layaway.shared.settings import Settings
from layaway.shared.settings.upstream import UpstreamSettings
from layaway.shared.state_folders import claim_state_dir

SCORER = "scorer"


class Supervisor:
    """A child is known by its device's or its upstream's name, or as `SCORER`."""

    def __init__(self, settings: Settings, devices: Sequence[LocalDevice]) -> None:
        self.laya_loaded_at: float | None = None
        self.settings = settings
        self._children: dict[str, Child] = {}
        # Claimed here, because a worker that is stopped for being idle must keep its folder.
        self._state_dirs = {each.name: claim_state_dir(settings, each.name) for each in devices}
        self._gpus = {each.name for each in devices if each.kind != "cpu"}
        budget, physical = core_budget(), compute_cores()
        self._cores = share_cores(devices, budget, physical, settings.threads)
        self._laya_threads = laya_threads(self._cores.values(), min(budget, physical))

    @property
    def metrics_urls(self) -> dict[str, str]:
        return {name: it.metrics_url for name, it in self._children.items() if it.metrics_url}

    def start_worker(self, device: str, access: Mapping[str, Any] = {}) -> Child:
        share = self._cores[device]
        # Idle threads that spin wake sooner, but only on cores of their own. A lone thread has no
        # others to wait for, so it gains nothing.
        alone = share.exclusive and not self.settings.share_cores and not self.laya_loaded_at
        own = {
            "devices": [device],
            "upstreams": [],
            "name": device,
            # A GPU's worker borrows free cores, for the layers that it leaves on the CPU.
            "threads": self.settings.threads if device in self._gpus else share.threads,
            "share_cores": not (alone and share.threads > 1),
            "preload": False,
            "state_dir": self._state_dirs[device],
        }
        return self._start(device, "layaway.worker", own, access)

    def start_adapter(self, upstream: UpstreamSettings) -> Child:
        own = {"upstreams": [upstream], "devices": [], "name": upstream.name}
        return self._start(upstream.name, "layaway.worker", own)

    def start_scorer(self) -> Child:
        threads = self.settings.laya_threads or self._laya_threads
        return self._start(SCORER, "layaway.scorer", {"share_cores": True, "laya_threads": threads})

    def is_alive(self, name: str) -> bool:
        return name in self._children and self._children[name].alive

    async def stop(self, name: str, grace: float = 0) -> str | None:
        """Says how the child ended, if there was one."""
        child = self._children.pop(name, None)
        return await child.stop(grace) if child else None

    def make_room_for_laya(self) -> None:
        """Laya computes on the workers' cores from now on, so their threads must stop spinning."""
        self.laya_loaded_at = self.laya_loaded_at or monotonic()

    def spins_beside_laya(self, device: str) -> bool:
        """Spinning is fixed when a worker starts, so such a worker needs a restart."""
        return bool(self.laya_loaded_at) and not self._children[device].settings.share_cores

    def _start(
        self, name: str, module: str, own: dict[str, Any], access: Mapping[str, Any] = {}
    ) -> Child:
        self._children[name] = Child(module, self.settings.model_copy(update=own), access=access)
        return self._children[name]
