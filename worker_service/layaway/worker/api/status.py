"""GetInfo and WatchStatus."""

import asyncio
import os
import uuid
from collections.abc import AsyncGenerator, Iterable, Iterator
from itertools import islice

from layaway.shared.changes import wait_for
from layaway.shared.settings.models import DEFAULT_SLOTS
from layaway.v1 import worker_pb2 as pb
from layaway.worker.api.progress import device_progress, load_progress
from layaway.worker.api.reporting import (
    HEARTBEAT_SECONDS,
    MAX_CONVERSATIONS,
    MIN_GAP_SECONDS,
    write_speed,
    write_work,
)
from layaway.worker.backends.base import Capability, Facts, Fit
from layaway.worker.engine.generation import GenerationJob
from layaway.worker.kv_cache.conversation import KvConversation
from layaway.worker.residency.model import Model, ResidencyState
from layaway.worker.worker import ActiveRequest, Worker


class StatusReporter:
    """Builds status messages. It reads the engines without a lock, so counts may lag by a step."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._instance = uuid.uuid4().hex
        self._closed = False
        self.watchers = 0

    async def watch(self) -> AsyncGenerator[pb.WorkerStatus, None]:
        changes = self._worker.changes
        self.watchers += 1
        try:
            while not self._closed:
                changed, loading = changes.next, self._loading()
                yield self.worker_status(self._worker.models.values())
                await self._wait_for_change(changed, loading)
        finally:
            self.watchers -= 1
            changes.notify()

    def close(self) -> None:
        """Ends every watch."""
        self._closed = True
        self._worker.changes.notify()

    def worker_status(self, models: Iterable[Model]) -> pb.WorkerStatus:
        worker = self._worker
        return pb.WorkerStatus(
            name=worker.name,
            device=worker.device.name,
            description=worker.device.description,
            pid=os.getpid(),
            instance=self._instance,
            draining=worker.intake.draining,
            memory_budget_bytes=worker.residency.memory_budget,
            memory_used_bytes=worker.residency.used_bytes,
            step_seconds=worker.thread.step_seconds,
            device_progress=device_progress(worker),
            load_progress=None if worker.hooks.waiting else load_progress(),
            models=map(self.model_status, models),
        )

    def model_status(self, model: Model) -> pb.ModelStatus:
        worker = self._worker
        status = pb.ModelStatus(
            name=model.name,
            aliases=model.settings.aliases,
            state=pb.ModelState.ValueType(model.state),
            loading=model.loading,
            last_error=model.last_error,
            backend=model.settings.backend,
            slots=model.settings.slots or DEFAULT_SLOTS,
            device_bytes=model.device_bytes,
            required_bytes=worker.residency.required_bytes(model),
            work=[_work(active) for active in worker.requests if active.model.name == model.name],
            pausable=True,
            steps=model.totals.steps,
            chat_format=model.chat_format,
            resumption=pb.Resumption(prompt_format=model.prompt_format, continues_text=True),
        )
        if facts := model.facts:
            status.format, status.architecture = facts.format, facts.architecture
            status.parameters, status.quantization = facts.parameters, facts.quantization
            status.context, status.slots = facts.context, facts.slots
            status.fingerprint, status.shape = facts.fingerprint, facts.shape
            status.capabilities.extend(
                pb.Capability.Value(f"CAPABILITY_{each.name}")
                for each in Capability
                if each in facts.capabilities
            )
            status.weight_bytes = facts.weight_bytes
            status.host_bytes = 0 if model.state is ResidencyState.COLD else facts.weight_bytes
            cached = self._conversations(model, facts)
            for conversation, size in islice(cached, MAX_CONVERSATIONS):
                status.conversations.add(
                    id=conversation.id,
                    marks=conversation.key.prefix_hashes,
                    session=conversation.key.session,
                    tokens=len(conversation.tokens),
                    bytes=size,
                )
        if model.speed:
            status.speed.CopyFrom(write_speed(model.speed))
        if engine := model.engine:
            status.kv_tokens = engine.cache.accounting.cells
            status.kv_used_tokens = engine.cache.accounting.used
            if fit := engine.geometry.fit:
                status.fit.CopyFrom(_fit(fit))
        return status

    async def _wait_for_change(self, changed: asyncio.Event, loading: list[Model]) -> None:
        """A load's start and end skip the gap, because routers blame a crash on the load."""
        try:
            async with asyncio.timeout(MIN_GAP_SECONDS):
                await self._worker.changes.until(lambda: self._loading() != loading)
        except TimeoutError:
            await wait_for(changed, HEARTBEAT_SECONDS - MIN_GAP_SECONDS)

    def _loading(self) -> list[Model]:
        return [model for model in self._worker.models.values() if model.loading]

    def _conversations(self, model: Model, facts: Facts) -> Iterator[tuple[KvConversation, int]]:
        """Latest first, each with the size of its saved state."""
        if engine := model.engine:
            for sequence, conversation in reversed(list(engine.cache.idle.items())):
                yield conversation, engine.cache.saved_bytes(sequence, facts.kv_token_bytes)
        for entry in self._worker.store.select(facts, limit=MAX_CONVERSATIONS):
            yield entry.conversation, entry.size


def _fit(fit: Fit) -> pb.ModelFit:
    message = pb.ModelFit(
        measured=fit.measured,
        layers=fit.layers,
        gpu_layers=fit.gpu_layers,
        cpu_expert_layers=fit.cpu_expert_layers,
    )
    for use in fit.memory:
        message.memory.add(
            device=use.device,
            weight_bytes=use.weights,
            cache_bytes=use.cache,
            compute_bytes=use.compute,
        )
    return message


def _work(active: ActiveRequest) -> pb.Work:
    work = write_work(active.caller, active.estimated_tokens, active.expected_tokens)
    if job := active.job:
        work.running, work.context_tokens = job.sequence is not None, len(job.tokens)
        work.prefill_tokens = max(job.pending - 1, 0)
        if isinstance(job, GenerationJob):
            work.generated_tokens = len(job.reply.tokens)
    return work
