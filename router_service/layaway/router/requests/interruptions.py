"""Stops a running reply when the scheduler asks for it. The request loop then sends it on."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager

from layaway.router.fleet.link import Link
from layaway.router.requests.client_request import AnyRequest
from layaway.router.scheduling.scheduler import Scheduler
from layaway.shared.errors import LayawayError
from layaway.v1 import worker_pb2

log = logging.getLogger(__name__)

# A worker declines to stop a reply whose prompt it is still preparing, which takes about this long.
_RETRY_SECONDS = 0.05


class Interruptions:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler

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
        try:
            yield
        finally:
            request.on_interrupt = None
            if stopping:
                stopping.cancel()

    async def _stop(self, request: AnyRequest, link: Link) -> None:
        reply = worker_pb2.ReplyRequest(call_id=request.id)
        try:
            await link.ask(link.worker.PauseReply, reply, request.caller)
        except LayawayError as error:
            log.debug("can't interrupt a reply: %s", error)
            await asyncio.sleep(_RETRY_SECONDS)
            request.interruption = None
            self._scheduler.advance()
