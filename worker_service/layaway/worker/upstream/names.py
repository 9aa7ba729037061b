"""The name under which each of an upstream's models is served."""

from typing import NamedTuple

from layaway.shared.settings import Settings
from layaway.shared.settings.models import split_model
from layaway.shared.settings.upstream import UpstreamSettings


class ServedName(NamedTuple):
    name: str
    vouched: bool = False
    """The operator says that it is the same model as any other of this name."""


def served_name(model_id: str, upstream: UpstreamSettings, settings: Settings) -> ServedName:
    """llama-server names a model by its file's path, and Ollama adds a tag."""
    short = split_model(model_id)[0] if model_id.endswith(".gguf") else model_id
    short = short.removesuffix(":latest")
    for spelling in (model_id, short):
        if spelling in upstream.aliases:
            return ServedName(upstream.aliases[spelling], vouched=True)
        for name, model in settings.models.items():
            if spelling in model.aliases:
                return ServedName(name, vouched=True)
    # Nothing shows that it is our own model of the same name, so it is kept apart from that.
    taken = short in settings.models or short == "auto"
    return ServedName(f"{short}@{upstream.name}" if taken else short)
