"""What commands have done to the models of `layaway serve`, laid over its configuration."""

from pathlib import Path
from typing import Self

from pydantic import BaseModel, Field

from layaway.shared.folders import read_record, write_private
from layaway.shared.settings import Settings
from layaway.shared.settings.models import ModelSettings

_FILE = "models.json"


class AddedModel(BaseModel, extra="forbid"):
    """All that a command may say of a model. Only the configuration names code."""

    source: str
    aliases: list[str] = []

    def table(self) -> ModelSettings:
        return ModelSettings(source=self.source, aliases=self.aliases)


class Overlay(BaseModel, frozen=True):
    """Only `added` outlasts the process."""

    added: dict[str, AddedModel] = {}
    removed: dict[str, ModelSettings] = Field(default={}, exclude=True)
    """Configured models. Each stays away for as long as its table is unchanged."""
    revisions: dict[str, str] = Field(default={}, exclude=True)
    """The fingerprint that each model's last update found."""

    def over(self, configured: Settings) -> Settings:
        """Where a name or an alias is in both, the configuration wins."""
        models = {n: it for n, it in configured.models.items() if it != self.removed.get(n)}
        taken = {each for name, model in models.items() for each in (name, *model.aliases)}
        for name, added in self.added.items():
            if taken.isdisjoint((name, *added.aliases)):
                models[name] = added.table()
        for name in self.revisions.keys() & models.keys():
            revision = models[name].revision + self.revisions[name]
            models[name] = models[name].model_copy(update={"revision": revision})
        return configured.model_copy(update={"models": models})

    def but(self, **changes: object) -> Self:
        return self.model_copy(update=changes)

    @classmethod
    def read(cls, folder: Path) -> Self:
        return read_record(folder / _FILE, cls) or cls()

    def write(self, folder: Path) -> None:
        write_private(folder / _FILE, self.model_dump_json(indent=1).encode())
