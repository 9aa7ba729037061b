"""A device, its models, and the requests in progress on them."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from layaway.shared import limits
from layaway.shared.changes import Changes
from layaway.shared.errors import ModelNotFound, NotFound, TooLong
from layaway.shared.matching import device_matches, lacking
from layaway.shared.runtime.auth import Caller, current_caller
from layaway.shared.settings import Settings
from layaway.shared.settings.models import ModelSettings
from layaway.shared.state_folders import claim_state_dir
from layaway.worker import metrics
from layaway.worker.backends.base import Capability, Facts
from layaway.worker.devices import Device
from layaway.worker.engine.engine import LlmEngine
from layaway.worker.engine.job import EngineJob
from layaway.worker.engine.thread import DeviceThread
from layaway.worker.intake import Intake
from layaway.worker.kv_cache.conversation import CacheKey
from layaway.worker.kv_cache.export import ExportBudget, Transfers
from layaway.worker.kv_cache.store import StateStore
from layaway.worker.kv_cache.tickets import Tickets
from layaway.worker.kv_cache.upload import UploadBudget
from layaway.worker.residency.budgets import MemoryBudget, state_disk, state_memory
from layaway.worker.residency.hooks import Hooks
from layaway.worker.residency.model import Model, ResidencyState, WorkerResources
from layaway.worker.residency.residency import Residency
from layaway.worker.residency.speeds import SpeedStore

_MEMORY_CHECK_SECONDS = 5
_MIN_TRANSIT_BYTES = 256 << 20


@dataclass(eq=False)
class ActiveRequest:
    """A request, from its arrival to its end."""

    model: Model
    caller: Caller
    estimated_tokens: int
    expected_tokens: int
    job: EngineJob | None = None
    receiving: bool = False
    """Its upload is still arriving. That is up to the caller, so `max_waiting` leaves it out."""
    _clears: list[Callable[[CacheKey], bool]] = field(default_factory=list)

    def clear_state(self, covers: Callable[[CacheKey], bool]) -> None:
        """If its cache key is covered, the request goes on but leaves no state behind."""
        self._clears.append(covers)
        if self.job:
            self.start(self.job)

    def start(self, job: EngineJob) -> None:
        self.job, key = job, job.cache_key
        job.cleared |= key is not None and any(covers(key) for covers in self._clears)
        self._clears.clear()


class Worker:
    def __init__(self, name: str, device: Device, settings: Settings) -> None:
        self.name = name
        self.device = device
        self.changes = Changes()
        self.thread = DeviceThread(settings.stream_interval, self.changes.notify)
        folder = claim_state_dir(settings, device.name) / device.name
        self.store = StateStore(folder, state_memory(settings), state_disk(settings, folder))
        in_transit = max(self.store.host.budget, _MIN_TRANSIT_BYTES)
        self.upload_budget = UploadBudget(in_transit)
        self.export_budget = ExportBudget(in_transit, limits.MAX_SAVE_WAIT_SECONDS)
        self.transfers = Transfers()
        self.tickets = Tickets(limits.MAX_TICKET_SECONDS)
        self.hooks = Hooks(settings.before_load, settings.before_unload)
        speeds = SpeedStore(folder, device)
        budget = MemoryBudget(device, settings)
        self._resources = resources = WorkerResources(
            device, budget, self.thread, self.store, speeds, self.hooks, self.changes
        )
        self.models = {
            name: Model(name, settings.model(name), resources)
            for name, model in settings.models.items()
            if model.runs_on(device.name)
        }
        self.residency = Residency(self.models.values(), resources, settings)
        self.requests: dict[ActiveRequest, None] = {}
        self.intake = Intake(name, settings.max_waiting)
        self._handing_over = False
        for model in self.models:
            metrics.declare(model)

    def model(self, name: str) -> Model:
        if name in ("", "auto") and self.models:
            return next(iter(self.models.values()))
        aliased = (each for each in self.models.values() if name in each.settings.aliases)
        if model := self.models.get(name) or next(aliased, None):
            return model
        offered = ", ".join(self.models) or "none"
        raise ModelNotFound(f"unknown model {name[:80]!r}; {self.name} has {offered}")

    async def set_models(self, settings: Settings) -> list[Model]:
        """Serves these models from now on, and returns the new ones.

        They are all fetched and checked first, so a failure changes nothing. A model that is
        replaced or removed finishes its requests, and is then unloaded.
        """
        wanted: dict[str, Model] = {}
        try:
            for name, model in settings.models.items():
                if model.runs_on(self.device.name):
                    wanted[name] = await self._model_for(name, settings.model(name))
        except BaseException:
            wanted = self.models
            raise
        finally:
            before, self.models = self.models, wanted
            self.residency.keep_only(wanted.values())
        for name, served in wanted.items():
            served.settings = settings.model(name)
        return [model for name, model in wanted.items() if model is not before.get(name)]

    async def require(self, model: Model, *needed: Capability) -> Facts:
        facts = await self.residency.facts(model)
        if not facts.capabilities.issuperset(needed):
            has = [each.name.lower() for each in facts.capabilities]
            raise lacking(f"model {model.name}", has, [each.name.lower() for each in needed])
        return facts

    @contextmanager
    def admit(
        self, model: Model, device: str, estimated_tokens: int = 0, expected_tokens: int = 0
    ) -> Iterator[ActiveRequest]:
        """Lists a request that runs the model, for the length of the block."""
        if device not in ("", self.name) and not device_matches(device, self.device.name):
            raise NotFound(f"unknown device {device[:80]!r}; this worker is {self.device.name}")
        with self.intake.admit(model.name, sum(not each.receiving for each in self.requests)):
            active = ActiveRequest(model, current_caller.get(), estimated_tokens, expected_tokens)
            self.requests[active] = None
            try:
                yield active
            except TooLong as error:
                error.limit = error.limit or (model.facts.context_limit if model.facts else None)
                raise
            finally:
                del self.requests[active]
                self.changes.notify()

    async def run(
        self,
        active: ActiveRequest,
        engine: LlmEngine,
        job: EngineJob,
        on_output: Callable[[], None] = lambda: None,
    ) -> None:
        """Runs a job to its end, and calls `on_output` whenever it may have some."""
        if self._handing_over:
            raise self.intake.shutting_down()
        ended = asyncio.Event()

        def on_update() -> None:
            on_output()
            if job.ended:
                ended.set()

        job.on_update, job.share = on_update, active.caller.share
        active.start(job)
        self.thread.send(lambda: engine.submit(job))
        try:
            await ended.wait()
        finally:
            job.on_update = lambda: None  # The cycle would keep the job and its prompt in memory.
            if not job.ended:
                self.thread.send(lambda: engine.cancel(job))
        if job.error:
            raise job.error

    async def follow_free_memory(self, settings: Settings) -> None:
        """Runs for ever. Models and other workers take memory, and cached state must yield it."""
        while True:
            await asyncio.sleep(_MEMORY_CHECK_SECONDS)
            self.store.host.budget = state_memory(settings, held=self.store.host.bytes)

    async def drain(self, seconds: float) -> None:
        """Refuses new requests. Those still running after `seconds` fail, to resume elsewhere."""
        self.intake.draining = True
        self.changes.notify()
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.changes.until(lambda: not self.requests)
        self._handing_over = True
        await self.thread.call(self._hand_over)

    async def close(self) -> None:
        """Unloads every model, which takes its cached state to disk."""
        cold = ResidencyState.COLD
        loaded = [model for model in self.residency.models if model.state is not cold]
        await asyncio.gather(*(self.residency.step_down(model, cold) for model in loaded))

    async def _model_for(self, name: str, settings: ModelSettings) -> Model:
        """The model in use, unless more than its aliases has changed."""
        if (model := self.models.get(name)) and _same_but_for_aliases(model.settings, settings):
            return model
        model = Model(name, settings, self._resources)
        await self.residency.prepare(model)
        metrics.declare(name)
        return model

    def _hand_over(self) -> None:
        for engine in self.thread.engines:
            for job in engine.admission.jobs:
                engine.cancel(job, self.intake.shutting_down())


def _same_but_for_aliases(old: ModelSettings, new: ModelSettings) -> bool:
    return old.model_dump(exclude={"aliases"}) == new.model_dump(exclude={"aliases"})
