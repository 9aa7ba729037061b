"""Settings of the scorer."""

from layaway.shared.settings.base import Group


class ScorerSettings(Group):
    laya: str = "convaiinnovations/laya-typed-decisions"
    """A checkpoint's folder or hub id, or `off`."""
