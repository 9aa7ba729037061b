"""Settings of a named API key."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from layaway.shared.settings.base import Group

OPERATOR = "operator"
"""The name that the operator's key goes by."""
MIN_WEIGHT = 0.01
MAX_WEIGHT = 1000
_MAX_COUNT = 10**12


class KeyTerms(Group):
    """What a key is entitled to. A key with no table has these defaults."""

    weight: float = Field(default=1, ge=MIN_WEIGHT, le=MAX_WEIGHT)
    """Busy keys share the workers in proportion to their weights."""
    priority: Literal["interactive", "background"] = "interactive"
    max_slots: int | None = Field(default=None, ge=1, le=_MAX_COUNT)
    tokens_per_minute: int | None = Field(default=None, ge=1, le=_MAX_COUNT)


class KeySettings(KeyTerms):
    """One `[keys.NAME]` table."""

    key: str = Field(min_length=1, repr=False)


def _check_name(name: str) -> str:
    if not re.fullmatch(r"[\w.@+-]{1,64}", name):
        raise ValueError("a key's name is 1 to 64 letters, digits or any of _ . @ + -")
    if name == OPERATOR:
        raise ValueError("this name is kept for operator_key; choose another")
    return name


KeyName = Annotated[str, AfterValidator(_check_name)]


def key_variable(name: str) -> str:
    """The environment variable that can hold the key of `[keys.NAME]`."""
    return "LAYAWAY_KEY_" + re.sub(r"\W", "_", name).upper()
