"""Reads the names that the code offers now, in the form that a release's names.json has them."""

import inspect
import os
import pkgutil
from typing import get_args
from unittest.mock import patch

import httpx2
import typer
from prometheus_client.parser import text_string_to_metric_families
from pydantic import BaseModel

# `app` and `load_settings` aren't promised. These imports may follow them to other modules.
from layaway.cli.commands import app
from layaway.shared.errors import ConfigurationError
from layaway.shared.settings.loading import load_settings


def commands():
    """Each command, and each of its flags and arguments."""
    return set(_command("layaway", typer.main.get_command(app)))


def _command(path, command):
    yield path
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    yield from (f"{path} ARGUMENT{number + 1}" for number in range(len(arguments)))
    for option in command.params:
        if option not in arguments:
            yield from (f"{path} {flag}" for flag in (*option.opts, *option.secondary_opts))
    for flag in command.context_settings.get("help_option_names", ()):
        yield f"{path} {flag}"
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from _command(f"{path} {name}", subcommand)


def _load(**variables):
    others = {name: value for name, value in os.environ.items() if not name.startswith("LAYAWAY_")}
    with patch.dict(os.environ, others | variables, clear=True):
        return load_settings()


def settings():
    """Each key of the configuration file, as `key` or `table.key`, and its fixed choices."""
    return set(_keys("", type(_load())))


def _keys(prefix, annotation):
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            alias = field.validation_alias or name
            keys = set(getattr(alias, "choices", [alias]))
            if annotation.model_config.get("validate_by_name"):
                keys.add(name)
            for key in keys:
                yield prefix + key
                yield from _keys(f"{prefix}{key}.", field.annotation)
    elif isinstance(annotation, str | int):
        yield f"{prefix[:-1]}={annotation}"
    for argument in get_args(annotation):
        yield from _keys(prefix, argument)


def variables(candidates):
    """Those that are read: a value changes the settings, or is refused."""
    defaults = _load()

    def is_read(name):
        try:
            return _load(**{name: "7"}) != defaults
        except ConfigurationError:
            return True

    return set(filter(is_read, candidates))


def routes(process, candidates):
    """Those that answer. An empty body may be refused, but not the path or the method."""
    with httpx2.Client(base_url=process.url, headers={"authorization": "Bearer key"}) as http:

        def answers(route):
            method, path = route.split()
            body = {} if method == "POST" else None
            response = http.request(method, path.format(name="capitals"), json=body)
            return response.status_code in ((200, 400, 422) if method == "POST" else (200,))

        return set(filter(answers, candidates))


def metrics(*processes):
    """Each series as `name type`, and each of its labels as `name{label}`."""
    found = set()
    for process in processes:
        for family in text_string_to_metric_families(httpx2.get(f"{process.url}/metrics").text):
            for sample in family.samples if family.name.startswith("layaway_") else ():
                found.add(f"{sample.name} {family.type}")
                found.update(f"{sample.name}{{{label}}}" for label in sample.labels)
    return found


def fields(owner):
    """The declared fields of a class, which needn't be attributes of it."""
    bases = getattr(owner, "__mro__", ())
    return {name for base in bases for name in inspect.get_annotations(base)}


def signature(name):
    """The parameters of `module:name` or `module:Class.member`, or None if it takes no call.

    Raises ImportError or AttributeError if the name is gone.
    """
    owner, _, member = name.rpartition(".")
    if ":" in owner and member in fields(pkgutil.resolve_name(owner)):
        return None
    value = pkgutil.resolve_name(name)
    if not inspect.isfunction(value):
        return None
    return " ".join(map(_parameter, inspect.signature(value).parameters.values()))


def _parameter(parameter):
    """`a` is required, `a=` optional, `:a` keyword-only and `a/` positional-only."""
    form = {
        parameter.VAR_POSITIONAL: "*",
        parameter.VAR_KEYWORD: "**",
        parameter.KEYWORD_ONLY: ":{}",
        parameter.POSITIONAL_ONLY: "{}/",
    }.get(parameter.kind, "{}")
    return form.format(parameter.name) + ("" if parameter.default is parameter.empty else "=")


def accepts(new, old):
    """Whether every call that fitted the signature `old` fits `new`."""

    def positional(text):
        return [each.rstrip("=") for each in text.split() if each[0] not in ":*"]

    def names(text):
        return {each.strip(":=") for each in text.split()}

    def required(text):
        return {each.strip(":") for each in text.split() if each[-1] not in "=*"}

    return (
        positional(new)[: len(positional(old))] == positional(old)
        and names(old) <= names(new)
        and required(new) <= required(old)
    )
