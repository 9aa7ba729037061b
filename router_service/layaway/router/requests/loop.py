"""The one loop that takes every request from its arrival to its answer."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from time import monotonic

from layaway.router import metrics
from layaway.router.fleet.link import Link
from layaway.router.fleet.registry import Fleet
from layaway.router.fleet.worker import Loss, WorkerHandle
from layaway.router.kv.planned import prefetch
from layaway.router.kv.prefix_index import PrefixIndex
from layaway.router.kv.sessions import Sessions
from layaway.router.requests import timeline
from layaway.router.requests.accounts import Accounts
from layaway.router.requests.classification import RequestClassifier
from layaway.router.requests.client_request import AnyRequest, ClientRequest, Response
from layaway.router.requests.history import History
from layaway.router.requests.interruptions import Interruptions
from layaway.router.scheduling.request import MAX_DEATHS, Interruption
from layaway.router.scheduling.scheduler import Scheduler
from layaway.shared.changes import wait_for
from layaway.shared.errors import (
    Aborted,
    Code,
    FailedPrecondition,
    LayawayError,
    ModelUnavailable,
    NoChatTemplate,
    NotFound,
    Overloaded,
    Paused,
    TooLong,
    Unimplemented,
    drop_tracebacks,
)

log = logging.getLogger(__name__)

# A reply that is under way waits this many times longer than a new request for a worker.
_RESUME_PATIENCE = 6
_OUTAGE_CHECK = 0.5
_LOAD_FAILURES = (NotFound, FailedPrecondition, ModelUnavailable)
_REFUSALS = (TooLong, Overloaded, Unimplemented, *_LOAD_FAILURES)
"""One worker can't take the request, but another may."""
_LOSSES = (Code.UNAVAILABLE, Code.CANCELLED, Code.INTERNAL)
"""The worker may have died, failed or left."""


