"""SaveState, RestoreState and ClearState."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from layaway.shared import limits
from layaway.shared.errors import FailedPrecondition, InvalidArgument, NotFound, TooLong
from layaway.shared.runtime.auth import current_caller
from layaway.v1 import generation_pb2 as pb
from layaway.worker.api.wire import read_cache_key
from layaway.worker.backends.base import Capability, Facts
from layaway.worker.engine.job import RestoreJob
from layaway.worker.kv_cache.conversation import CacheKey, KvConversation, Selector, Snapshot
from layaway.worker.kv_cache.serialization import StateHead
from layaway.worker.kv_cache.upload import StateUpload
from layaway.worker.residency.model import Model
from layaway.worker.worker import Worker


async def save_state(
    worker: Worker, request: pb.SaveStateRequest
) -> AsyncGenerator[pb.StateChunk, None]:
    tenant = current_caller.get().tenant
    exporting = worker.export_budget.export(tenant, lambda: copy_state(worker, request))
    if request.HasField("conversation"):  # This is how a router relays a state.
        exporting = worker.transfers.track(exporting)
    async with exporting as export:
        for chunk in export.chunks(limits.STATE_CHUNK_BYTES):
            yield pb.StateChunk(data=chunk)


async def copy_state(worker: Worker, request: pb.SaveStateRequest) -> Snapshot:
    model = worker.model(request.model)
    by_id = request.HasField("conversation")
    if by_id == bool(request.session):
        raise InvalidArgument("set exactly one of session and conversation")
    session = read_cache_key(request.session).session

    def wanted(conversation: KvConversation) -> bool:
        if by_id:
            return conversation.id == request.conversation
        return conversation.key.session == session

    snapshot = await _find(worker, model, wanted)
    if snapshot is None:
        name = f"conversation {request.conversation}" if by_id else f"session {request.session!r}"
        raise NotFound(f"{name} has no state for model {model.name} on {worker.name}")
    return snapshot


async def restore_state(
    worker: Worker, parts: AsyncIterator[pb.RestoreStateRequest]
) -> pb.RestoreStateResponse:
    first = await anext(parts, pb.RestoreStateRequest())
    model = worker.model(first.model)
    with worker.admit(model, first.device) as active, ExitStack() as reservation:
        await worker.require(model, Capability.KV_CACHE)
        upload = StateUpload(first.data, (part.data async for part in parts))
        active.receiving = True
        head, snapshot = await _receive(worker, model, upload, first.rebuild, reservation)
        active.receiving = False

        tokens = head.conversation.tokens
        job = RestoreJob(tokens, _restored_key(first, head.conversation.key))
        job.branch_points = head.branch_points
        async with worker.residency.engine(model, first.activate) as (engine, processor):
            # The model's file may have been replaced during the upload.
            _check_fit(head, model, engine.facts)
            if max(tokens) >= processor.vocabulary.size:
                raise InvalidArgument("the saved state has a token outside the model's vocabulary")
            if engine.cache.kv_format.can_read(head.kv_format):
                job.snapshot = snapshot
            offered = job.snapshot is not None
            del snapshot
            await worker.run(active, engine, job)
    return pb.RestoreStateResponse(
        tokens=len(job.tokens), rebuilt=not (offered and job.restored), worker=worker.name
    )


async def clear_state(worker: Worker, request: pb.ClearStateRequest) -> pb.ClearStateResponse:
    if not (request.session or request.prefixes or request.all):
        raise InvalidArgument("set one of session, prefixes and all")
    key = read_cache_key(request.session)
    model = worker.model(request.model) if request.model else None

    def covers(theirs: CacheKey) -> bool:
        return theirs.tenant == key.tenant and (request.all or theirs.session == key.session)

    def unwanted(conversation: KvConversation) -> bool:
        return covers(conversation.key)

    def clear_device() -> list[KvConversation]:
        engines = worker.thread.engines
        ours = [each for each in engines if not facts or each.cache.kv_format.matches_model(facts)]
        return [each for engine in ours for each in engine.clear(covers)]

    # A transfer could end during the waits below, and another could begin.
    worker.transfers.withdraw(covers)
    # State moves from requests to the device to the store, so clearing in that order misses none.
    for active in worker.requests:
        # By name, because a model that a reload has replaced still finishes its requests.
        if model is None or active.model.name == model.name:
            active.clear_state(covers)
    facts = await worker.residency.facts(model) if model else None
    await asyncio.wrap_future(worker.store.after_io())  # Waits for the start-up scan of the disk.
    cleared = await worker.thread.call(clear_device)
    stored = worker.store.select(facts, unwanted)
    worker.store.remove(stored)
    worker.transfers.withdraw(covers)
    left = await asyncio.wrap_future(worker.store.delete_leftovers(facts, unwanted))
    worker.changes.notify()
    if left:
        files = ", ".join(f"{path.name} ({reason})" for path, reason in left.items())
        raise FailedPrecondition(
            f"{worker.name} can't delete {len(left)} of the state's files: {files}"
        )
    ids = {each.id for each in cleared} | {entry.conversation.id for entry in stored}
    return pb.ClearStateResponse(cleared=len(ids))


async def _find(worker: Worker, model: Model, wanted: Selector) -> Snapshot | None:
    facts = await worker.require(model, Capability.KV_CACHE)
    # The first write to new memory can take several times as long as the copy itself. So it is
    # made here, where no running reply waits for it.
    size = model.engine.cache.buffer_bytes(wanted, facts.kv_token_bytes) if model.engine else 0
    buffer = await asyncio.to_thread(np.ones, size, np.uint8) if size else None

    def from_device() -> Snapshot | None:
        engine = model.engine
        usable = engine and engine in worker.thread.engines and not engine.fault
        return engine.cache.snapshot(wanted, buffer) if engine and usable else None

    if snapshot := await worker.thread.call(from_device):
        return snapshot
    for entry in worker.store.select(facts, wanted):
        if snapshot := await asyncio.wrap_future(worker.store.fetch(entry)):
            return snapshot
    return None


async def _receive(
    worker: Worker, model: Model, upload: StateUpload, rebuild: bool, reservation: ExitStack
) -> tuple[StateHead, Snapshot | None]:
    """Keeps the payload only if it may be loaded, and the budget has room for it."""
    facts = await worker.residency.current_facts(model)
    head = await upload.read_head(facts.context, limits.STATE_BYTES)
    _check_fit(head, model, facts)
    upload.check_payload_size(head, facts)
    readable = head.kv_format.fingerprint == facts.fingerprint
    if engine := model.engine:
        readable = engine.cache.kv_format.can_read(head.kv_format)
    room = worker.upload_budget.reserve(upload.layout.payload_bytes)
    keep = readable and not rebuild and reservation.enter_context(room)
    payload = await upload.read_payload(keep)
    return head, await asyncio.to_thread(head.with_payload, payload) if keep else None


def _check_fit(head: StateHead, model: Model, facts: Facts) -> None:
    if not head.kv_format.matches_model(facts):
        raise FailedPrecondition(f"the state was saved from other weights than {model.name}'s")
    if len(head.conversation.tokens) > facts.context:
        raise TooLong(len(head.conversation.tokens), facts.context)


def _restored_key(request: pb.RestoreStateRequest, saved: CacheKey) -> CacheKey:
    if request.keep_identity:
        return saved
    key = read_cache_key(request.session, request.cache_salt)
    # Prefix hashes include their scope, so they are useless in another one.
    return replace(key, prefix_hashes=saved.prefix_hashes) if key.scope == saved.scope else key
