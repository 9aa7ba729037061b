"""Moves the conversations off a worker that gets no new work."""

import asyncio
import logging
from contextlib import suppress
from hashlib import blake2b
from weakref import WeakSet

from layaway.router.fleet.link import Link
from layaway.router.fleet.registry import Fleet
from layaway.router.fleet.worker import WorkerHandle
from layaway.router.kv.prefix_index import PrefixIndex
from layaway.router.kv.transfer import transfer
from layaway.router.scheduling.scheduler import Scheduler
from layaway.shared.errors import LayawayError, NotFound
from layaway.v1 import worker_pb2

log = logging.getLogger(__name__)

_POLL = 0.05
_MAX_FAILURES = 3


class Drainer:
    def __init__(self, fleet: Fleet, scheduler: Scheduler, index: PrefixIndex) -> None:
        self._fleet = fleet
        self._scheduler = scheduler
        self._index = index
        self._leaving: WeakSet[Link] = WeakSet()

    def notice(self, worker: WorkerHandle) -> None:
        """Drains a worker that has said that it is shutting down."""
        if (link := worker.link) and link.draining and link not in self._leaving:
            self._leaving.add(link)
            self._fleet.spawn(self._drain_and_disconnect(worker, link))

    async def drain(self, source: WorkerHandle) -> int:
        """Moves what it holds now, then what its running replies leave. Returns how many moved."""
        tried: set[tuple[int, int]] = set()
        moved = failures = 0
        # Being in use also keeps a local worker from exiting meanwhile.
        with self._scheduler.using(source.view, model=""):
            while source.link and source.view.unavailable:
                if not (busy := _is_busy(source)):
                    with suppress(LayawayError):
                        await source.refresh()
                for model, conversation in _conversations(source):
                    key = (conversation.id, conversation.tokens)
                    if key in tried or failures >= _MAX_FAILURES:
                        continue
                    tried.add(key)
                    try:
                        if await self._move(source, model, conversation):
                            moved, failures = moved + 1, 0
                    except LayawayError as error:
                        failures += 1
                        log.warning("can't move a conversation off %s: %s", source.name, error)
                if not busy:
                    break
                await asyncio.sleep(_POLL)
        log.info("worker %s has drained; %d conversations moved", source.name, moved)
        return moved

    async def _drain_and_disconnect(self, worker: WorkerHandle, link: Link) -> None:
        """A draining worker exits when its last router stops watching it."""
        log.info("worker %s is draining", worker.name)
        await self.drain(worker)
        worker.disconnect(link, "it has drained")

    async def _move(
        self,
        source: WorkerHandle,
        model: worker_pb2.ModelStatus,
        conversation: worker_pb2.Conversation,
    ) -> bool:
        target, link = self._target(model, conversation), source.link
        if target is None or link is None:
            return False
        try:
            with self._scheduler.using(target.view, model.name):
                await transfer(model.name, conversation.id, link, await target.connect(), "drain")
                # Otherwise its next turn could come before the report, and move it again.
                await target.refresh()
        except NotFound:
            log.debug("a conversation was evicted or extended before it could move")
            return False
        return True

    def _target(
        self, model: worker_pb2.ModelStatus, conversation: worker_pb2.Conversation
    ) -> WorkerHandle | None:
        """Every router picks the same one, so that the others find it there and skip it."""

        def rank(worker: WorkerHandle) -> tuple[bool, bytes]:
            draw = blake2b(f"{conversation.id} {worker.status.instance}".encode()).digest()
            return worker.view.replicas[model.name].active, draw

        targets = [
            worker
            for worker in self._fleet.offering(model.name)
            if not worker.view.unavailable
            and worker.view.replicas[model.name].saves_state
            and worker.view.replicas[model.name].fingerprint in ("", model.fingerprint)
        ]
        if any(self._holds(worker, model.name, conversation) for worker in targets):
            return None
        return max(targets, key=rank, default=None)

    def _holds(
        self, worker: WorkerHandle, model: str, conversation: worker_pb2.Conversation
    ) -> bool:
        index, hashes = self._index, conversation.marks
        if not (hashes and index.has_prefix(worker.view, model, hashes[-1])):
            return False
        if conversation.HasField("session"):
            return index.session(worker.view, model, conversation.session) is not None
        return True


def _is_busy(worker: WorkerHandle) -> bool:
    if any(request.model for request in worker.view.requests):
        return True
    # Only a worker that is shutting down will stop getting other routers' work.
    return worker.status.draining and any(model.work for model in worker.status.models)


def _conversations(
    worker: WorkerHandle,
) -> list[tuple[worker_pb2.ModelStatus, worker_pb2.Conversation]]:
    """Oldest first, so that the latest are the last that their new worker would evict."""
    return [
        (model, conversation)
        for model in worker.status.models
        if worker_pb2.CAPABILITY_KV_CACHE in model.capabilities
        for conversation in reversed(model.conversations)
    ]
