"""What an operator can do to one worker."""

from contextlib import suppress
from typing import Literal

from layaway.router.fleet import summaries
from layaway.router.fleet.local import LocalWorker
from layaway.router.fleet.registry import Fleet
from layaway.router.fleet.worker import Health, WorkerHandle
from layaway.router.kv.drain import Drainer
from layaway.router.scheduling.scheduler import Scheduler
from layaway.shared.errors import InvalidArgument, LayawayError
from layaway.shared.matching import no_such_model
from layaway.shared.runtime.auth import Caller
from layaway.shared.text import join_names
from layaway.v1 import router_pb2, worker_pb2

Transition = Literal["Load", "Activate", "Deactivate", "Unload"]


class Operations:
    def __init__(self, fleet: Fleet, scheduler: Scheduler, drainer: Drainer) -> None:
        self._drainer = drainer
        self._fleet = fleet
        self._scheduler = scheduler

    async def transition(
        self, transition: Transition, request: router_pb2.WorkerModelRequest, caller: Caller
    ) -> worker_pb2.ModelStatus:
        caller.require_operator(transition)
        await self._fleet.wait_for_models()
        worker, model = self._find(request)
        if transition in ("Deactivate", "Unload") and worker.health is Health.STOPPED:
            return summaries.model_status(worker, worker.model(model))
        with self._scheduler.using(worker.view, model):
            link = await worker.connect()
            method = getattr(link.worker, transition)
            try:
                return summaries.model_status(
                    worker, await link.ask(method, worker_pb2.ModelRequest(model=model), caller)
                )
            finally:
                # The operator's next look at the status should show the outcome.
                with suppress(LayawayError):
                    await worker.refresh()

    async def drain(
        self, request: router_pb2.DrainRequest, caller: Caller
    ) -> router_pb2.DrainResponse:
        caller.require_operator("Drain")
        if not request.worker:
            raise InvalidArgument("worker is empty; name the worker to drain")
        worker = self._fleet.named(request.worker)
        worker.set_drained(not request.undo)
        if request.undo:
            return router_pb2.DrainResponse()
        if isinstance(worker, LocalWorker) and any(m.conversations for m in worker.status.models):
            # A stopped worker has its conversations on disk, and must run to hand them over.
            await worker.connect()
        return router_pb2.DrainResponse(moved_conversations=await self._drainer.drain(worker))

    def _find(self, request: router_pb2.WorkerModelRequest) -> tuple[WorkerHandle, str]:
        workers = [self._fleet.named(request.worker)] if request.worker else self._fleet.workers
        models = list(dict.fromkeys(name for worker in workers for name in worker.view.replicas))
        model = self._fleet.resolve(request.model) or next(iter(models), "")
        offering = [worker for worker in workers if model in worker.view.replicas]
        if not offering:
            raise no_such_model(model, models, request.worker)
        if len(offering) > 1:
            names = join_names(worker.name for worker in offering)
            raise InvalidArgument(
                f"worker is empty, and several offer {model}: name one of {names}"
            )
        return offering[0], model
