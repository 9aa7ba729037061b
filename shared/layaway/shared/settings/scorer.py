"""Settings of the scorer."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveInt, StringConstraints, model_validator

from layaway.shared.settings.base import Group, UserPath

_Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


class ScorerSettings(Group):
    laya: _Text = "convaiinnovations/laya-typed-decisions"
    """A checkpoint's folder, hub id or published name, or `off`."""
    laya_engine: Literal["onnx", "numpy"] = "onnx"
    laya_threads: PositiveInt | None = None
    """Compute threads, at most the core budget."""

    classes: dict[_Text, str] = Field(default={}, max_length=100)
    """The operator's own classes in place of the built-in ones: each name with a description."""
    class_question: _Text | None = None
    """What Laya is asked in order to choose among `classes`."""
    classifier: UserPath | None = None
    """A first tier written by `layaway scorer train`."""
    classifier_confidence: float = Field(default=0.9, ge=0, le=1)
    """Below this probability the first tier is unsure, and defers to Laya."""

    @model_validator(mode="after")
    def _check_classes(self) -> Self:
        if bool(self.classes) != bool(self.class_question):
            raise ValueError("classes and class_question go together")
        if len(self.classes) == 1:
            raise ValueError("classes needs at least two names")
        if len({name.casefold() for name in self.classes}) < len(self.classes):
            raise ValueError("the names of classes must differ by more than letter case")
        return self
