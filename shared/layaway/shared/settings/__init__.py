"""Every service reads the same settings, so one file can describe a whole deployment."""

from layaway.shared.settings.router import RouterSettings
from layaway.shared.settings.scorer import ScorerSettings
from layaway.shared.settings.server import ServerSettings
from layaway.shared.settings.worker import WorkerSettings


class Settings(ServerSettings, WorkerSettings, RouterSettings, ScorerSettings):
    """All the groups, as one flat table."""