class RequestLoop:
    def __init__(
        self,
        fleet: Fleet,
        scheduler: Scheduler,
        classifier: RequestClassifier,
        index: PrefixIndex,
        sessions: Sessions,
        accounts: Accounts,
        worker_wait: float,
    ) -> None:
        self.history = History()
        self._fleet = fleet
        self._scheduler = scheduler
        self._classifier = classifier
        self._index = index
        self._sessions = sessions
        self._accounts = accounts
        self._interruptions = Interruptions(fleet, scheduler)
        self._worker_wait = worker_wait
        fleet.subscribe(_note_activations)

    async def run(self, request: ClientRequest[Response]) -> Response:
        """Classify, schedule, run; then finish, or go round again with what has been written.

        A pause, a move, a refusal and the loss of a worker all lead back to the queue.
        """
        with request.record(self.history), self._accounts.admitted(request):
            await self._classifier.classify(request)
            while True:
                self._classifier.reconsider_model(request)
                request.timeline.set_model(request.model)
                async with self._scheduled(request) as worker:
                    link = None
                    try:
                        with request.attempt(self.history):
                            link = await _connect(request, worker)
                            response = await self._send(request, worker, link)
                    except Paused:
                        _note_interruption(request, worker)
                    except _REFUSALS as error:
                        await self._note_refusal(request, worker, error)
                    except LayawayError as error:
                        await self._fail_over(request, worker, link, error)
                    else:
                        self._finish(request, worker)
                        return response

    async def _send(
        self, request: ClientRequest[Response], worker: WorkerHandle, link: Link
    ) -> Response:
        assert request.placement
        if request.placement.chosen.transfer:
            request.timeline.enter(timeline.TRANSFER, worker.name)
            await prefetch(self._fleet, request, link)
        request.timeline.enter(_first_stage(request, worker), worker.name)
        with self._interruptions.allowed(request, link):
            return await request.send(worker, link)

    @asynccontextmanager
    async def _scheduled(self, request: AnyRequest) -> AsyncIterator[WorkerHandle]:
        """Waits for a slot on the best worker, and frees it on every way out."""
        decided = asyncio.Event()

        def wake() -> None:
            # Noted at once, so that the very next placement already follows this prefix.
            if request.placement:
                self._index.note(request.placement.worker, request)
            decided.set()

        self._scheduler.submit(request, wake)
        try:
            if not decided.is_set():
                await self._wait_in_queue(request, decided)
            if request.error:
                raise request.error
            assert request.placement
            if request.needs_slot:
                metrics.QUEUEING.labels(request.model).observe(monotonic() - request.queued_at)
            yield self._fleet.handle(request.placement.worker)
        finally:
            if request.placement:
                self._index.expire_note(request.placement.worker, request, monotonic())
            self._scheduler.release(request)

    async def _wait_in_queue(self, request: AnyRequest, decided: asyncio.Event) -> None:
        """Waits for a slot for as long as it takes, but for a worker to come up only briefly."""
        classifying = asyncio.create_task(self._classifier.classify_queued(request))
        patience = self._worker_wait * (_RESUME_PATIENCE if request.under_way else 1)
        last_up = monotonic()
        try:
            while True:
                await wait_for(decided, _OUTAGE_CHECK)
                if decided.is_set():
                    return
                if self._scheduler.preview(request):
                    last_up = monotonic()
                elif monotonic() - last_up >= patience:
                    raise self._fleet.outage(request.model)
        finally:
            classifying.cancel()

    async def _note_refusal(
        self, request: AnyRequest, worker: WorkerHandle, error: LayawayError
    ) -> None:
        """Rules the worker out. Once all are ruled out, the scheduler raises what they said."""
        if not request.repeatable or isinstance(error, NoChatTemplate):
            raise error
        if isinstance(error, TooLong):
            request.min_context = request.prompt_tokens = error.tokens
        elif isinstance(error, _LOAD_FAILURES):
            await worker.refused(request.model)
        elif isinstance(error, Unimplemented) and request.model_is_open:
            with suppress(LayawayError):
                await worker.refresh()
        drop_tracebacks(error)
        request.refusals[worker.name] = error
        request.timeline.enter(timeline.QUEUED)
        if isinstance(error, Overloaded) and request.under_way and not self._has_worker(request):
            # Overload turns away new requests. A reply that is under way waits for room.
            await asyncio.sleep(error.retry_after)
            request.forget_overloads()

    async def _fail_over(
        self, request: AnyRequest, worker: WorkerHandle, link: Link | None, error: LayawayError
    ) -> None:
        """Readies the request for another worker. Raises if the error is the request's own."""
        if error.code not in _LOSSES:
            raise error
        loss = await worker.diagnose(link) if link else Loss.DRAINED
        if loss is Loss.FAULTED:
            if not request.needs_slot:
                raise error
            worker.fault(error)
        if not request.repeatable:
            raise error

        if request.generated_tokens:
            _note_progress(request, worker)
            request.kept = None
        another_models_fault = link and link.fatal_load not in ("", request.model)
        request.deaths += loss is not Loss.DRAINED and not another_models_fault
        if request.deaths >= MAX_DEATHS:
            how = "died" if loss is Loss.DIED else "failed"
            raise Aborted(
                f"workers died or failed {MAX_DEATHS} times under this request with no token "
                f"between, so it is not tried again; last, {worker.name} {how}: {error}"
            )
        log.info("moving a request off %s, which %s", worker.name, loss.value)
        metrics.FAILOVERS.labels(loss.value).inc()
        request.failovers += 1
        request.timeline.enter(timeline.FAILOVER, worker.name)
        request.lost_on.add(worker.name)
        request.forget_overloads()

    def _finish(self, request: AnyRequest, worker: WorkerHandle) -> None:
        if request.needs_slot:
            worker.served(request.model)
        self._classifier.learn(request)
        # The next turn may come before the worker has reported this one. With a single worker
        # there is no choice to inform, so the reply isn't hashed.
        if len(self._fleet.views) > 1:
            self._index.note(worker.view, request, request.finished_conversation())
        if request.session_name:
            self._sessions.record_turn(request.model, request.session_name, worker, request.caller)

    def _has_worker(self, request: AnyRequest) -> bool:
        with suppress(LayawayError):
            return self._scheduler.preview(request) is not None
        return False


async def _connect(request: AnyRequest, worker: WorkerHandle) -> Link:
    if not worker.link:
        request.timeline.enter(timeline.LOADING, worker.name)
    return await worker.connect()


def _first_stage(request: AnyRequest, worker: WorkerHandle) -> timeline.Stage:
    replica = worker.view.replicas.get(request.model)
    return timeline.PREFILL if replica and replica.active else timeline.LOADING


def _note_activations(worker: WorkerHandle) -> None:
    """Only a worker's status tells where loading ends and prefill begins."""
    for request in worker.view.requests:
        if isinstance(request, ClientRequest) and request.timeline.stage == timeline.LOADING:
            request.timeline.enter(_first_stage(request, worker), worker.name)


def _note_interruption(request: AnyRequest, worker: WorkerHandle) -> None:
    why = request.interruption or Interruption.PAUSE
    metrics.INTERRUPTIONS.labels(why.value).inc()
    if why is Interruption.MOVE:
        request.moves += 1
    else:
        request.pauses += 1
        request.timeline.enter(timeline.PAUSED, worker.name)
    request.forget_overloads()
    if request.generated_tokens:
        _note_progress(request, worker)


def _note_progress(request: AnyRequest, worker: WorkerHandle) -> None:
    request.deaths = 0
    request.begun_on = request.begun_on or worker.view.replicas.get(request.model)
