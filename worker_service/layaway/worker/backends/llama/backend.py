"""A GGUF model's lifecycle on one device."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from layaway.shared.errors import ContextLimit, FailedPrecondition
from layaway.shared.settings.models import DEFAULT_CONTEXT, DEFAULT_SLOTS, ModelSettings
from layaway.shared.sizes import human_size
from layaway.worker import libllama
from layaway.worker.backends.base import (
    Capability,
    Context,
    Facts,
    Fit,
    Geometry,
    Pooling,
    Vocabulary,
)
from layaway.worker.backends.llama.context import LlamaContext, context_params, window_cells
from layaway.worker.backends.llama.encoders import LlamaPoolingContext, find_pooling
from layaway.worker.backends.llama.fitting import FitPlan, Fitter, Offload, Prediction
from layaway.worker.backends.llama.prediction import DryRun, HeaderEstimate, measure
from layaway.worker.backends.llama.vision import LlamaVisionContext, find_projector, projector_bytes
from layaway.worker.backends.llama.vocabulary import LlamaVocabulary
from layaway.worker.backends.llama.weights import Weights
from layaway.worker.devices import Device
from layaway.worker.libllama import AllocationFailed, lib
from layaway.worker.models import ModelFile, fetch
from layaway.worker.models.cache import stamps

log = logging.getLogger(__name__)

_VALUE_BYTES = {"f32": 4, "f16": 2, "bf16": 2, "q8_0": 34 / 32, "q4_0": 18 / 32}
_STATE_VALUE_BYTES = 4
_OUTPUTS = 128
_MAX_RETRIES = 4
_RETRY_SHARE = 0.85
"""After an allocation fails, the next try gets this share of what the failed one asked for."""
_ENCODER_CONTEXT = 2048
"""An encoder reads its whole input in one step, whose buffers grow with it."""

_ENCODER_INPUTS = 64
"""The most inputs that share an encoder's step."""

_RERANKER = frozenset({Capability.TOKENIZER, Capability.RERANKING})
_EMBEDDER = frozenset({Capability.TOKENIZER, Capability.EMBEDDINGS})
_TRANSFORMER = frozenset(Capability) - {Capability.HIDDEN_STATE}
_RECURRENT = frozenset(Capability)


