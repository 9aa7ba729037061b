"""Settings that conflict only in one way of running: as `layaway router` or `layaway serve`."""

import logging
from collections import Counter
from collections.abc import Collection, Sequence

from layaway.router.fleet.devices import LocalDevice
from layaway.router.fleet.supervisor import SCORER
from layaway.shared.errors import ConfigurationError
from layaway.shared.matching import device_matches, no_such_model
from layaway.shared.settings import Settings
from layaway.shared.text import join_names

log = logging.getLogger(__name__)


def check_router(settings: Settings) -> None:
    if settings.scorer:
        return
    if settings.policy == "laya":
        raise ConfigurationError("--policy laya needs --scorer HOST:PORT")
    if any(rule.request_class for rule in settings.rules):
        log.warning("with no --scorer, requests have no class and only the default rule applies")


def check_serve(
    settings: Settings, devices: Sequence[LocalDevice], has_machines: bool = False
) -> None:
    if settings.scorer and "laya" in settings.model_fields_set and settings.laya != "off":
        raise ConfigurationError("--laya is for this machine's scorer, but --scorer names another")
    if not settings.scorer:
        if settings.policy == "laya" and settings.laya == "off":
            raise ConfigurationError("--policy laya needs Laya, which --laya off turns off")
        settings.check_rule_classes()
    for name, count in Counter(device.name for device in devices).items():
        if count > 1:
            raise ConfigurationError(f"--device {name} is given {count} times")
    children = [SCORER, *(each.name for each in devices), *(it.name for it in settings.upstreams)]
    for name, count in Counter(children).items():
        if count > 1:
            raise ConfigurationError(f"the name {name} is taken; give that upstream another name")
    if not (settings.workers or settings.upstreams):
        _check_rule_models(settings)
        if not has_machines:
            _check_device_names(settings, devices)


def check_devices_run(
    settings: Settings, devices: Sequence[LocalDevice], working: Collection[str]
) -> None:
    """A device that had no model at the start has no worker, and no share of the cores."""
    if settings.models and not devices:
        raise ConfigurationError("models need a restart: the server started with none")
    idle = [each.name for each in devices if each.name not in working]
    for name, model in settings.models.items():
        if any(map(model.runs_on, idle)) and not any(map(model.runs_on, working)):
            raise ConfigurationError(
                f"models.{name} needs a restart: its device had no model when the server started"
            )


def _check_rule_models(settings: Settings) -> None:
    """Joined machines bring no models of their own."""
    for rule in settings.rules:
        if rule.model and rule.model not in settings.models:
            raise ConfigurationError(f"rules: {no_such_model(rule.model, settings.models)}")


def _check_device_names(settings: Settings, devices: Sequence[LocalDevice]) -> None:
    """With no other machine to come, every device that is named must be here."""
    names = [device.name for device in devices]
    for name, model in settings.models.items():
        if not any(map(model.runs_on, names)):
            raise ConfigurationError(
                f"models.{name}.devices allows {join_names(model.devices) or 'any device'}, "
                f"but --device gives {join_names(names) or 'none'}"
            )
    for rule in settings.rules:
        if rule.device and not any(device_matches(rule.device, each) for each in names):
            raise ConfigurationError(
                f"rules: there is no device {rule.device!r}; --device gives {join_names(names)}"
            )
