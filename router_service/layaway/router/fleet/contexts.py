"""The context lengths and capabilities of models whose local workers have yet to start."""

import asyncio
import json
import logging
import subprocess
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from layaway.shared.settings import Settings

log = logging.getLogger(__name__)

_READING_SECONDS = 20


class ColdContexts:
    """A short-lived process reads each model's header once, when somebody first asks."""

    def __init__(self, settings: Settings, devices: Sequence[str]) -> None:
        self._settings = settings.model_copy(update={"devices": list(devices)})
        self._known: dict[str, Any] = {}
        self._lock = asyncio.Lock()

    def reconfigure(self, settings: Settings) -> None:
        before = self._settings.models
        self._settings = self._settings.model_copy(update={"models": settings.models})
        for name in [each for each in self._known if settings.models.get(each) != before.get(each)]:
            del self._known[name]

    async def read(self, names: Iterable[str]) -> dict[str, Any]:
        """Fields of each model's `ModelSummary`. One that can't be read has none."""
        async with self._lock:
            unread = {
                name: model
                for name in names
                if name not in self._known
                and (model := self._settings.models.get(name))
                and model.backend == "llama"
            }
            if unread and self._settings.devices:
                settings = self._settings.model_copy(update={"models": unread})
                read = await asyncio.to_thread(_ask, settings)
                self._known |= {name: read.get(name, {}) for name in unread}
            return self._known


def _ask(settings: Settings) -> dict[str, Any]:
    try:
        answer = subprocess.run(
            [sys.executable, "-P", "-m", "layaway.worker.contexts"],
            input=settings.model_dump_json().encode(),
            capture_output=True,
            timeout=_READING_SECONDS,
            check=True,
        )
    except (OSError, subprocess.SubprocessError) as error:
        log.warning("can't read the context lengths of cold models: %s", error)
        return {}
    contexts: dict[str, Any] = json.loads(answer.stdout.splitlines()[-1])
    return contexts
