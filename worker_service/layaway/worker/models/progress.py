"""Progress bars on stderr, drawn like those of the hub's downloads, or else told to a listener."""

import io
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from tqdm import tqdm

listener: ContextVar[Callable[[str, int, int], None] | None] = ContextVar("listener", default=None)
"""Takes a step's description, its bytes done and its size, in place of a bar."""


@contextmanager
def progress(description: str, total_bytes: int) -> Iterator[Callable[[int], object]]:
    """Yield a function to call with each count of bytes done. Quick work draws nothing."""
    # Redraw rarely when stderr is a file, which keeps every redraw.
    seconds = 0.1 if sys.stderr.isatty() else 5
    with (reporting_bars(description) or tqdm)(
        desc=description,
        total=total_bytes,
        unit="B",
        unit_scale=True,
        delay=max(seconds, 0.5),
        mininterval=seconds,
    ) as bar:
        yield bar.update


def reporting_bars(description: str) -> Any:
    """A class of bars that tell the listener of one step and draw nothing, if there is a listener.

    The hub's client counts a download in several bars, so the one that is furthest on counts.
    """
    if (found := listener.get()) is None:
        return None
    tell, furthest = found, 0

    class ReportingBar(tqdm):  # type: ignore[misc]
        def __init__(self, *arguments: Any, **options: Any) -> None:
            own = {"disable": False, "delay": 0, "mininterval": 0.1, "leave": True}
            super().__init__(*arguments, **options | own | {"file": io.StringIO(), "position": 0})

        def display(self, *arguments: Any, **options: Any) -> None:
            nonlocal furthest
            if self.unit == "B" and self.total and self.n >= furthest:
                furthest = min(self.n, self.total)
                tell(description, int(furthest), int(self.total))

    return ReportingBar
