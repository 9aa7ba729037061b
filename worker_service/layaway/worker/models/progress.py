"""Progress bars on stderr, drawn like those of the hub's downloads."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm


@contextmanager
def progress(description: str, total_bytes: int) -> Iterator[Callable[[int], object]]:
    """Yield a function to call with each count of bytes done. Quick work draws nothing."""
    with tqdm(desc=description, total=total_bytes, unit="B", unit_scale=True, delay=0.5) as bar:
        yield bar.update
