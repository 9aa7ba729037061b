"""Loads models on the router's own account, before it turns ready."""

import asyncio
from collections.abc import Callable, Sequence

from layaway.router.fleet.backoff import Backoff
from layaway.router.fleet.link import ROUTER
from layaway.router.fleet.worker import WorkerHandle
from layaway.router.requests.operations import Operations
from layaway.shared.errors import LayawayError
from layaway.v1.router_pb2 import WorkerModelRequest


async def activate_all(operations: Operations, workers: Sequence[WorkerHandle]) -> None:
    """The workers load side by side, and each takes its models in turn."""

    async def activate(worker: WorkerHandle) -> None:
        for request in _replicas(worker):
            await operations.transition("Activate", request, ROUTER)

    await asyncio.gather(*map(activate, workers))


async def load_any(
    operations: Operations, workers: Sequence[WorkerHandle], on_failure: Callable[[str], None]
) -> None:
    """Tries every model on every worker, again and again, until one has loaded."""
    backoff = Backoff(first=1, longest=60)
    while True:
        for request in (each for worker in workers for each in _replicas(worker)):
            try:
                await operations.transition("Load", request, ROUTER)
                return
            except LayawayError as error:
                on_failure(f"no model can be loaded: {error}")
        await asyncio.sleep(backoff.fail())


def _replicas(worker: WorkerHandle) -> list[WorkerModelRequest]:
    return [WorkerModelRequest(worker=worker.name, model=model) for model in worker.view.replicas]
