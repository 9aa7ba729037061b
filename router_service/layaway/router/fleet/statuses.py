"""Reads a worker's status into what scheduling works with."""

from layaway.router.scheduling.view import Replica, StepCosts, WorkerView
from layaway.shared.settings.models import DEFAULT_SLOTS
from layaway.v1 import worker_pb2

_CAPABILITIES = {
    number: name.removeprefix("CAPABILITY_").lower()
    for name, number in worker_pb2.Capability.items()
}


def update_view(view: WorkerView, status: worker_pb2.WorkerStatus, now: float) -> None:
    view.device = status.device
    # A budget comes from the memory that was free at the start, so it ends with its process.
    budget = status.memory_budget_bytes if status.pid else 0
    replicas = {it.name: _replica(it, budget, view.replicas.get(it.name)) for it in status.models}
    view.report(replicas, now)


def _replica(model: worker_pb2.ModelStatus, budget: int, before: Replica | None) -> Replica:
    return Replica(
        slots=model.slots or DEFAULT_SLOTS,
        active=model.state == worker_pb2.MODEL_STATE_ACTIVE,
        context=model.context,
        capabilities=frozenset(_CAPABILITIES.get(each, "") for each in model.capabilities),
        pausable=model.pausable,
        fingerprint=model.fingerprint,
        # A restarted worker is taken to have the same model, until it has read the file.
        shape=model.shape or (before.shape if before and not model.format else ""),
        missing_bytes=max(0, model.required_bytes - budget) if budget else 0,
        costs=step_costs(model.speed) if model.HasField("speed") else None,
        upstream=model.resumption.upstream,
        prompt_format=model.resumption.prompt_format,
        continues_text=model.resumption.continues_text,
        work=model.work,
    )


def step_costs(speed: worker_pb2.Speed) -> StepCosts:
    return StepCosts(
        step=speed.step_seconds,
        sequence=speed.sequence_seconds,
        prefill_token=speed.prefill_token_seconds,
        load=speed.load_seconds,
        state_token_bytes=speed.state_token_bytes,
        sequence_context=speed.sequence_context_seconds,
        prefill_context=speed.prefill_context_seconds,
    )
