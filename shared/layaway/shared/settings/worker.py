"""Settings of a worker. `layaway serve` passes them on to each of its own."""

from typing import Annotated, Any, Self

from pydantic import ByteSize, Field, PositiveInt, model_validator

from layaway.shared.matching import can_name_a_model
from layaway.shared.settings.base import Group, Names, Seconds, UserPath
from layaway.shared.settings.models import ContextSize, ModelSettings, Slots, split_hub_id
from layaway.shared.settings.upstream import Upstreams

Bytes = Annotated[ByteSize, Field(ge=0)]
"""A number of bytes, or text such as `512MiB`."""


class WorkerSettings(Group):
    models: dict[str, ModelSettings] = {}
    devices: Names = Field(default=[], alias="device")
    upstreams: Upstreams = Field(default=[], alias="upstream")
    """Other servers. A worker stands for one of them in place of a device."""
    name: str | None = None
    """The worker's name. Its host and device when unset."""
    ctx: ContextSize | None = None
    slots: Slots | None = None
    threads: PositiveInt | None = None
    """Compute threads, at most the core budget."""
    share_cores: bool = False
    """Idle compute threads sleep and don't spin. On free cores, that is a quarter slower."""
    preload: bool = False
    """Activates the models before turning ready."""
    max_waiting: PositiveInt = 512
    """Unfinished requests on one worker, beyond which new ones are refused."""
    stream_interval: Seconds = 0.025
    """Tokens that come closer together than this share a message."""

    idle_shrink: Seconds = 60
    idle_deactivate: Seconds = 300
    idle_unload: Seconds = 1800
    """All three count from the end of the last request; 0 is never."""
    memory_budget: Bytes | None = None
    """What ACTIVE models may take of the device. 90% of what is free at start when unset."""

    state_dir: UserPath | None = None
    state_memory: Bytes | None = None
    state_disk: Bytes | None = None
    """When unset, each is a quarter of what is free, within bounds. The disk is measured once."""

    before_load: Names = []
    before_unload: Names = []
    """Hooks, each as `module:function`."""

    def model(self, name: str) -> ModelSettings:
        """A model's settings, with the worker's filled in where it has none of its own."""
        model = self.models[name]
        inherited: dict[str, Any] = {
            key: getattr(self, key) for key in ("ctx", "slots") if getattr(model, key) is None
        }
        return model.model_copy(update=inherited | {"aliases": self.aliases_of(name)})

    def aliases_of(self, name: str) -> list[str]:
        """Those in its table, then its hub id with and without the tag, unless they are taken."""
        aliases = [*self.models[name].aliases, *_hub_names(self.models[name])]
        return [each for each in dict.fromkeys(aliases) if each != name == self.name_of(each)]

    def name_of(self, alias: str) -> str | None:
        """The model that answers to this name, alias or hub id; of several, the first."""
        if alias in self.models:
            return alias
        given = (name for name, model in self.models.items() if alias in model.aliases)
        implied = (name for name, model in self.models.items() if alias in _hub_names(model))
        return next(given, None) or next(implied, None)

    @model_validator(mode="after")
    def _check_worker(self) -> Self:
        owners: dict[str, str] = {}
        for name, model in self.models.items():
            for each in (name, *model.aliases):
                if not can_name_a_model(each):
                    raise ValueError(f"a model can't be named {each!r}")
                if owners.setdefault(each, name) != name:
                    raise ValueError(f"the models {owners[each]} and {name} both answer to {each}")
        return self


def _hub_names(model: ModelSettings) -> tuple[str, ...]:
    hub_id = split_hub_id(model.source)
    return (model.source, hub_id[0]) if hub_id else ()
