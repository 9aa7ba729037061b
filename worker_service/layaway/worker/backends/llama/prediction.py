"""What a model would take on each device: by llama.cpp's dry run, or estimated from the header."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from layaway.shared.settings.models import ModelSettings
from layaway.worker import libllama
from layaway.worker.backends.base import Facts, MemoryUse
from layaway.worker.backends.llama.fitting import Offload
from layaway.worker.backends.llama.weights import Weights
from layaway.worker.devices import Device
from layaway.worker.libllama import lib
from layaway.worker.models.model_file import ModelFile, TensorLayout

_FLOAT_BYTES = 4


def measure(context: int, device: Device) -> list[MemoryUse]:
    """A context's memory, with its model's: on each card, and last in host memory."""
    places = [*zip(device.card_names, device.handles, strict=True), ("cpu", None)]
    return [MemoryUse(name, *libllama.memory_breakdown(context, card)) for name, card in places]


class DryRun:
    """Has llama.cpp load the model and make a context, without allocating either.

    Results are remembered, since each load reads the vocabulary again.
    """

    def __init__(
        self, path: Path, device: Device, context_params: Callable[[Weights, int], object]
    ) -> None:
        self._path = path
        self._device = device
        self._context_params = context_params
        self._loaded: dict[Offload, Weights] = {}
        self._results: dict[tuple[Offload, int], list[MemoryUse]] = {}

    def __call__(self, offload: Offload, cells: int) -> list[MemoryUse]:
        if (offload, cells) not in self._results:
            self._results[offload, cells] = self._run(offload, cells)
        return self._results[offload, cells]

    def unload(self) -> None:
        while self._loaded:
            self._loaded.popitem()[1].close()

    def _run(self, offload: Offload, cells: int) -> list[MemoryUse]:
        if offload not in self._loaded:
            self.unload()
            devices = self._device.handles
            self._loaded[offload] = Weights(self._path, devices=devices, offload=offload, dry=True)
        weights = self._loaded[offload]
        libllama.take_errors()
        context = lib.llama_init_from_model(weights.handle, self._context_params(weights, cells))
        if not context:
            raise libllama.failure("llama.cpp can't make a context")
        try:
            return measure(context, self._device)
        finally:
            lib.llama_free(context)


@dataclass(frozen=True)
class HeaderEstimate:
    """For a stock llama.cpp, which can't report its memory. Compute buffers are taken large."""

    file: ModelFile
    facts: Facts
    settings: ModelSettings
    device: Device
    batch: int
    outputs: int
    window_cells: int

    @cached_property
    def tensors(self) -> TensorLayout | None:
        """None on the CPU, where nothing is divided, so that its worker needn't read the header."""
        if self.device.is_cpu:
            return None
        from layaway.worker.models.describing import describe_tensors

        return describe_tensors(self.file.path)

    def __call__(self, offload: Offload, cells: int) -> Sequence[MemoryUse]:
        facts, tensors, cells = self.facts, self.tensors, max(cells, self.window_cells)
        cache = facts.state_bytes + cells * facts.kv_token_bytes
        if tensors is None:
            return [MemoryUse("cpu", facts.weight_bytes, cache, 0)]

        sizes = list(tensors.layer_bytes)
        for layer in offload.cpu_experts:
            sizes[layer] -= tensors.expert_bytes[layer]
        layers = max(offload.layers - 1, 0)
        weights = sum(sizes[len(sizes) - layers :]) + (offload.layers and tensors.output_bytes)
        gpu_cache = cache * layers // len(sizes)
        compute = self._compute_bytes(tensors, cells)
        if offload.cpu_experts or layers < len(sizes):
            # For a long prompt, weights from the CPU are copied to the GPU, a layer at a time.
            compute += max(tensors.layer_bytes)

        split = offload.split or (1,) * len(self.device.card_names)
        cards = [
            MemoryUse(name, weights * part // sum(split), gpu_cache * part // sum(split), compute)
            for name, part in zip(self.device.card_names, split, strict=True)
        ]
        left = tensors.input_bytes + sum(tensors.layer_bytes) + tensors.output_bytes - weights
        return [*cards, MemoryUse("cpu", left, cache - gpu_cache, 0)]

    def _compute_bytes(self, tensors: TensorLayout, cells: int) -> int:
        values = self.batch * tensors.activation_values + self.outputs * tensors.vocabulary
        # Flash attention needs only a mask of 16-bit values. Without it, each head has its scores.
        flash = self.settings.flash_attention is not False
        pair_bytes = 2 if flash else _FLOAT_BYTES * (1 + tensors.heads)
        attended = cells + self.window_cells if self.facts.kv_token_bytes else self.batch
        return values * _FLOAT_BYTES + self.batch * attended * pair_bytes
