"""Every service reads the same settings, so one file can describe a whole deployment."""

from pydantic import ConfigDict

from layaway.shared.errors import ConfigurationError
from layaway.shared.questions import CLASS_DESCRIPTIONS, LONG_DOC
from layaway.shared.settings.router import RouterSettings
from layaway.shared.settings.scorer import ScorerSettings
from layaway.shared.settings.server import ServerSettings
from layaway.shared.settings.worker import WorkerSettings


class Settings(ServerSettings, WorkerSettings, RouterSettings, ScorerSettings):
    """All the groups, as one flat table."""

    model_config = ConfigDict(defer_build=False)

    def check_rule_classes(self) -> None:
        """Refuses a rule with an unknown class. Skip it for a remote scorer, which has its own."""
        classes = list(self.classes or [*CLASS_DESCRIPTIONS, LONG_DOC])
        for rule in self.rules:
            if rule.request_class and rule.request_class not in classes:
                raise ConfigurationError(
                    f"rules: there is no class {rule.request_class!r}; "
                    f"the classes are {', '.join(classes)}"
                )
