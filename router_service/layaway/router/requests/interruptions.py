"""Stops a running reply when the scheduler asks for it. The request loop then sends it on."""

import asyncio
import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from random import Random
from time import monotonic

from layaway.router.fleet.link import Link
from layaway.router.fleet.registry import Fleet
from layaway.router.fleet.worker import WorkerHandle
from layaway.router.kv.planned import copy_as_planned
from layaway.router.requests import timeline
from layaway.router.requests.client_request import AnyRequest
from layaway.router.scheduling.cost_model import PlannedTransfer, transfer_seconds
from layaway.router.scheduling.moves import REVIEW_SECONDS, Mover
from layaway.router.scheduling.request import Request
from layaway.router.scheduling.scheduler import Scheduler
from layaway.shared.errors import Aborted, LayawayError, Paused
from layaway.v1.worker_pb2 import ModelRequest, ReplyRequest

log = logging.getLogger(__name__)

# A worker declines to stop a reply whose prompt it is still preparing, which takes about this long.
_RETRY_SECONDS = 0.05
_RESUME_CHECK_SECONDS = 0.05


async def let_replies_resume(scheduler: Scheduler, models: Collection[str], seconds: float) -> None:
    """Call it before these models are replaced or removed, since a worker keeps the old weights
    only for replies that are running. It ends their pauses, and waits for those that are paused."""
    deadline = monotonic() + seconds
    while True:
        begun = [it for it in scheduler.requests_for(models) if it.placement or it.under_way]
        for request in begun:
            request.interruptible, request.on_interrupt = False, None
        stopped = any(it.interruption or (it.under_way and not it.generated_tokens) for it in begun)
        if not stopped or monotonic() >= deadline:
            return
        await asyncio.sleep(_RESUME_CHECK_SECONDS)


class Interruptions:
    def __init__(self, fleet: Fleet, scheduler: Scheduler) -> None:
        self._fleet = fleet
        self._scheduler = scheduler
        self._mover = Mover(fleet.views, monotonic, Random())
        self._reviewing = False
        self._fingerprints: dict[Request, str] = {}
        """The weights that each reply that may be interrupted is running on."""
        fleet.subscribe(self._protect_replaced)

    @contextmanager
    def allowed(self, request: AnyRequest, link: Link) -> Iterator[None]:
        """Surrounds the call to the worker, which raises `Paused` if the reply is interrupted."""
        stopping: asyncio.Task[None] | None = None

        def on_interrupt() -> None:
            nonlocal stopping
            stopping = asyncio.create_task(self._stop(request, link))

        assert request.placement
        replica = request.placement.worker.replicas.get(request.model)
        if request.interruptible and replica and replica.pausable:
            request.on_interrupt = on_interrupt
            self._fingerprints[request] = replica.fingerprint
            if self._scheduler.policy.moves and not self._reviewing:
                self._reviewing = True
                self._fleet.spawn(self._review_while_busy())
        paused = False
        try:
            yield
        except Paused:
            paused = True
            raise
        finally:
            request.on_interrupt = None
            self._fingerprints.pop(request, None)
            if stopping:
                stopping.cancel()
            if request.destination and not paused:
                self._mover.abandon(request)

    def _protect_replaced(self, worker: WorkerHandle) -> None:
        """A reply on weights that its worker no longer offers couldn't go on after a pause."""
        for request in worker.view.requests:
            if running_on := self._fingerprints.get(request):
                replica = worker.view.replicas.get(request.model)
                if replica is None or replica.fingerprint != running_on:
                    request.on_interrupt = None

    async def _review_while_busy(self) -> None:
        try:
            while self._scheduler.in_flight:
                await asyncio.sleep(REVIEW_SECONDS)
                self._mover.review()
        finally:
            self._reviewing = False

    async def _stop(self, request: AnyRequest, link: Link) -> None:
        """If anything fails, the reply goes on where it is."""
        assert request.placement
        source = request.placement.worker.name
        try:
            if request.destination:
                request.timeline.enter(timeline.MOVE, request.destination.worker.name)
                await self._prepare_move(request, link)
            await link.ask(link.worker.PauseReply, ReplyRequest(call_id=request.id), request.caller)
        except (LayawayError, TimeoutError) as error:
            if request.destination:
                log.info("a reply stays on %s: %r", source, error)
                self._mover.abandon(request)
                request.timeline.enter(timeline.DECODE, source)
            await asyncio.sleep(_RETRY_SECONDS)
            request.interruption = None
            self._scheduler.advance()

    async def _prepare_move(self, request: AnyRequest, source: Link) -> None:
        """Readies the destination and copies the KV to it, while the reply goes on."""
        assert request.destination
        target = self._fleet.handle(request.destination.worker)
        with self._scheduler.using(target.view, request.model):
            link = await target.connect()
            if request.destination.chosen.start:
                try:
                    await link.ask(link.worker.Activate, ModelRequest(model=request.model))
                except LayawayError:
                    await target.refused(request.model)
                    raise
                await target.refresh()
                self._confirm(request, copied=False)
            await self._copy(request, source, link)
        self._confirm(request, copied=True)

    async def _copy(self, request: AnyRequest, source: Link, target: Link) -> None:
        assert request.destination
        there, here = request.destination.options
        reply = ReplyRequest(call_id=request.id)
        snapshot = await source.ask(source.worker.SnapshotReply, reply, request.caller)
        # The copy is given up if the reply would end before it.
        plan = PlannedTransfer(here.worker, snapshot.id, snapshot.bytes, here.finish)
        predicted = there.finish + transfer_seconds(here.worker, there.worker, snapshot.bytes)
        await copy_as_planned(self._fleet, request, plan, there.worker, target, predicted, "move")

    def _confirm(self, request: AnyRequest, copied: bool) -> None:
        if not self._mover.confirm(request, copied):
            raise Aborted("the move no longer pays")
