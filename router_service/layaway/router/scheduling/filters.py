"""Which workers can run a request."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from layaway.router.scheduling.request import Request
from layaway.router.scheduling.resumption import Way
from layaway.router.scheduling.view import WorkerView
from layaway.shared.errors import (
    FailedPrecondition,
    LayawayError,
    NotFound,
    TooLong,
    Unavailable,
)
from layaway.shared.matching import lacking, no_such_model
from layaway.shared.sizes import human_size
from layaway.shared.text import join_names


@dataclass(slots=True)
class Screening:
    eligible: list[WorkerView] = field(default_factory=list)
    excluded: dict[WorkerView, str] = field(default_factory=dict)
    """The other workers that offer the model, with the reason."""

    def prefer(self, holds: Callable[[WorkerView], bool], otherwise: str) -> None:
        """Narrows the choice, unless that would leave none."""
        rest = [worker for worker in self.eligible if not holds(worker)]
        if rest and len(rest) < len(self.eligible):
            self.excluded.update(dict.fromkeys(rest, otherwise))
            self.eligible = [worker for worker in self.eligible if worker not in self.excluded]


def screen(request: Request, workers: Sequence[WorkerView], now: float) -> Screening:
    screening = Screening()
    pinned = _meant_by(request.device, request, workers) if request.device else None
    for worker in workers:
        if request.model not in worker.replicas:
            continue
        if pinned is not None and worker not in pinned:
            screening.excluded[worker] = "the request names another device"
        elif reason := _obstacle(request, worker) or _outage(request, worker):
            screening.excluded[worker] = str(reason)
        else:
            screening.eligible.append(worker)

    if request.pauses:
        screening.prefer(lambda worker: not worker.finishing, "it is draining")
    length = request.prompt_tokens + request.expected_tokens
    screening.prefer(
        lambda worker: worker.stats[request.model].avoid_until <= now,
        "the model failed to activate there a moment ago",
    )
    if begun_on := request.begun_on:
        screening.prefer(
            lambda worker: request.resumability.way_on(worker.replicas[request.model]) != Way.TEXT,
            "it could only continue the reply's text",
        )
    # An upstream's weights aren't known, so a reply that began on one has none to keep to.
    if begun_on and (weights := begun_on.fingerprint):
        screening.prefer(
            lambda worker: worker.replicas[request.model].fingerprint in ("", weights),
            "the reply began on other weights",
        )
    if request.pauses:
        screening.prefer(
            lambda worker: worker.replicas[request.model].pausable, "it takes no paused replies"
        )
    if request.lost_on:
        screening.prefer(
            lambda worker: worker.name not in request.lost_on, "the request was already lost there"
        )
    screening.prefer(
        lambda worker: not 0 < worker.replicas[request.model].context < length,
        "its context is likely too small",
    )
    if request.preferred:
        preferred = _meant_by(request.preferred, request, workers)
        screening.prefer(lambda worker: worker in preferred, f"{request.preferred} is preferred")
    return screening


def check_possible(request: Request, workers: Sequence[WorkerView]) -> None:
    """Raises the reason why the request can't run even when every worker is up, if there is one."""
    models = dict.fromkeys(model for worker in workers for model in worker.replicas)
    if not models:
        return
    if request.model not in models:
        raise no_such_model(request.model, models)
    offering = [worker for worker in workers if request.model in worker.replicas]
    pinned = _meant_by(request.device, request, offering) if request.device else offering
    if not pinned:
        raise NotFound(
            f"no device {request.device!r} offers {request.model}; "
            f"those that do are {join_names(worker.name for worker in offering)}"
        )
    obstacles = [_obstacle(request, worker) for worker in pinned]
    if all(obstacles):
        errors = [error for error in obstacles if error]
        too_long = [error for error in errors if isinstance(error, TooLong)]
        raise max(too_long, key=lambda error: error.context, default=errors[0])


def first_capable_model(request: Request, workers: Sequence[WorkerView]) -> str:
    """The model for a request that names none: the first that could serve it, or else the first.

    Workers that are leaving come last, so that a model which a rollout removes isn't the default.
    """
    needs = _essential_needs(request)
    workers = sorted(workers, key=lambda worker: worker.leaving)
    replicas = [(worker, *each) for worker in workers for each in worker.replicas.items()]
    capable = (
        model
        for worker, model, replica in replicas
        if (not request.device or worker.answers_to(request.device))
        and (not replica.capabilities or needs <= replica.capabilities)
    )
    return next(capable, replicas[0][1] if replicas else "")


def is_wrong_model(request: Request, workers: Sequence[WorkerView]) -> bool:
    """Whether the request's model is known to be of another kind than it needs."""
    replicas = [each.replicas[request.model] for each in workers if request.model in each.replicas]
    known = [replica.capabilities for replica in replicas if replica.capabilities]
    return bool(known) and not any(_essential_needs(request) <= each for each in known)


def _essential_needs(request: Request) -> frozenset[str]:
    """A reply's options don't count, so that adding tools can't change a conversation's model."""
    return request.needs & {"streaming", "vision"} or request.needs


def _meant_by(name: str, request: Request, workers: Sequence[WorkerView]) -> list[WorkerView]:
    """A worker's own name means it alone, though `cpu` would otherwise cover `cpu@0` too."""
    answering = [
        each for each in workers if request.model in each.replicas and each.answers_to(name)
    ]
    return [each for each in answering if each.name == name] or answering


def _outage(request: Request, worker: WorkerView) -> str:
    return "" if request.pauses and worker.finishing else worker.unavailable


def _obstacle(request: Request, worker: WorkerView) -> LayawayError | None:
    replica = worker.replicas[request.model]
    if worker.name in request.refusals:
        return request.refusals[worker.name]
    stats, begun_as = worker.stats[request.model], request.begun_on and request.begun_on.shape
    problem = stats.load_failure if stats.blocked else ""
    if not begun_as:
        problem = problem or stats.mismatch
    elif replica.shape not in ("", begun_as):
        problem = "it is another model than the one that began this reply"
    if problem:
        return FailedPrecondition(f"{request.model} on {worker.name}: {problem}")
    if why := request.resumability.obstacle(replica):
        return Unavailable(f"the reply was cut off, and can't go on at {worker.name}: {why}")
    if 0 < replica.context <= request.min_context:
        return TooLong(request.min_context, replica.context)
    if replica.capabilities and not request.needs <= replica.capabilities:
        return lacking(f"{request.model} on {worker.name}", replica.capabilities, request.needs)
    if replica.missing_bytes and request.needs_slot and not replica.active:
        return FailedPrecondition(
            f"{request.model} exceeds the memory budget of {worker.name} "
            f"by {human_size(replica.missing_bytes)}"
        )
    return None
