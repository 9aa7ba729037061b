"""The lifecycle of a model's draft model, which is loaded only while that model is ACTIVE."""

from layaway.shared.errors import FailedPrecondition
from layaway.shared.settings.models import DEFAULT_CONTEXT, ModelSettings
from layaway.worker.backends.base import Capability, Facts, Vocabulary
from layaway.worker.backends.registry import open_backend
from layaway.worker.devices import Device
from layaway.worker.speculation.draft_model import DraftModel, check_vocabularies

_GPU_MARGIN = 1.1
"""A draft gets only the room that it asked for, so a low estimate would leave layers on the CPU."""


class DraftLoader:
    """Its calls block. Its KV pool holds one context, since drafting pays only in small batches."""

    _facts: Facts

    def __init__(self, target: ModelSettings, device: Device) -> None:
        self._source = target.draft or ""
        ctx = target.ctx or DEFAULT_CONTEXT
        own = {"source": self._source, "draft": None, "kv_tokens": ctx, "gpu_layers": None}
        own |= {"projector": "off"}
        settings = target.model_copy(update=own | {"ctx": ctx})
        self._backend = open_backend(settings, device)
        self._margin = 1 if device.is_cpu else _GPU_MARGIN
        self.required_bytes = self.device_bytes = 0

    def inspect(self, target: Facts) -> None:
        self._facts = self._backend.inspect()
        if Capability.SPECULATION not in self._facts.capabilities:
            raise FailedPrecondition(
                f"the draft model {self._source} can't take back a token, as drafting needs"
            )
        if Capability.SPECULATION in target.capabilities:
            self.required_bytes = int(self._facts.required_bytes * self._margin)

    def open(self, target: Vocabulary) -> DraftModel:
        try:
            check_vocabularies(target, self._backend.load(), self._source)
            context = self._backend.activate(self.required_bytes)
        except Exception:
            self._backend.unload()
            raise
        self.device_bytes = context.geometry.device_bytes
        return DraftModel(context, self._facts.context)

    def unload(self) -> None:
        self._backend.unload()
        self.device_bytes = 0
