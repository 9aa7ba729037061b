"""Conversations across the fleet: following each from worker to worker, saving and clearing it."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import suppress
from copy import deepcopy

from cachetools import LRUCache

from layaway.router.fleet.local import LocalWorker
from layaway.router.fleet.registry import Fleet
from layaway.router.fleet.remote import RemoteWorker
from layaway.router.fleet.worker import WorkerHandle
from layaway.router.kv.prefix_index import PrefixIndex
from layaway.router.scheduling.filters import check_possible
from layaway.router.scheduling.request import Request
from layaway.router.scheduling.scheduler import Scheduler
from layaway.shared import limits
from layaway.shared.errors import (
    FailedPrecondition,
    InvalidArgument,
    LayawayError,
    ModelNotFound,
    NotFound,
    Unavailable,
    Unimplemented,
)
from layaway.shared.prefix_hashes import session_hash
from layaway.shared.runtime.auth import Caller
from layaway.shared.text import join_names
from layaway.v1 import generation_pb2 as pb

_REMEMBERED_SESSIONS = 16384


class Sessions:
    def __init__(
        self, fleet: Fleet, scheduler: Scheduler, index: PrefixIndex, on_disk: bool
    ) -> None:
        self._fleet = fleet
        self._scheduler = scheduler
        self._index = index
        self._on_disk = on_disk
        self._latest_worker = LRUCache[tuple[str, int], str](_REMEMBERED_SESSIONS)
        """The name of the worker that had each session's latest turn, by model and session."""

    def record_turn(self, model: str, session: str, worker: WorkerHandle, caller: Caller) -> None:
        """Drops the session's older turns on other workers, so that no router saves a stale one."""
        hashed = session_hash(caller.tenant, session)
        former = self._latest_worker.get((model, hashed))
        self._latest_worker[model, hashed] = worker.name

        async def drop(other: WorkerHandle) -> None:
            # The next turn may have gone back there already.
            if not any(request.session == hashed for request in other.view.requests):
                request = pb.ClearStateRequest(model=model, session=session)
                await self._clear_on(other, request, caller)

        for other in self._fleet.offering(model):
            holds = other.name == former or self._index.session(other.view, model, hashed)
            if holds and other is not worker and other.link:
                self._fleet.spawn(drop(other))

    async def save(
        self, request: pb.SaveStateRequest, caller: Caller
    ) -> AsyncGenerator[pb.StateChunk, None]:
        limits.check_names(session=request.session)
        if request.HasField("conversation"):
            caller.require_operator("saving a conversation by its id")
        elif not request.session:
            raise InvalidArgument("session is empty; name the session that the requests named")
        session = session_hash(caller.tenant, request.session)
        failure: LayawayError | None = None
        for model, worker in await self._locations(request.model, session):
            asked = deepcopy(request)
            asked.model = model
            begun = False
            try:
                with self._scheduler.using(worker.view, model):
                    link = await worker.connect()
                    with link.call(link.bulk.SaveState, asked, caller) as chunks:
                        async for chunk in chunks:
                            begun = True
                            yield chunk
                return
            except (NotFound, Unimplemented, FailedPrecondition, Unavailable) as error:
                if begun:
                    raise
                # If a worker couldn't be asked, the session may be there: don't say "not found".
                if failure is None or (
                    isinstance(error, Unavailable) and isinstance(failure, NotFound)
                ):
                    failure = error
        raise failure or NotFound(f"no worker that is up holds the session {request.session!r}")

    async def clear(self, request: pb.ClearStateRequest, caller: Caller) -> pb.ClearStateResponse:
        if not (request.session or request.prefixes or request.all):
            raise InvalidArgument("set one of session, prefixes and all")
        limits.check_names(session=request.session)
        request.model = await self._resolve(request.model)
        workers = [each for each in self._fleet.workers if _may_offer(each, request.model)]
        asked = [worker for worker in workers if self._may_hold(worker)]
        left = [f"{it.name} ({it.view.unavailable})" for it in workers if _is_cut_off(it)]
        outcomes = await asyncio.gather(*(self._clear_on(each, request, caller) for each in asked))
        cleared = 0
        for worker, outcome in zip(asked, outcomes, strict=True):
            if isinstance(outcome, LayawayError):
                left.append(f"{worker.name} ({outcome})")
            else:
                cleared += outcome
        if left:
            raise Unavailable(
                f"{cleared} conversations were cleared, but state may be left on "
                f"{join_names(left)}; call ClearState again when that is mended"
            )
        return pb.ClearStateResponse(cleared=cleared)

    async def _clear_on(
        self, worker: WorkerHandle, request: pb.ClearStateRequest, caller: Caller
    ) -> int | LayawayError:
        try:
            with self._scheduler.using(worker.view, request.model):
                link = await worker.connect()
                response = await link.ask(link.worker.ClearState, request, caller)
                if request.session:
                    session = session_hash(caller.tenant, request.session)
                    self._index.drop_session_notes(worker.view, request.model, session)
                await worker.refresh()
        except (ModelNotFound, Unimplemented):
            return 0
        except LayawayError as error:
            return error
        return response.cleared

    async def _resolve(self, model: str) -> str:
        await self._fleet.wait_for_models()
        if model := model and self._fleet.resolve(model):
            check_possible(Request(model=model, needs_slot=False), self._fleet.views)
        return model

    async def _locations(self, model: str, session: int) -> list[tuple[str, WorkerHandle]]:
        """The models and workers that may hold a session, likeliest first.

        Those with no sign of it count too, because a worker reports only its latest sessions.
        """
        model = await self._resolve("" if model == "auto" else model)

        def tokens(name: str, worker: WorkerHandle) -> int:
            held = self._index.session(worker.view, name, session)
            return held.tokens if held else 0

        def likelihood(location: tuple[str, WorkerHandle]) -> tuple[bool, int, bool, bool]:
            name, worker = location
            is_latest = self._latest_worker.get((name, session)) == worker.name
            saves = name in worker.view.replicas and worker.view.replicas[name].saves_state
            return is_latest, tokens(name, worker), saves, worker.link is not None

        # A remote worker that went down with the session is listed, so that the error names it.
        found = [
            (name, worker)
            for worker in self._fleet.workers
            for name in worker.view.replicas
            if model in ("", name)
            if self._may_hold(worker) or (isinstance(worker, RemoteWorker) and tokens(name, worker))
        ]
        if not any((name, session) in self._latest_worker for name, _ in found):
            await asyncio.gather(*(_start_if_never_run(worker) for _, worker in found))
        found.sort(key=likelihood, reverse=True)
        # A copy that is shorter than the likeliest is an older turn.
        return [each for each in found if not 0 < tokens(*each) < tokens(*found[0])]

    def _may_hold(self, worker: WorkerHandle) -> bool:
        """A local worker with no process may have state on disk, and is started to reach it."""
        return worker.link is not None or (isinstance(worker, LocalWorker) and self._on_disk)


def _may_offer(worker: WorkerHandle, model: str) -> bool:
    """A worker that this router has never heard from may have any model."""
    return not model or model in worker.view.replicas or not worker.status.name


def _is_cut_off(worker: WorkerHandle) -> bool:
    """One that has left DNS is gone for good. Any other may come back with what it had."""
    return isinstance(worker, RemoteWorker) and worker.link is None and worker.listed


async def _start_if_never_run(worker: WorkerHandle) -> None:
    """What a local worker has on disk is unknown until it has run once."""
    if not worker.status.instance:
        with suppress(LayawayError):
            await worker.connect()
