"""Settings of one model: the table `[models.NAME]`."""

import os
import re
from pathlib import PurePath
from typing import Annotated, Any, Literal

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SerializerFunctionWrapHandler,
    field_validator,
    model_serializer,
)

from layaway.shared.matching import device_matches
from layaway.shared.settings.base import Group, Names, UserPath
from layaway.shared.templates import first_reserved

_HUB_ID = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(?::(?P<tag>[\w./-]+))?", re.ASCII)

DEFAULT_CONTEXT = 8192
"""The context that a model needs room for when `ctx` is unset. It may grow beyond that."""
DEFAULT_SLOTS = 4

ContextSize = Annotated[int, Field(ge=16, le=1 << 24)]
Slots = Annotated[int, Field(ge=1, le=120)]
"""llama.cpp has 256 sequence ids, and a slot takes two: one running and one cached."""

Fraction = Annotated[float, Field(ge=0, le=1)]
KvType = Literal["f32", "f16", "bf16", "q8_0", "q4_0"]


class SamplingDefaults(Group):
    """What a request's unset `Params` fields mean for this model."""

    max_tokens: int | None = Field(default=None, ge=-1, lt=1 << 31)
    temperature: float | None = Field(default=None, ge=0)
    top_k: int | None = Field(default=None, ge=-1, lt=1 << 31)
    top_p: Fraction | None = None
    min_p: Fraction | None = None
    repeat_penalty: PositiveFloat | None = None
    repeat_last_n: int | None = Field(default=None, ge=-1, lt=1 << 31)
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    dry_multiplier: float | None = Field(default=None, ge=0)
    dry_base: float | None = Field(default=None, ge=1, le=100)
    dry_allowed_length: int | None = Field(default=None, ge=1, le=64)
    dry_penalty_last_n: int | None = Field(default=None, ge=-1, lt=1 << 31)
    dry_sequence_breakers: list[str] | None = None
    mirostat: Literal[0, 2] | None = None
    mirostat_tau: PositiveFloat | None = None
    mirostat_eta: PositiveFloat | None = None
    entropy_control: bool | None = None
    speculation: bool | None = None
    stop: list[str] | None = None


class ModelSettings(Group):
    source: str = Field(min_length=1)
    aliases: Names = []
    """Other names that requests may use. They share the loaded model and its cache."""
    revision: str = ""
    """Any text. When a reload finds it changed, workers read the model's files again."""
    quant: str = "q8_0"
    """What safetensors are converted to. If it is given, also which GGUF of a repository runs."""
    backend: str = "llama"
    """`llama`, `ck`, or the operator's own factory as `module:function`."""
    library: UserPath | None = None
    tokenizer: str | None = None
    options: dict[str, Any] = {}
    """Passed on to the operator's own backend."""

    devices: Names = []
    """The devices that may run it; all when empty. `cpu` covers `cpu@0`."""
    ctx: ContextSize | None = None
    slots: Slots | None = None
    kv_tokens: ContextSize | None = None
    """The KV pool. When unset it is `ctx` times `slots`, and without a `ctx` it follows use."""
    gpu_layers: NonNegativeInt | None = None
    """As many as fit when unset."""
    threads: PositiveInt | None = None
    batch: int = Field(default=512, ge=32, le=8192)
    """The most tokens in a step."""
    prefill_chunk: PositiveInt | None = None
    """The most prompt tokens in a step while replies are streaming. By measured time when unset."""
    kv_type_k: KvType = "f16"
    kv_type_v: KvType = "f16"
    flash_attention: bool | Literal["auto"] = "auto"
    mlock: bool = False
    keep_warm: bool = False
    """Idleness never takes it below WARM."""

    projector: str | None = Field(default=None, min_length=1)
    """The source of what lets it read images, or `off`. When unset, the one that comes with it."""
    draft: str | None = None
    """The source of a small model with the same vocabulary, for speculation."""
    chat_template: str | None = None
    """Jinja text that replaces the model's own."""
    template_kwargs: dict[str, Any] = {}
    """Variables for the chat template. A request's own are laid over them."""
    continue_final_message: bool = False
    """A conversation that ends with the assistant's text is continued, unless a request says no."""
    sampling: SamplingDefaults = SamplingDefaults()

    @field_validator("template_kwargs")
    @classmethod
    def _check_template_kwargs(cls, kwargs: dict[str, Any]) -> dict[str, Any]:
        if name := first_reserved(kwargs):
            raise ValueError(f"{name} is given to the template by Layaway, and can't be set")
        return kwargs

    @property
    def given_quant(self) -> str | None:
        """`quant`, unless it is only the default."""
        return self.quant if "quant" in self.model_fields_set else None

    @model_serializer(mode="wrap")
    def _without_default_quant(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """A child process that reads these settings must not take the default for a choice."""
        fields: dict[str, Any] = serialize(self)
        if not self.given_quant:
            fields.pop("quant", None)
        return fields

    def runs_on(self, device: str) -> bool:
        if self.backend == "ck" and not device_matches("cpu", device):
            return False
        return not self.devices or any(device_matches(name, device) for name in self.devices)


def split_model(argument: str) -> tuple[str, str]:
    """The name and source in `[NAME=]MODEL`. The default name is the file's or repository's."""
    name, equals, source = argument.partition("=")
    if equals and "/" not in name:
        return name, source
    return default_name(argument), argument


def default_name(source: str) -> str:
    name = PurePath(source).name or "model"
    return name[:-5] if name.lower().endswith(".gguf") else name


def split_hub_id(source: str) -> tuple[str, str | None] | None:
    """The repository and tag of a hub id. Something on disk wins over an id spelt the same."""
    match = _HUB_ID.fullmatch(source)
    if not match or match["repository"].endswith((".gguf", ".safetensors")):
        return None
    return None if os.path.exists(source) else (match["repository"], match["tag"])  # noqa: PTH110
