"""Fetches and checks a model in a child process, since the router never loads llama.cpp."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from layaway.router.fleet.child import Child
from layaway.shared.errors import ModelUnavailable, Unavailable
from layaway.shared.settings import Settings
from layaway.shared.settings.models import ModelSettings
from layaway.v1.router_pb2 import ModelProgress


@dataclass(frozen=True)
class PulledModel:
    fingerprint: str
    """Empty if it wasn't checked."""
    files: dict[str, list[Path]]
    """The parts of each GGUF, by the setting that names it."""


async def pull(
    name: str,
    model: ModelSettings,
    on_progress: Callable[[ModelProgress], None] = lambda _: None,
    *,
    refresh: bool = False,
    check: bool = True,
) -> PulledModel:
    """Cancelling it ends the child. What has been downloaded by then is kept."""
    settings = Settings(models={name: model})
    arguments = {"refresh": refresh, "unchecked": not check}
    child = Child("layaway.worker.pulling", settings, *filter(arguments.get, arguments))
    try:
        answers = child.answers(child.settings)
        while "step" in (answer := await anext(answers)):
            on_progress(ModelProgress(model=name, **answer))
    except Unavailable as error:
        raise ModelUnavailable(str(error)) from None
    finally:
        await child.stop()
    files = {setting: list(map(Path, parts)) for setting, parts in answer["files"].items()}
    return PulledModel(answer["fingerprint"], files)
