"""The fleet, as callers see it."""

from collections.abc import Sequence
from copy import deepcopy

from layaway.router.fleet.remote import RemoteWorker
from layaway.router.fleet.worker import WorkerHandle
from layaway.shared import limits
from layaway.v1 import router_pb2, worker_pb2


def model_summaries(workers: Sequence[WorkerHandle]) -> list[router_pb2.ModelSummary]:
    """The default model comes first."""
    summaries: dict[str, router_pb2.ModelSummary] = {}
    for worker in sorted(workers, key=lambda worker: worker.view.leaving):
        for model in worker.status.models:
            if worker.view.stats[model.name].mismatch:
                continue
            summary = summaries.setdefault(model.name, router_pb2.ModelSummary(name=model.name))
            summary.state = max(summary.state, model.state)
            summary.context = max(summary.context, model.context)
            summary.capabilities[:] = sorted({*summary.capabilities, *model.capabilities})
            summary.chat_format = summary.chat_format or model.chat_format
            summary.aliases[:] = list(dict.fromkeys([*summary.aliases, *model.aliases]))
            summary.workers.append(worker.name)
    return list(summaries.values())


def worker_summary(worker: WorkerHandle) -> router_pb2.WorkerSummary:
    status = worker.status
    address = worker.link.address if worker.link else ""
    return router_pb2.WorkerSummary(
        name=worker.name,
        device=status.device,
        description=status.description,
        pid=status.pid or None,
        in_flight=len(worker.view.requests),
        health=router_pb2.WorkerHealth.Value(f"WORKER_HEALTH_{worker.health.name}"),
        models=[model_status(worker, model) for model in status.models],
        local=not isinstance(worker, RemoteWorker),
        address=worker.address if isinstance(worker, RemoteWorker) else address,
        last_error=worker.last_error[: limits.STATUS_ERROR_CHARACTERS],
        restarts=worker.restarts,
        outages=worker.outages,
        drained=worker.drained,
        memory_budget_bytes=status.memory_budget_bytes,
        memory_used_bytes=status.memory_used_bytes,
    )


def model_status(worker: WorkerHandle, model: worker_pb2.ModelStatus) -> worker_pb2.ModelStatus:
    """With what only the router knows, and without what would tell one key of another's work."""
    shown, stats = deepcopy(model), worker.view.stats[model.name]
    shown.last_error = stats.mismatch or model.last_error or stats.load_failure
    del shown.conversations[:]
    for work in shown.work:
        work.request_id = work.call_id = work.share = ""
    return shown
