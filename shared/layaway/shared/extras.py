"""Names the extra to install when an optional package is missing."""

from collections.abc import Iterator
from contextlib import contextmanager

from layaway.shared.errors import FailedPrecondition


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Turns a missing package into an error that says to install `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise FailedPrecondition(
            f"this command needs the extra '{extra}' (no module named {error.name}); "
            f"in Layaway's folder, run: pip install '.[{extra}]'"
        ) from None