class LlamaBackend:
    _file: ModelFile
    _facts: Facts
    _estimate: HeaderEstimate
    _dry_run: DryRun

    def __init__(self, settings: ModelSettings, device: Device) -> None:
        self._settings = settings
        self._device = device
        self._projector: ModelFile | None = None
        self._described: tuple[ModelFile, ModelFile | None] | None = None
        self._vocabulary: LlamaVocabulary | None = None
        self._mapped: Weights | None = None
        self._mapping = threading.Lock()
        self._offloaded: Weights | None = None

    def inspect(self) -> Facts:
        self._file = fetch(self._settings.source, self._settings.given_quant)
        self._projector = find_projector(self._settings, self._file)
        if (self._file, self._projector) != self._described:
            self._facts = self._describe(Weights(self._file.path, vocabulary_only=True))
            self._dry_run = DryRun(self._file.path, self._device, self._context_params)
            self._described = self._file, self._projector
        self._stamps = stamps([self._file.path])
        return self._facts

    def load(self) -> Vocabulary:
        if self._offloaded is None:
            self._map()
        return self._read_vocabulary()

    def activate(self, memory: int) -> Context:
        settings, device = self._settings, self._device
        if not device.is_cpu and fetch(settings.source, settings.given_quant) != self._file:
            raise FailedPrecondition(
                f"{self._file.path} has changed since it was loaded; unload it"
            )
        with ThreadPoolExecutor(1) as thread:
            thread.submit(self._load_ahead)
            return self._fit_and_open(memory)

    def unload(self) -> None:
        if self._mapped:
            self._mapped.close()
        self._mapped = self._vocabulary = None

    def _load_ahead(self) -> None:
        """Runs beside the fitting. What fails here is tried again, and raised, where needed."""
        if self._device.is_cpu:
            self._map()
        vocabulary = self._read_vocabulary()
        _ = vocabulary.end_tokens, vocabulary.control_tokens

    def _read_vocabulary(self) -> LlamaVocabulary:
        if self._vocabulary is None:
            self._vocabulary = LlamaVocabulary(self._file.path)
        return self._vocabulary

    def _fit_and_open(self, memory: int) -> Context:
        device, plan, retries = self._device, self._plan(memory), _MAX_RETRIES
        if plan is None:
            raise FailedPrecondition(
                f"no layer fits on {device.name}: it has "
                f"{human_size(max(min(memory, device.free_bytes()), 0))} to spare, "
                f"and the whole model needs {human_size(self._facts.required_bytes)}"
            )
        while True:
            try:
                return self._open(plan)
            except AllocationFailed as error:
                smaller = self._plan(int(plan.device_bytes * _RETRY_SHARE)) if retries else None
                if smaller is None or smaller.device_bytes >= plan.device_bytes:
                    raise
                log.warning("trying again in %s: %s", human_size(smaller.device_bytes), error)
                plan, retries = smaller, retries - 1

    def _map(self) -> Weights:
        with self._mapping:
            if self._mapped is None:
                # A GPU's worker never computes with these, so it has no use for a repacked copy.
                repack = self._device.is_cpu
                self._mapped = Weights(self._file.path, mlock=self._settings.mlock, repack=repack)
            return self._mapped

    def _leave_device(self) -> None:
        if self._offloaded:
            self._offloaded.close()
        self._offloaded = None

    def _plan(self, memory: int) -> FitPlan | None:
        tensors, cards = self._estimate.tensors, self._device.free_by_card()
        experts = [n for n, size in enumerate(tensors.expert_bytes if tensors else ()) if size]
        extra_bytes = self._facts.weight_bytes - self._file.size_bytes
        fitter = Fitter(
            self._file, self._facts, self._settings, self._predictor(), cards, experts, extra_bytes
        )
        try:
            return fitter.plan(memory)
        except FailedPrecondition:
            if not self._device.is_cpu:
                raise
            # The CPU runs what it has mapped, even if a later part of the file has gone since.
            self._map()
            return replace(fitter, predict=self._estimate).plan(memory)
        finally:
            self._dry_run.unload()

    def _predictor(self) -> Prediction:
        """The CPU runs the file that it has mapped, but a dry run would read its replacement."""
        with suppress(OSError):
            unchanged = not self._device.is_cpu or stamps([self._file.path]) == self._stamps
            if libllama.reports_memory() and unchanged:
                return self._dry_run
        return self._estimate

    def _open(self, plan: FitPlan) -> Context:
        weights = self._map() if self._device.is_cpu else self._offload(plan.offload)
        facts, window = self._facts, self._window(weights)
        geometry = self._geometry(weights, plan.cells)
        windows = window_cells(window, geometry.sequences, geometry.batch)
        geometry = replace(
            geometry,
            cells=max(plan.cells, windows) if plan.grows else plan.cells,
            device_bytes=plan.device_bytes,
            most_cells=facts.context * facts.slots if plan.grows else 0,
            cell_bytes=plan.cell_bytes,
        )
        try:
            return self._context_class()(
                weights,
                geometry,
                self._settings,
                self._device,
                window=window,
                pooling=self._pooling,
                host_cell_bytes=plan.host_cell_bytes,
                read_fit=lambda context, cells: self._read_fit(plan.offload, context, cells),
                on_close=self._leave_device,
            )
        except FailedPrecondition:
            self._leave_device()
            raise

    def _context_class(self) -> Callable[..., LlamaContext]:
        if self._facts.is_encoder:
            return partial(LlamaPoolingContext, self._file)
        return partial(LlamaVisionContext, self._projector) if self._projector else LlamaContext

    def _offload(self, offload: Offload) -> Weights:
        """llama.cpp places layers as it loads them, so this reads the page cache again."""
        layers, device = self._file.layers, self._device
        log.info("%d of %d layers go to %s", max(offload.layers - 1, 0), layers, device.name)
        self._offloaded = Weights(
            self._file.path, devices=device.handles, offload=offload, mlock=self._settings.mlock
        )
        return self._offloaded

    def _read_fit(self, offload: Offload, context: int, cells: int) -> Fit:
        measured, layers = libllama.reports_memory(), self._file.layers + 1
        memory = measure(context, self._device) if measured else self._estimate(offload, cells)
        split_layers = sum(layer >= layers - offload.layers for layer in offload.cpu_experts)
        return Fit(tuple(memory), measured, layers, offload.layers, split_layers)

    @property
    def _pooling(self) -> Pooling | None:
        return self._facts.pooling if self._facts.is_encoder else None

    def _window(self, weights: Weights) -> int:
        return 0 if self._facts.is_encoder else min(weights.window, self._facts.context)

    def _context_params(self, weights: Weights, cells: int) -> Any:
        geometry, window = self._geometry(weights, cells), self._window(weights)
        return context_params(
            geometry, self._settings, self._device, window=window, pooling=self._pooling
        )

    def _geometry(self, weights: Weights, cells: int) -> Geometry:
        """All but the sizes in bytes, which are found by trying this geometry."""
        settings, facts, window = self._settings, self._facts, self._window(weights)
        sequences = _sequences(facts.slots, weights.recurrent, window)
        batch, outputs = _step_size(facts, settings, sequences)
        # "auto" lays the cache out as `True` does, even where it then turns flash attention off.
        flash_layout = settings.flash_attention is not False
        checkpoints = weights.recurrent or window
        return Geometry(
            cells=cells,
            sequences=min(_ENCODER_INPUTS, batch) if facts.is_encoder else sequences,
            batch=batch,
            outputs=outputs,
            state_format=(
                f"llama-cpp-python={libllama.binding_version()} k={settings.kv_type_k} "
                f"v={settings.kv_type_v} flash_attention={flash_layout} unified"
            ),
            device_bytes=0,
            checkpoint_bytes=max(self._checkpoint_bytes(window), 1) if checkpoints else 0,
            pools=facts.is_encoder,
        )

    def _describe(self, header: Weights) -> Facts:
        settings, file = self._settings, self._file
        if lib.llama_model_has_encoder(header.handle) or lib.llama_model_is_diffusion(
            header.handle
        ):
            raise FailedPrecondition(
                f"{file.path} is a {file.architecture} model; "
                "encoder-decoder and diffusion models aren't served"
            )
        pooling, encoder = find_pooling(file, header)
        context, limit = self._context_length(encoder)
        slots, memory = settings.slots or DEFAULT_SLOTS, file.memory
        window = min(memory.window, context)
        sequences = _sequences(slots, header.recurrent, window)
        windows = window_cells(window, sequences, settings.batch)
        state_bytes = 0 if encoder else self._kv_bytes(windows * memory.window_token_values)
        if header.recurrent:
            state_bytes += sequences * memory.state_values * _STATE_VALUE_BYTES
        facts = Facts(
            format="gguf",
            architecture=file.architecture,
            parameters=file.parameters,
            quantization=file.quantization,
            context=context,
            slots=slots,
            weight_bytes=file.size_bytes + projector_bytes(self._projector),
            kv_token_bytes=0 if encoder else self._kv_bytes(memory.token_values),
            shape=header.shape(),
            fingerprint=file.fingerprint,
            source_fingerprint=file.source_fingerprint,
            capabilities=_capabilities(pooling, encoder, header.recurrent),
            pooling=pooling,
            state_bytes=state_bytes,
            least_cells=max(context if settings.ctx else min(context, DEFAULT_CONTEXT), windows),
            context_limit=limit,
            sees=self._projector is not None and not encoder,
        )
        batch, outputs = _step_size(facts, settings, sequences)
        self._estimate = HeaderEstimate(
            file, facts, settings, self._device, batch, outputs, windows
        )
        *cards, _ = self._estimate(Offload(file.layers + 1), facts.least_cells)
        return replace(facts, compute_bytes=sum(card.compute for card in cards))

    def _context_length(self, encoder: bool) -> tuple[int, ContextLimit]:
        settings, own = self._settings, self._file.context_length
        if settings.ctx and settings.ctx > own:
            log.warning("ctx is held to %d, the context of %s", own, self._file.path.name)
        if settings.ctx or encoder:
            length, limit = settings.ctx or _ENCODER_CONTEXT, ContextLimit.CTX
        else:
            length, limit = max(settings.kv_tokens or own, DEFAULT_CONTEXT), ContextLimit.KV_TOKENS
        return (length, limit) if length < own else (own, ContextLimit.MODEL)

    def _kv_bytes(self, values: int) -> int:
        types = self._settings.kv_type_k, self._settings.kv_type_v
        return round(values * sum(_VALUE_BYTES[each] for each in types) / 2)

    def _checkpoint_bytes(self, window: int) -> int:
        memory = self._file.memory
        state_bytes = memory.state_values * _STATE_VALUE_BYTES
        return state_bytes + self._kv_bytes(window * memory.window_token_values)


def _capabilities(pooling: Pooling, encoder: bool, recurrent: bool) -> frozenset[Capability]:
    if encoder:
        return _RERANKER if pooling is Pooling.RANK else _EMBEDDER
    return _RECURRENT if recurrent else _TRANSFORMER


def _step_size(facts: Facts, settings: ModelSettings, sequences: int) -> tuple[int, int]:
    """The most tokens that a step takes, and the most rows that it returns."""
    if facts.is_encoder:
        return facts.context, facts.context
    outputs = max(min(_OUTPUTS, settings.batch), sequences)
    return max(settings.batch, outputs), outputs


def _sequences(slots: int, recurrent: bool, window: int) -> int:
    """One id for each slot and for the auxiliary job, and as many again for idle sequences.

    An id that has a recurrent state or a window takes memory even when unused, so those models get
    few: idle sequences use the free slots, and a recurrent model has one more to back up a draft.
    """
    if recurrent:
        return slots + 2
    return slots + 1 if window else 2 * (slots + 1)
