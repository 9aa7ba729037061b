"""Whom a request is served for, when there isn't room for everyone."""

from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from layaway.shared.settings.keys import MAX_WEIGHT, MIN_WEIGHT

BACKGROUND_FACTOR = 0.05
"""Background work has this part of its key's weight. It isn't zero, so that it can't starve."""


class Share(NamedTuple):
    """One key's requests of one priority."""

    tenant: str = ""
    key_weight: float = 1.0
    background: bool = False

    @property
    def weight(self) -> float:
        return self.key_weight * (BACKGROUND_FACTOR if self.background else 1)

    @property
    def label(self) -> str:
        """The form in which workers show it to other routers."""
        return f"{self.tenant}/{self.key_weight}/{'background' if self.background else ''}"


@lru_cache(maxsize=1024)
def read_share(label: str) -> Share | None:
    """None for work that came straight to a worker, or from a router that knows no shares."""
    with suppress(ValueError):
        tenant, weight, priority = label.split("/")
        if MIN_WEIGHT <= float(weight) <= MAX_WEIGHT:
            return Share(tenant, float(weight), bool(priority))
    return None
