"""Settings of a router."""

from typing import Literal

from pydantic import Field

from layaway.shared.settings.base import Group, Names


class RouterSettings(Group):
    workers: Names = Field(default=[], alias="worker")
    scorer: str | None = None
    policy: Literal["fastest", "laya", "least-loaded", "round-robin"] = "fastest"
