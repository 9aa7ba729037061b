"""Settings of a router."""

import re
from collections.abc import Sequence
from typing import Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, field_validator, model_validator

from layaway.shared.settings.base import Group, Names, Port, Seconds
from layaway.shared.templates import ReasoningEffort

DNS_PREFIX = "dns:"

_ADDRESS = re.compile(r"(?:[\w.-]+|\[[\w:.%]+\]):(\d{1,5})", re.ASCII)


class Rule(Group):
    """One `[[rules]]` table. The first rule that matches a request applies."""

    request_class: str | None = Field(default=None, alias="class", min_length=1)
    """Unset in the default rule, which matches every request."""
    min_confidence: float = Field(default=0, ge=0, le=1)
    model: str | None = Field(default=None, min_length=1)
    """The model for requests that leave the choice to the router."""
    device: str | None = Field(default=None, min_length=1)
    """The device or worker to use whenever it can run the request."""
    reasoning_effort: ReasoningEffort | None = None
    """For requests that don't set their own."""

    @model_validator(mode="after")
    def _check_rule(self) -> Self:
        if not (self.model or self.device or self.reasoning_effort):
            raise ValueError("a rule needs a model, a device or a reasoning_effort")
        if self.min_confidence and not self.request_class:
            raise ValueError("min_confidence needs a class")
        return self


def applicable_rules(
    rules: Sequence[Rule], model: str, device: str, effort_is_open: bool = False
) -> list[Rule]:
    """The rules that agree with what a caller chose, or none if they have nothing left to say."""
    agreeing = [rule for rule in rules if not model or rule.model in (None, model)]
    matter = any(
        (rule.model and not model)
        or (rule.device and not device)
        or (rule.reasoning_effort and effort_is_open)
        for rule in agreeing
    )
    return agreeing if matter else []


def first_matching_rule(
    rules: Sequence[Rule], request_class: str, confidence: float
) -> Rule | None:
    for rule in rules:
        if rule.request_class in (None, request_class) and confidence >= rule.min_confidence:
            return rule
    return None


class RouterSettings(Group):
    workers: Names = Field(default=[], alias="worker")
    """Each is `HOST:PORT`, or `dns:NAME:PORT` for every address of a name."""
    scorer: str | None = None
    """Written like a worker. The scorers behind a `dns:` name share the calls."""
    policy: Literal["fastest", "laya", "least-loaded", "round-robin"] = "fastest"
    rules: list[Rule] = []
    live_moves: bool = True
    """Under `fastest`, a running reply moves to a worker where it would finish clearly sooner."""
    embedding_model: str | None = Field(default=None, min_length=1)
    """The model for embedding requests that name none. When unset, the first that can embed."""

    max_queue: NonNegativeInt = 512
    """Requests that may wait for a slot, beyond which new ones are refused."""
    metrics_by_key: bool = False
    """Adds series for each key to `/metrics`, which anyone who reaches the port can read."""
    worker_wait: Seconds = 10
    """How long a request waits while every worker that could run it is down."""
    stall_timeout: float = Field(default=5, ge=2)
    """Seconds of silence after which a worker is given up on. It reports once a second."""
    class_wait: Seconds = 1
    """The longest wait for Laya to classify a request that the first tier is unsure of."""
    dns_interval: PositiveFloat = 2
    """Seconds between look-ups of each `dns:` name."""

    join_port: Port | None = None
    """Where a machine presents its token."""
    fleet_port: Port | None = None
    """Where joined machines connect. On such a machine, the first of its own ports."""

    @field_validator("workers")
    @classmethod
    def _check_workers(cls, workers: list[str]) -> list[str]:
        for worker in workers:
            if not _is_address(worker):
                raise ValueError(f"write {worker!r} as HOST:PORT or dns:NAME:PORT")
        return workers

    @field_validator("scorer")
    @classmethod
    def _check_scorer_address(cls, scorer: str | None) -> str | None:
        if scorer is not None and not _is_address(scorer):
            raise ValueError("write it as HOST:PORT or dns:NAME:PORT")
        return scorer

    @model_validator(mode="after")
    def _check_router(self) -> Self:
        if self.policy == "laya" and any(rule.device for rule in self.rules):
            raise ValueError("--policy laya and a rule's device both choose the device; drop one")
        if any(not rule.request_class for rule in self.rules[:-1]):
            raise ValueError("rules: the one with no class matches every request, so put it last")
        return self


def _is_address(text: str) -> bool:
    match = _ADDRESS.fullmatch(text.removeprefix(DNS_PREFIX))
    return match is not None and 0 < int(match[1]) < 1 << 16
