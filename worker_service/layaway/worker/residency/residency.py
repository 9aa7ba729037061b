"""Shares a device among models: activation on demand, the memory budget, and idle timers."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Coroutine, Iterable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

from layaway.shared.changes import wait_for
from layaway.shared.errors import FailedPrecondition, LayawayError
from layaway.shared.settings.worker import WorkerSettings
from layaway.worker.backends.base import Facts
from layaway.worker.engine.engine import LlmEngine
from layaway.worker.engine.starvation import end_starvation
from layaway.worker.residency.model import Model, ResidencyState, TextProcessor, WorkerResources

log = logging.getLogger(__name__)

T = TypeVar("T")

_MIN_TURN_SECONDS = 2.0
_LOADS_A_TURN = 5
"""When another model needs the device, a busy one keeps it for this many times its load time."""


@dataclass
class _Use:
    """A model's requests. It steps down only with no users, and takes none while it does."""

    users: int = 0
    waiting: int = 0
    stepping_down: int = 0
    last_used: float = 0.0
    shrunk_at: float = 0.0
    activation: "asyncio.Task[None] | None" = field(default=None, repr=False)

    @property
    def idle(self) -> bool:
        return not (self.users or self.waiting)


class Residency:
    def __init__(
        self, models: Iterable[Model], resources: WorkerResources, settings: WorkerSettings
    ) -> None:
        self.memory_budget = resources.budget.total
        self._budget = resources.budget
        self._device = resources.device
        self._thread = resources.thread
        self._settings = settings
        self._changes = resources.changes
        self._served = list(models)
        self._uses = defaultdict(_Use, {model: _Use() for model in self._served})
        """It also holds models that are no longer served, for as long as anything uses them."""
        self._activation_lock = asyncio.Lock()
        """Models take the device one at a time, in the order that they asked."""
        self._tasks: set[asyncio.Task[Any]] = set()

    @property
    def used_bytes(self) -> int:
        return self._budget.used

    @property
    def models(self) -> list[Model]:
        return list(self._uses)

    def keep_only(self, models: Iterable[Model]) -> None:
        """Any other model is unloaded and forgotten as soon as it is idle."""
        self._served = list(models)
        self._changes.notify()

    def required_bytes(self, model: Model) -> int:
        """On a GPU, a model that is too large can keep some layers on the CPU."""
        needed = model.required_bytes
        return needed if self._device.is_cpu else min(needed, self.memory_budget)

    async def facts(self, model: Model) -> Facts:
        return model.facts or await self._shielded(model.inspect())

    async def prepare(self, model: Model) -> None:
        """Fetches and checks a model that is about to be served."""
        self._served.append(model)
        self._uses[model] = _Use()
        await self.facts(model)

    async def current_facts(self, model: Model) -> Facts:
        """Reads a COLD model's files again, since they may have been replaced."""
        return await self._shielded(model.inspect())

    @asynccontextmanager
    async def engine(
        self, model: Model, activate: bool
    ) -> AsyncIterator[tuple[LlmEngine, TextProcessor]]:
        """Keeps the model ACTIVE for the length of the block."""
        use = self._uses[model]
        use.waiting += 1
        try:
            while not (model.engine and model.processor) or model.engine.fault or use.stepping_down:
                if not activate:
                    state = "leaving the device" if model.engine else model.state.name
                    raise FailedPrecondition(f"model {model.name} is {state}; call Activate first")
                if use.activation is None or use.activation.done():
                    use.activation = self._spawn(self._activate(model))
                await asyncio.shield(use.activation)
        finally:
            use.waiting -= 1
            self._changes.notify()
        use.users += 1
        try:
            yield model.engine, model.processor
        finally:
            use.users -= 1
            self._touch(model)

    async def processor(self, model: Model) -> TextProcessor:
        """Loads the model if it is COLD."""
        while not model.processor:
            await self.load(model)
        self._touch(model)
        return model.processor

    async def load(self, model: Model) -> None:
        async def load() -> None:
            await model.load()
            self._touch(model)

        await self._shielded(load())

    async def activate(self, model: Model) -> None:
        if model.engine:
            log.info("%s is already ACTIVE", model.name)
        async with self.engine(model, activate=True):
            pass

    async def step_down(self, model: Model, state: ResidencyState) -> None:
        """Waits for running requests; new ones wait for it."""
        await self._shielded(self._step_down(model, state))

    async def sweep(self) -> None:
        """Runs for ever, stepping down the models that are idle or whose backend has failed."""
        while True:
            changed, now = self._changes.next, time.monotonic()
            self._forget_unserved()
            self._find_room_for_pools()
            deadlines = self._shrink_idle_pools(now)
            for model, use in self._uses.items():
                for deadline, state in self._deadlines(model, use):
                    if deadline <= now:
                        self._spawn(self._step_down(model, state))
                        break
                    deadlines.append(deadline)
            await wait_for(changed, min(deadlines) - now if deadlines else None)

    def _forget_unserved(self) -> None:
        for model, use in list(self._uses.items()):
            gone = model.state is ResidencyState.COLD and not (model.loading or use.stepping_down)
            if gone and use.idle and model not in self._served:
                del self._uses[model]

    def _shrink_idle_pools(self, now: float) -> list[float]:
        """Returns the times at which further pools will have been idle for long enough."""
        deadlines, seconds = [], self._settings.idle_shrink
        for model, use in self._uses.items():
            engine = model.engine
            if not (seconds and engine and engine.cache.pool.grown and use.idle):
                continue
            if use.last_used + seconds > now:
                deadlines.append(use.last_used + seconds)
            elif use.shrunk_at < use.last_used:
                use.shrunk_at = now
                self._spawn(self._shrink(engine))
        return deadlines

    def _find_room_for_pools(self) -> None:
        """A pool that must grow gets the memory of other models, once their replies have ended.

        If every ACTIVE model waits for memory, none would ever leave, so the latest gives way.
        """
        active = {model: model.engine for model in self._uses if model.engine}
        starved = [model for model, engine in active.items() if engine.admission.starved]
        if not starved:
            return
        self._thread.send()  # Memory may have been freed since they last tried.
        others = {model: self._uses[model] for model in active if model not in starved}
        if self._budget.promised or any(use.stepping_down for use in others.values()):
            return
        if others:
            model = min(others, key=lambda each: (not others[each].idle, others[each].last_used))
            self._spawn(self._step_down(model, ResidencyState.WARM))
        else:
            starved.sort(key=lambda each: self._uses[each].last_used, reverse=True)
            self._thread.send(lambda: end_starvation([active[model] for model in starved]))

    async def _shrink(self, engine: LlmEngine) -> None:
        await self._thread.call(lambda: engine.shrink() if engine in self._thread.engines else None)
        self._changes.notify()

    def _deadlines(self, model: Model, use: _Use) -> list[tuple[float, ResidencyState]]:
        if use.stepping_down or model.loading:
            return []
        if model.engine and model.engine.fault:
            return [(0, ResidencyState.COLD)]
        if model not in self._served and use.idle and model.state > ResidencyState.COLD:
            return [(0, ResidencyState.COLD)]
        settings = self._settings
        lowest = ResidencyState.WARM if model.settings.keep_warm else ResidencyState.COLD
        limits = [(settings.idle_unload, lowest), (settings.idle_deactivate, ResidencyState.WARM)]
        return [
            (use.last_used + seconds, state)
            for seconds, state in limits
            if seconds and use.idle and model.state > state
        ]

    def _step_down(self, model: Model, state: ResidencyState) -> Coroutine[Any, Any, None]:
        """Blocks new requests at once, before the returned coroutine starts."""
        use = self._uses[model]
        use.stepping_down += 1

        async def step_down() -> None:
            try:
                await self._changes.until(lambda: not use.users)
                await model.step_down(state)
            finally:
                use.stepping_down -= 1
                self._changes.notify()

        return step_down()

    async def _activate(self, model: Model) -> None:
        use = self._uses[model]
        await model.inspect()  # A download doesn't hold up the other models.
        await self._changes.until(
            lambda: not (use.stepping_down or (model.engine and model.engine.fault))
        )
        async with self._activation_lock:
            if model.engine:
                return
            budget, needed = self.memory_budget, self.required_bytes(model)
            if needed <= budget:
                await self._make_room(needed)
            self._budget.promised = needed
            try:
                await model.activate(budget - self.used_bytes if needed <= budget else budget)
            finally:
                self._budget.promised = 0
                self._touch(model)

    async def _make_room(self, needed: int) -> None:
        """Evicts idle models first. A busy one gets a grace period, so that models don't thrash."""
        asked_at = time.monotonic()
        while self.used_bytes + needed > self.memory_budget:
            changed = self._changes.next
            active = [(model, use) for model, use in self._uses.items() if model.engine]
            model, use = min(active, key=lambda pair: (not pair[1].idle, pair[1].last_used))
            load_seconds = model.speed.load if model.speed else 0
            left = asked_at + max(_MIN_TURN_SECONDS, _LOADS_A_TURN * load_seconds)
            left -= time.monotonic()
            if use.idle or left <= 0:
                await self._step_down(model, ResidencyState.WARM)
            else:
                await wait_for(changed, left)

    def _touch(self, model: Model) -> None:
        self._uses[model].last_used = time.monotonic()
        self._changes.notify()

    async def _shielded(self, transition: Coroutine[Any, Any, T]) -> T:
        """A transition runs to its end, even if the caller who asked for it leaves."""
        return await asyncio.shield(self._spawn(transition))

    def _spawn(self, transition: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        def done(task: "asyncio.Task[T]") -> None:
            self._tasks.discard(task)
            with suppress(LayawayError, asyncio.CancelledError):  # The model has logged it.
                task.result()

        task = asyncio.create_task(transition)
        self._tasks.add(task)
        task.add_done_callback(done)
        return task
