"""Builds the settings from flags, then `LAYAWAY_*` variables, then a TOML file."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from layaway.shared.errors import ConfigurationError
from layaway.shared.settings import Settings
from layaway.shared.settings.file import read_file, read_keys
from layaway.shared.settings.keys import key_variable
from layaway.shared.settings.models import split_model

_KEYS = {name: field.alias or name for name, field in Settings.model_fields.items()}


def load_settings(
    flags: Mapping[str, Any] | None = None,
    models: Sequence[str] = (),
    config: Path | None = None,
    environment: Mapping[str, str] = os.environ,
) -> Settings:
    """A flag that is None or an empty list wasn't given. `models` are `[NAME=]MODEL` arguments."""
    if config is None and environment.get("LAYAWAY_CONFIG"):
        config = Path(environment["LAYAWAY_CONFIG"])
    given = {key: value for key, value in (flags or {}).items() if value not in (None, [], ())}
    values: dict[str, Any] = {}
    file, variables = read_file(config) if config else {}, _read_variables(environment)
    keys, named_keys = read_keys((file | variables | given).get("keys_dir"))
    for layer in (file, keys, variables, given):
        for plural, singular in _KEYS.items():
            if plural != singular and {plural, singular} <= layer.keys():
                raise ConfigurationError(f"{singular} and {plural} are one setting; keep one")
        values.update({_KEYS.get(key, key): value for key, value in layer.items()})

    arguments = models or filter(None, environment.get("LAYAWAY_MODELS", "").split(","))
    values["models"] = _merge_models(arguments, values.get("models", {}))
    values["keys"] = _merge_keys(values.get("keys", {}), environment, named_keys)
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        faults = error.errors()
        # A misspelt key also leaves the right one missing, which needs no second mention.
        unknown = [fault for fault in faults if fault["type"] == "extra_forbidden"]
        raise ConfigurationError("; ".join(map(_explain, unknown or faults))) from None
    except RuntimeError:
        raise ConfigurationError("a path begins with ~ and names no user's home folder") from None


def _read_variables(environment: Mapping[str, str]) -> dict[str, str]:
    values = {}
    for key in {*_KEYS, *_KEYS.values()} - {"models", "keys"}:
        value = environment.get(f"LAYAWAY_{key.upper()}", "").strip()
        # Kubernetes injects NAME_PORT=tcp://... for each Service, and ours are named layaway-*.
        if value and not value.startswith("tcp://"):
            values[key] = value
    return values


def _merge_models(arguments: Iterable[str], tables: Any) -> dict[str, Any]:
    if not isinstance(tables, dict) or not all(isinstance(t, dict) for t in tables.values()):
        raise ConfigurationError("models: write each as a table, [models.NAME], with a source")
    models: dict[str, Any] = {}
    for argument in arguments:
        name, source = split_model(argument.strip())
        if name in models:
            raise ConfigurationError(
                f"{models[name]['source']} and {source} are both named {name!r}; use NAME=MODEL"
            )
        models[name] = {**tables.get(name, {}), "source": source}
    return models | {name: table for name, table in tables.items() if name not in models}


def _merge_keys(
    tables: Any, environment: Mapping[str, str], stored: Mapping[str, str]
) -> dict[str, Any]:
    """A key may come from a variable or from `keys_dir`, so that the file needn't hold a secret."""
    if not isinstance(tables, dict) or not all(isinstance(t, dict) for t in tables.values()):
        raise ConfigurationError("keys: write each as a table, [keys.NAME], with a key")
    secrets = {
        name: environment.get(key_variable(name), "").strip() or stored.get(name) for name in tables
    }
    return tables | {name: {**tables[name], "key": key} for name, key in secrets.items() if key}


def _explain(error: ErrorDetails) -> str:
    place = ".".join(map(str, error["loc"])).removesuffix(".[key]")
    if error["type"] == "extra_forbidden":
        return f"unknown setting {place}; {_hint(error['loc'], error['input'])}"
    is_named_key = error["loc"][:1] == ("keys",) and error["loc"][2:] == ("key",)
    if is_named_key and error["type"] == "missing":
        return f"{place} is missing; set it there, or set {key_variable(str(error['loc'][1]))}"
    message = error["msg"].removeprefix("Value error, ")
    if not place:
        return message
    shown = isinstance(error["input"], str | int | float) and not (is_named_key or "_key" in place)
    return f"{place}: {message}" + (f", not {error['input']!r}" if shown else "")


def _hint(location: Sequence[str | int], value: Any) -> str:
    *table, key = location
    if len(table) == 2 and table[0] == "keys" and isinstance(value, dict):
        return f'quote a name that has a dot, as in [keys."{table[1]}.{key}"]'
    if len(table) == 2 and table[0] == "keys" and key == "api_key":
        return "in this table it is called key"
    if table and key in _KEYS.values():
        return "it belongs above the file's first [table]"
    if len(table) == 2 and table[0] == "models" and isinstance(value, dict) and "source" in value:
        return f'quote a name that has a dot, as in [models."{table[1]}.{key}"]'
    if not table and isinstance(value, dict) and value and value.keys() <= {*_KEYS.values()}:
        return f"these settings go in no table, so remove the line [{key}]"
    nearest = get_close_matches(str(key).lower(), _keys_at(table), n=1, cutoff=0)
    return f"did you mean {nearest[0]}?"


def _keys_at(location: Sequence[str | int]) -> list[str]:
    """The keys of the table at `location`. Steps that name no field are names or indexes."""
    group: type[BaseModel] = Settings
    for step in location:
        for name, field in group.model_fields.items():
            if step in (name, field.alias):
                group = next(_groups_in(field.annotation), group)
                break
    return [field.alias or name for name, field in group.model_fields.items()]


def _groups_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _groups_in(argument)
