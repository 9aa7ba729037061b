"""The base of every group of settings, and the types that they share."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field


class Group(BaseModel):
    """A setting's key is its flag's name. A flag that repeats is a list with a singular alias."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        validate_by_name=True,
        allow_inf_nan=False,
        hide_input_in_errors=True,
        # `Settings` builds one validator for all the groups, so few need one of their own.
        defer_build=True,
    )


def split_commas(value: Any) -> Any:
    if isinstance(value, str):
        return [part.strip() for part in value.split(",") if part.strip()]
    return value


Names = Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(split_commas)]
"""A list, or a comma-separated string as in an environment variable."""

UserPath = Annotated[Path, AfterValidator(Path.expanduser)]
Seconds = Annotated[float, Field(ge=0)]
Port = Annotated[int, Field(ge=0, le=65535)]
