"""Tells the router of `layaway serve` its models' context lengths, without starting a worker.

It reads the settings as JSON on standard input, and prints each model's longest context on any of
their devices, and its capabilities. It leaves out a model that it can't read, and those of other
backends than ours.
"""

import json
import os
import sys
from contextlib import suppress
from typing import Any

from layaway.shared.errors import LayawayError
from layaway.shared.settings import Settings
from layaway.shared.settings.models import ModelSettings
from layaway.worker.backends.base import Facts
from layaway.worker.backends.registry import open_backend
from layaway.worker.devices import Device, find_device
from layaway.worker.residency.budgets import MemoryBudget
from layaway.worker.residency.draft import DraftLoader


def read_contexts(settings: Settings) -> dict[str, Any]:
    contexts: dict[str, Any] = {}
    for device in map(find_device, settings.devices):
        budget = MemoryBudget(device, settings)
        for name in settings.models:
            model = settings.model(name)
            if model.backend == "llama" and model.runs_on(device.name):
                with suppress(LayawayError):
                    facts = _fit(model, device, budget)
                    if facts.context > contexts.get(name, {}).get("context", 0):
                        held = sorted(facts.capabilities, key=lambda each: each.value)
                        names = [f"CAPABILITY_{each.name}" for each in held]
                        contexts[name] = {"context": facts.context, "capabilities": names}
    return contexts


def _fit(model: ModelSettings, device: Device, budget: MemoryBudget) -> Facts:
    facts = open_backend(model, device).inspect()
    if not model.draft:
        return budget.fit_context(facts, model)
    draft = DraftLoader(model, device)
    draft.inspect(facts)
    return budget.fit_context(facts, model, draft.required_bytes)


if __name__ == "__main__":
    os.environ["HF_HUB_OFFLINE"] = "1"  # Listing the models mustn't start a download.
    print(json.dumps(read_contexts(Settings.model_validate_json(sys.stdin.read()))))
