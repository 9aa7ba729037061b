"""Reads a configuration file, however an editor saved it."""

import os
import re
import tomllib
import unicodedata
from pathlib import Path
from typing import Any

from layaway.shared.errors import ConfigurationError, InvalidArgument
from layaway.shared.text import read_text

_PATHS = {"state_dir", "keys_dir", "tls_cert", "tls_key", "tls_ca", "library", "classifier"}
_PATHS_OR_HUB_IDS = {"source", "tokenizer", "draft", "projector", "laya"}
_KEY_FILES = {"api-keys": "api_key", "operator-key": "operator_key", "service-key": "service_key"}
_BACKSLASH_HINT = "put a path with backslashes in 'single quotes'"


def read_file(path: Path) -> dict[str, Any]:
    path = Path(os.path.expanduser(path))  # noqa: PTH111 (Path's raises for an unknown user)
    try:
        table = _parse(path, read_text(path))
    except InvalidArgument as error:
        raise ConfigurationError(str(error)) from None
    models = table.get("models")
    nested = [*models.values()] if isinstance(models, dict) else []
    upstreams = table.get("upstream", table.get("upstreams"))
    nested += upstreams if isinstance(upstreams, list) else [upstreams]
    for each in (table, *nested):
        if isinstance(each, dict):
            _anchor_paths(each, path.absolute().parent)
    return table


def read_keys(folder: object) -> tuple[dict[str, Any], dict[str, str]]:
    """The settings and the named keys in `keys_dir`, as a Kubernetes Secret lays them out."""
    if not isinstance(folder, str | Path):
        return {}, {}
    folder = Path(os.path.expanduser(folder))  # noqa: PTH111
    paths = [*(folder / name for name in _KEY_FILES), *folder.glob("key-*")]
    try:
        found = {path.name: read_text(path).strip() for path in paths if path.exists()}
    except InvalidArgument as error:
        raise ConfigurationError(str(error)) from None
    # A volume that isn't mounted must not leave the server without keys.
    if not any(found.values()):
        raise ConfigurationError(f"keys_dir: {folder} has no key in {', '.join(_KEY_FILES)}")
    found["api-keys"] = found.get("api-keys", "").replace("\n", ",")
    settings = {key: value for name, key in _KEY_FILES.items() if (value := found.pop(name, ""))}
    return settings, {name.removeprefix("key-"): key for name, key in found.items()}


def _parse(path: Path, text: str) -> dict[str, Any]:
    """Errors never quote the line, because it may hold an API key."""
    lines = text.split("\n")
    while True:
        try:
            return tomllib.loads("\n".join(lines))
        except (ValueError, RecursionError) as error:
            message = f"{path} isn't valid TOML: {error}"
        place = re.search(r"line (\d+), column (\d+)\)$", message)
        if not place:
            raise ConfigurationError(message)
        row, column = int(place[1]) - 1, int(place[2]) - 1
        line, character = lines[row], lines[row][column : column + 1]
        if character.isascii():
            raise ConfigurationError(message + (f"; {_BACKSLASH_HINT}" if "\\" in line else ""))
        if not character.isspace():
            name = unicodedata.name(character, "strange character").lower()
            raise ConfigurationError(f"{message}; there is a {name} there")
        # Text pasted from a web page has no-break spaces. Those inside strings aren't errors.
        lines[row] = f"{line[:column]} {line[column + 1 :]}"


def _anchor_paths(table: dict[str, Any], folder: Path) -> None:
    """Makes relative paths start from the file's folder, not from the working directory."""
    for key in table.keys() & (_PATHS | _PATHS_OR_HUB_IDS):
        value = table[key]
        if not isinstance(value, str) or value == "off":
            continue
        if re.search(r"[\x00-\x1f]", value):
            raise ConfigurationError(f"{key} is {value!r}; {_BACKSLASH_HINT}")
        is_path = key in _PATHS or value.startswith(".") or os.path.exists(folder / value)  # noqa: PTH110
        if is_path and value and not value.startswith("~"):
            table[key] = str(folder / value)
