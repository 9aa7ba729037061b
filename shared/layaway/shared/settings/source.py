"""Where a running server gets its settings again."""

from collections.abc import Callable

from layaway.shared.settings import Settings


class SettingsSource:
    """`read` raises ConfigurationError."""

    def __init__(self, read: Callable[[], Settings]) -> None:
        self.read = read

    def report(self, error: str) -> None:
        """Takes the outcome of a reload that a signal asked for. It is empty if all went well."""
