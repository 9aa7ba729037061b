"""Builds the settings from flags, then `LAYAWAY_*` variables, then a TOML file."""

import codecs
import os
import tomllib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from layaway.shared.errors import ConfigurationError
from layaway.shared.settings import Settings
from layaway.shared.settings.models import split_model

_KEYS = {name: field.alias or name for name, field in Settings.model_fields.items()}
_PATHS = {"state_dir", "tls_cert", "tls_key", "tls_ca", "library", "classifier"}
_PATHS_OR_HUB_IDS = {"source", "tokenizer", "draft", "laya"}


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
    for layer in (_read_file(config) if config else {}, _read_variables(environment), given):
        values.update({_KEYS.get(key, key): value for key, value in layer.items()})

    arguments = models or filter(None, environment.get("LAYAWAY_MODELS", "").split(","))
    values["models"] = _merge_models(arguments, values.get("models", {}))
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        raise ConfigurationError("; ".join(map(_explain, error.errors()))) from None


def _read_variables(environment: Mapping[str, str]) -> dict[str, str]:
    values = {}
    for key in {*_KEYS, *_KEYS.values()} - {"models"}:
        value = environment.get(f"LAYAWAY_{key.upper()}", "").strip()
        # Kubernetes injects NAME_PORT=tcp://... for each Service, and ours are named layaway-*.
        if value and not value.startswith("tcp://"):
            values[key] = value
    return values


def _read_file(path: Path) -> dict[str, Any]:
    try:
        data = path.expanduser().read_bytes()
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if wide else "utf-8-sig")
        table = tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n"))
    except OSError as error:
        raise ConfigurationError(f"can't read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigurationError(f"{path}, line {line}, isn't UTF-8; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise ConfigurationError(f"{path} isn't valid TOML: {error}") from None
    _anchor_paths(table, path.expanduser().absolute().parent)
    if isinstance(models := table.get("models"), dict):
        for model in models.values():
            if isinstance(model, dict):
                _anchor_paths(model, path.expanduser().absolute().parent)
    return table


def _anchor_paths(table: dict[str, Any], folder: Path) -> None:
    """Relative paths in a file mean the same wherever the command runs."""
    for key in table.keys() & (_PATHS | _PATHS_OR_HUB_IDS):
        value = table[key]
        if isinstance(value, str) and value and not value.startswith("~"):
            is_path = key in _PATHS or value.startswith(".") or os.path.exists(folder / value)  # noqa: PTH110
            table[key] = str(folder / value) if is_path else value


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


def _explain(error: ErrorDetails) -> str:
    place = ".".join(map(str, error["loc"]))
    if error["type"] == "extra_forbidden":
        known = _keys_at(error["loc"][:-1])
        nearest = get_close_matches(str(error["loc"][-1]).lower(), known, n=1, cutoff=0)
        return f"unknown setting {place}" + "".join(f"; did you mean {key}?" for key in nearest)
    message = error["msg"].removeprefix("Value error, ")
    if not place:
        return message
    shown = isinstance(error["input"], str | int | float) and "_key" not in place
    return f"{place}: {message}" + (f", not {error['input']!r}" if shown else "")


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
