"""Fits a model's layers and its KV pool to the memory on offer."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from layaway.shared.settings.models import ModelSettings
from layaway.worker.backends.base import Facts, MemoryUse
from layaway.worker.models import ModelFile

_FIRST_CELLS = 1024
"""The size at which a pool that grows starts."""
_PROBE_CELLS = 8192
"""The cost of a cell is found by comparing two pools that differ by this many."""


@dataclass(frozen=True)
class Offload:
    """The part of a model that goes to the GPU."""

    layers: int = 0
    """Counted from the last. The output counts as one."""
    cpu_experts: tuple[int, ...] = ()
    """The layers whose experts stay on the CPU."""
    split: tuple[int, ...] = ()
    """With several cards, the proportions in which they share the layers."""


Prediction = Callable[[Offload, int], Sequence[MemoryUse]]
"""What an offload takes with a pool of so many cells: on each card, and last in host memory."""


@dataclass(frozen=True)
class FitPlan:
    offload: Offload
    cells: int
    grows: bool
    device_bytes: int
    cell_bytes: int
    host_cell_bytes: int
    """What a cell takes in host memory, for the layers that a GPU leaves there."""


@dataclass(frozen=True)
class Fitter:
    """The pool shrinks first, then experts stay on the CPU, and only then whole layers."""

    file: ModelFile
    facts: Facts
    settings: ModelSettings
    predict: Prediction
    cards: Mapping[str, int]
    """The bytes that each card can give. Empty on the CPU."""
    expert_layers: Sequence[int] = ()
    extra_bytes: int = 0
    """What the first card or the CPU holds beside the model's own file, such as a projector."""

    def plan(self, memory: int) -> FitPlan | None:
        """None if not one layer fits on the GPU."""
        least, chosen = self.facts.least_cells, self.settings.gpu_layers
        if not self.cards:
            return self._size_pool(Offload(), least, memory)
        memory = min(memory, sum(self.cards.values()))
        split = tuple(self.cards.values()) if len(self.cards) > 1 else ()
        whole = Offload(self.file.layers + 1, split=split)
        if chosen is not None:
            return self._size_pool(replace(whole, layers=min(chosen, whole.layers)), least, memory)
        if self._fits(whole, least, memory):
            return self._size_pool(whole, least, memory)

        if self.facts.kv_token_bytes and not self.settings.ctx:
            least = max(least, self.facts.partial_context(memory))
        offloads = self._smaller_offloads(whole)
        first = bisect_left(offloads, True, key=lambda each: self._fits(each, least, memory))
        return self._size_pool(offloads[first], least, memory) if first < len(offloads) else None

    def _smaller_offloads(self, whole: Offload) -> list[Offload]:
        """Largest first. The experts that stay are spread out, so that every card is relieved."""
        layers = self.expert_layers
        offloads = [
            replace(
                whole, cpu_experts=tuple(layers[n * len(layers) // count] for n in range(count))
            )
            for count in range(1, len(layers) + 1)
        ]
        # The last to leave is the output, which alone isn't worth a GPU.
        counts = range(whole.layers - 1, 1, -1)
        return offloads + [Offload(count, tuple(layers), whole.split) for count in counts]

    def _fits(self, offload: Offload, cells: int, memory: int) -> bool:
        cards = self._on_device(offload, cells)
        return sum(cards) <= memory and all(map(int.__le__, cards, self.cards.values()))

    def _size_pool(self, offload: Offload, least: int, memory: int) -> FitPlan:
        facts, settings = self.facts, self.settings
        cells = settings.kv_tokens or facts.context * facts.slots
        if not facts.kv_token_bytes:
            cells = max(cells, least)
            return FitPlan(offload, cells, False, sum(self._on_device(offload, cells)), 0, 0)

        small, large = (self._on_device(offload, n) for n in (least, least + _PROBE_CELLS))
        cell_bytes = [max(b - a, 0) // _PROBE_CELLS for a, b in zip(small, large, strict=True)]
        grows = not (settings.ctx or settings.kv_tokens)
        if grows:
            cells = min(_FIRST_CELLS, cells)
        else:
            cards = zip(self.cards.values(), small, cell_bytes, strict=False)
            limits = [(memory, sum(small), sum(cell_bytes)), *cards]
            affordable = (least + (room - held) // cost for room, held, cost in limits if cost)
            cells = max(min([cells, *affordable]), least)
        host = [self.predict(offload, n)[-1].cache for n in (least, least + _PROBE_CELLS)]
        return FitPlan(
            offload,
            cells,
            grows,
            device_bytes=sum(self._on_device(offload, cells)),
            cell_bytes=sum(cell_bytes),
            host_cell_bytes=(host[1] - host[0]) // _PROBE_CELLS if self.cards else 0,
        )

    def _on_device(self, offload: Offload, cells: int) -> list[int]:
        """The bytes that count in the budget, for each card or for the CPU.

        The CPU's compute buffers don't count: they take memory only as far as steps touch them.
        """
        *cards, host = self.predict(offload, cells)
        if not cards:
            return [self.file.size_bytes + host.cache + self.extra_bytes]
        return [cards[0].total + self.extra_bytes, *(card.total for card in cards[1:])]
