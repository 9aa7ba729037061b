"""One model's lifecycle: COLD, WARM, ACTIVE."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from enum import IntEnum

from layaway.shared.changes import Changes
from layaway.shared.errors import (
    FailedPrecondition,
    LayawayError,
    ModelUnavailable,
    NotFound,
    Unavailable,
)
from layaway.shared.settings.models import ModelSettings
from layaway.worker import metrics
from layaway.worker.backends.base import Capability, Context, Facts, Geometry, Vocabulary
from layaway.worker.backends.registry import open_backend
from layaway.worker.chat.options import PromptOptions
from layaway.worker.devices import Device
from layaway.worker.engine.engine import EngineTotals, LlmEngine
from layaway.worker.engine.speed import SpeedModel, calibrate
from layaway.worker.engine.thread import DeviceThread
from layaway.worker.kv_cache.store import StateStore
from layaway.worker.reply import ReplyFactory
from layaway.worker.residency.budgets import MemoryBudget
from layaway.worker.residency.draft import DraftLoader
from layaway.worker.residency.hooks import HookEvent, Hooks
from layaway.worker.residency.speeds import SpeedStore
from layaway.worker.speculation.speculator import Speculator

log = logging.getLogger(__name__)


class ResidencyState(IntEnum):
    """The numbers are those of `layaway.v1.ModelState`."""

    COLD = 1
    WARM = 2
    ACTIVE = 3


@dataclass(frozen=True)
class WorkerResources:
    """What all of a worker's models share."""

    device: Device
    budget: MemoryBudget
    thread: DeviceThread
    store: StateStore
    speeds: SpeedStore
    hooks: Hooks
    changes: Changes


@dataclass(frozen=True)
class TextProcessor:
    """A loaded model's tokenizer, template and grammars. Any thread may use them."""

    vocabulary: Vocabulary
    replies: ReplyFactory


