"""Owns the child processes of `layaway serve`, and shares this machine's cores among them."""

import asyncio
from collections.abc import Mapping, Sequence
from time import monotonic
from typing import Any

from layaway.router.fleet.child import Child
from layaway.router.fleet.devices import LocalDevice, laya_threads, share_cores
from layaway.router.fleet.spawning import WORKER, SpareProcess
from layaway.shared.cores import compute_cores, core_budget
from layaway.shared.settings import Settings
from layaway.shared.settings.upstream import UpstreamSettings
from layaway.shared.state_folders import claim_state_dir

SCORER = "scorer"

_EXIT_SECONDS = 5
_SPARE_SECONDS = 60
"""How long the spare process waits to become the first worker. Then its memory is freed."""


class Supervisor:
    """A child is known by its device's or its upstream's name, or as `SCORER`."""

    def __init__(
        self, settings: Settings, devices: Sequence[LocalDevice], spare: SpareProcess | None = None
    ) -> None:
        self.laya_loaded_at: float | None = None
        self.settings = settings
        self._children: dict[str, Child] = {}
        self._spare = spare
        if spare:
            asyncio.get_running_loop().call_later(_SPARE_SECONDS, spare.discard)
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
        return self._keep(device, Child(WORKER, self._with(own), access=access, spare=self._spare))

    def start_adapter(self, upstream: UpstreamSettings) -> Child:
        own = {"upstreams": [upstream], "devices": [], "name": upstream.name}
        return self._keep(upstream.name, Child(WORKER, self._with(own), "--upstream"))

    def start_scorer(self) -> Child:
        threads = self.settings.laya_threads or self._laya_threads
        own = {"share_cores": True, "laya_threads": threads}
        return self._keep(SCORER, Child("layaway.scorer", self._with(own)))

    def is_alive(self, name: str) -> bool:
        return name in self._children and self._children[name].alive

    async def stop(self, name: str, orderly: bool = False) -> str | None:
        """Says how the child ended, if there was one. An `orderly` stop lets it drain first."""
        grace = self.settings.drain_timeout + _EXIT_SECONDS if orderly else 0
        child = self._children.pop(name, None)
        return await child.stop(grace) if child else None

    def make_room_for_laya(self) -> None:
        """Laya computes on the workers' cores from now on, so their threads must stop spinning."""
        self.laya_loaded_at = self.laya_loaded_at or monotonic()

    def spins_beside_laya(self, device: str) -> bool:
        """Spinning is fixed when a worker starts, so such a worker needs a restart."""
        return bool(self.laya_loaded_at) and not self._children[device].settings.share_cores

    def _with(self, own: Mapping[str, Any]) -> Settings:
        return self.settings.model_copy(update=own)

    def _keep(self, name: str, child: Child) -> Child:
        self._children[name] = child
        return child
