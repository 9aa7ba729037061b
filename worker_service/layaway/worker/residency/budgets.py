"""A worker's budgets: what the operator set, or else a share of what the machine has free."""

import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Protocol
from weakref import ref

from layaway.shared.errors import ContextLimit
from layaway.shared.settings.models import DEFAULT_CONTEXT, ModelSettings
from layaway.shared.settings.worker import WorkerSettings
from layaway.worker.backends.base import Facts, Geometry
from layaway.worker.devices import Device

_DEVICE_SHARE = 0.9
_STATE_SHARE = 0.25
_MIN_STATE_MEMORY = 1 << 30
_MIN_STATE_DISK, _MAX_STATE_DISK = 4 << 30, 64 << 30
_MIN_CPU_CONTEXT = 1024


class MemoryHolder(Protocol):
    @property
    def device_bytes(self) -> int: ...


class MemoryBudget:
    """The device memory that ACTIVE models share. Any thread may read it."""

    def __init__(self, device: Device, settings: WorkerSettings) -> None:
        chosen = settings.memory_budget
        self.total = int(device.memory_bytes * _DEVICE_SHARE) if chosen is None else int(chosen)
        self._holders: list[ref[MemoryHolder]] = []
        self.promised = 0
        """What a model that is being activated will hold."""
        self._device = device
        self._holds_copies = device.is_cpu and chosen is None

    @property
    def used(self) -> int:
        return sum(holder.device_bytes for each in self._holders if (holder := each()))

    def add_holder(self, holder: MemoryHolder) -> None:
        """The reference is weak, so that a model that is no longer served can be freed."""
        self._holders = [*(each for each in self._holders if each()), ref(holder)]

    def spare(self, facts: Facts, held: int) -> int:
        """The bytes by which the pool of a model that holds `held` may grow."""
        spare = self.total - self.used - self.promised
        if self._holds_copies and facts.kv_token_bytes:
            most = facts.bytes_with(max(self._affordable_cells(facts), facts.context))
            return min(spare, most - held)
        return spare

    def fit_context(
        self, facts: Facts, settings: ModelSettings, beside: int = 0, opened: Geometry | None = None
    ) -> Facts:
        """Lowers a context that nobody set to what fits with `beside` other bytes.

        Once the model is `opened` on a GPU, its real sizes replace the estimates.
        """
        if settings.ctx or not (facts.least_cells and facts.kv_token_bytes):
            return facts
        affordable = self._affordable_cells(facts, beside)
        if self._device.is_cpu:
            context = max(affordable, _MIN_CPU_CONTEXT)
        elif opened:
            context = max(self._reachable_cells(opened, beside), DEFAULT_CONTEXT)
        elif affordable >= facts.least_cells:
            context = max(affordable, DEFAULT_CONTEXT)
        else:
            context = max(facts.partial_context(self.total - beside), DEFAULT_CONTEXT)
        if context >= facts.context:
            return facts
        least = min(facts.least_cells, context)
        return replace(facts, context=context, least_cells=least, context_limit=ContextLimit.MEMORY)

    def _reachable_cells(self, opened: Geometry, beside: int) -> int:
        """The size to which a pool could grow, if the other models left."""
        if not (opened.most_cells and opened.cell_bytes):
            return opened.most_cells or opened.cells
        spare = min(self.total - opened.device_bytes, self._device.free_bytes() + self.used)
        return opened.cells + max(spare - beside, 0) // opened.cell_bytes

    def _affordable_cells(self, facts: Facts, beside: int = 0) -> int:
        """Resizing or saving a pool copies it to host memory.

        So on the CPU, unless the operator chose the budget, a large pool leaves half for the copy.
        """
        cells = (self.total - beside - facts.bytes_with(0)) // facts.kv_token_bytes
        return max(cells // 2, min(cells, DEFAULT_CONTEXT)) if self._holds_copies else cells


def state_memory(settings: WorkerSettings, held: int = 0) -> int:
    """What the cache has `held` so far counts as free, so that filling it doesn't shrink it."""
    if settings.state_memory is not None:
        return settings.state_memory
    return max(int((Device().free_bytes() + held) * _STATE_SHARE), _MIN_STATE_MEMORY)


def state_disk(settings: WorkerSettings, folder: Path) -> int:
    """The folder's own files count as free, so that a restart doesn't lower the budget."""
    if settings.state_disk is not None:
        return settings.state_disk
    free = 0
    with suppress(OSError):
        nearest = next(each for each in (folder, *folder.parents) if each.exists())
        free = shutil.disk_usage(nearest).free
        free += sum(file.stat().st_size for file in folder.glob("*.state"))
    return min(max(int(free * _STATE_SHARE), _MIN_STATE_DISK), _MAX_STATE_DISK)