class Model:
    """Transitions run one at a time, with slow work off the event loop. Attributes never block.

    The caller must not cancel a transition, or step down a model that is in use. `Residency`
    guarantees both.
    """

    _own_facts: Facts
    """As the backend gave them, before the context was fitted to the budget."""

    def __init__(self, name: str, settings: ModelSettings, resources: WorkerResources) -> None:
        self.name = name
        self.settings = settings
        self.facts: Facts | None = None
        self.processor: TextProcessor | None = None
        self.engine: LlmEngine | None = None
        self.speed: SpeedModel | None = None
        self.totals = EngineTotals()
        self.loading = False
        self.last_error = ""
        self.chat_format = self.prompt_format = ""
        self._resources = resources
        self._backend = open_backend(settings, resources.device)
        self._draft = DraftLoader(settings, resources.device) if settings.draft else None
        self._event = HookEvent(name, settings.source, resources.device.name)
        self._lock = asyncio.Lock()
        resources.budget.add_holder(self)

    @property
    def state(self) -> ResidencyState:
        if self.engine:
            return ResidencyState.ACTIVE
        return ResidencyState.WARM if self.processor else ResidencyState.COLD

    @property
    def required_bytes(self) -> int:
        own = self.facts.required_bytes if self.facts else 0
        return own + (self._draft.required_bytes if self._draft else 0)

    @property
    def device_bytes(self) -> int:
        if not (engine := self.engine):
            return 0
        return engine.geometry.device_bytes + (self._draft.device_bytes if self._draft else 0)

    async def inspect(self) -> Facts:
        """Reads the files again if the model is COLD, since they may have changed."""
        if self.facts and self.processor:
            return self.facts
        async with self._loading():
            return await self._inspect()

    async def load(self) -> None:
        async with self._loading():
            if self.processor:
                log.info("%s is already %s", self.name, self.state.name)
                return
            began = time.monotonic()
            await self._inspect()
            await asyncio.to_thread(self._resources.hooks.before_load, self._event)
            await self._load()
            self._record_load(began)

    async def activate(self, memory: int) -> None:
        """If activation fails, the model is left WARM where possible."""
        async with self._loading():
            began, from_cold = time.monotonic(), self.processor is None
            await self._inspect()
            if from_cold:
                await asyncio.to_thread(self._resources.hooks.before_load, self._event)
            try:
                context = await asyncio.to_thread(self._open_context, memory)
            except Exception:
                await self._load()
                raise
            processor = await self._load(context)
            try:
                facts = self._fit_context(context.geometry)
                await self._start_engine(context, facts, processor)
                self.facts = facts
            except Exception:
                await asyncio.to_thread(context.close)
                raise
            assert self.speed
            if from_cold or not self.speed.load:
                self.speed.load = time.monotonic() - began
            self._record_load(began)
            await self._save_speed()

    async def step_down(self, state: ResidencyState) -> None:
        async with self._lock:
            if self.state <= state:
                log.info("%s is already %s", self.name, self.state.name)
                return
            await self._stop_engine()
            if state is ResidencyState.COLD:
                await self._unload()
            else:
                await asyncio.to_thread(self._backend.load)
            log.info("%s is %s", self.name, self.state.name)
        self._resources.changes.notify()

    @asynccontextmanager
    async def _loading(self) -> AsyncIterator[None]:
        async with self._lock:
            self.loading = True
            self._resources.changes.notify()
            try:
                yield
            except Exception as error:
                expected = isinstance(error, LayawayError)
                cause = str(error) if expected else f"{type(error).__name__}: {error}"
                if cause != self.last_error:
                    log.error(
                        "%s stays %s: %s", self.name, self.state.name, error, exc_info=not expected
                    )
                self.last_error = cause
                raise _load_error(error)(f"model {self.name}: {self.last_error}") from error
            finally:
                self.loading = False
                self._resources.changes.notify()

    def _record_load(self, began: float) -> None:
        seconds = time.monotonic() - began
        self.last_error = ""
        metrics.LOAD.labels(self.name, self.state.name.lower()).observe(seconds)
        log.info("%s is %s, after %.2f s", self.name, self.state.name, seconds)

    async def _inspect(self) -> Facts:
        if self.facts and self.processor:
            return self.facts
        facts = self._own_facts = await asyncio.to_thread(self._backend.inspect)
        if self._draft:
            await asyncio.to_thread(self._draft.inspect, facts)
        facts = self._fit_context()
        if facts != self.facts:
            self.facts, self.speed = facts, self._resources.speeds.read(facts.fingerprint)
        return facts

    def _fit_context(self, opened: Geometry | None = None) -> Facts:
        beside = self._draft.required_bytes if self._draft else 0
        return self._resources.budget.fit_context(self._own_facts, self.settings, beside, opened)

    async def _load(self, context: Context | None = None) -> TextProcessor:
        """On failure it frees everything: first the context, then the weights that it uses."""
        defaults = PromptOptions(
            template_kwargs=self.settings.template_kwargs,
            continue_final_message=self.settings.continue_final_message,
        )

        def load() -> TextProcessor:
            try:
                vocabulary = self._backend.load()
                replies = ReplyFactory(vocabulary, self.settings.chat_template, defaults)
                return TextProcessor(vocabulary, replies)
            except Exception:
                if context:
                    context.close()
                self._backend.unload()
                raise

        self.processor = self.processor or await asyncio.to_thread(load)
        self.chat_format = self.processor.replies.format_name
        self.prompt_format = self.processor.replies.prompt_format
        return self.processor

    def _open_context(self, memory: int) -> Context:
        if self._resources.device.is_cpu and self.required_bytes > memory:
            raise FailedPrecondition(
                f"it needs {self.required_bytes} bytes and the memory budget is {memory}; "
                "lower --ctx, or raise --memory-budget"
            )
        return self._backend.activate(memory - (self._draft.required_bytes if self._draft else 0))

    async def _start_engine(self, context: Context, facts: Facts, processor: TextProcessor) -> None:
        thread = self._resources.thread
        if self.speed is None:
            self.speed = await thread.call(
                lambda: calibrate(context, facts.is_encoder, time.monotonic)
            )
        self.speed.state_token_bytes = facts.kv_token_bytes
        self.speed.guess_context_costs(facts.kv_token_bytes, facts.weight_bytes)
        speculator = None
        if Capability.SPECULATION in facts.capabilities:
            draft = None
            if self._draft:
                draft = await asyncio.to_thread(self._draft.open, processor.vocabulary)
            speculator = Speculator(self.speed.predict(1), draft)
        engine = LlmEngine(
            context,
            facts,
            self._resources.store,
            self.speed,
            prefill_chunk=self.settings.prefill_chunk,
            speculator=speculator,
            totals=self.totals,
            wake=thread.send,
            spare_bytes=lambda: self._resources.budget.spare(facts, context.geometry.device_bytes),
        )
        await thread.call(lambda: thread.engines.append(engine))
        self.engine = engine

    async def _stop_engine(self) -> None:
        engine, thread = self.engine, self._resources.thread
        if engine is None:
            return

        def stop() -> None:
            thread.engines.remove(engine)
            for other in thread.engines:
                other.cache.pool.forget_refusal()
            engine.close()

        try:
            await thread.call(stop)
        except Exception:
            log.exception("%s didn't leave the device cleanly", self.name)
        self.engine, self.facts = None, self._fit_context()
        self.last_error = engine.fault or self.last_error
        if self._draft:
            await asyncio.to_thread(self._draft.unload)
        await self._save_speed()

    async def _unload(self) -> None:
        assert self.facts
        await asyncio.to_thread(self._resources.hooks.before_unload, self._event)
        await asyncio.to_thread(self._backend.unload)
        await asyncio.wrap_future(self._resources.store.flush(self.facts))
        self.processor = None

    async def _save_speed(self) -> None:
        if self.facts and self.speed:
            speeds = self._resources.speeds
            await asyncio.to_thread(speeds.write, self.facts.fingerprint, self.speed)


def _load_error(cause: Exception) -> type[LayawayError]:
    """A failed load is never the request's fault, whatever code its cause has."""
    if isinstance(cause, Unavailable):
        return ModelUnavailable
    return NotFound if isinstance(cause, NotFound) else FailedPrecondition
