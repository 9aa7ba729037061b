"""Turns a reasoning effort into the variables that a template reads.

A template has a switch if setting it changes a sample prompt. One with none ignores the effort.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from layaway.shared.templates import EFFORTS
from layaway.worker.chat.conventions import SAMPLE_QUESTION
from layaway.worker.chat.messages import Message, Role
from layaway.worker.chat.template import ChatTemplate

_FLAGS = ("enable_thinking", "thinking")
_SWITCHES: dict[str, tuple[Any, Any]] = {
    **dict.fromkeys(_FLAGS, (False, True)),
    "thinking_budget": (0, -1),
    "thinking_mode": ("chat", "thinking"),
}
"""Each variable's values for off and on."""
THINKING_VARIABLES = frozenset({*_SWITCHES, "reasoning_effort"})
"""Those that an effort may set."""
_USUAL_EFFORTS = ("low", "medium", "high")
_NO_THINK = "/no_think"


class ThinkingSwitch:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template

    def variables(self, effort: str, kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """The variables for an effort, with `kwargs` laid over them.

        In `kwargs`, `reasoning_effort` and the on-or-off flags reach whichever switch there is.
        """
        kwargs = dict(kwargs)
        if kwargs.get("reasoning_effort") in EFFORTS:
            effort = kwargs.pop("reasoning_effort")
        flags = [kwargs[name] for name in _FLAGS if isinstance(kwargs.get(name), bool)]
        variables: dict[str, Any] = {}
        if flags or effort:
            thinks = flags[0] if flags else effort != "none"
            variables = {name: _SWITCHES[name][thinks] for name in self._switches}
            variables["enable_thinking"] = thinks
            effort = effort or ("" if thinks else "none")
        if effort and self._efforts:
            variables["reasoning_effort"] = self._nearest(effort)
        return variables | kwargs

    def mark(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> Sequence[Message]:
        """Some templates have no variable, and look for "/no_think" in the system message."""
        if variables.get("enable_thinking") is not False or not self._reads_no_think:
            return messages
        return _with_no_think(messages)

    def _nearest(self, effort: str) -> str:
        """The known effort nearest to this one. A request to think a little is not one to stop."""
        known = [each for each in self._efforts if each != "none" or effort == "none"]
        wanted = EFFORTS.index(effort)
        return min(known or self._efforts, key=lambda each: abs(EFFORTS.index(each) - wanted))

    @cached_property
    def _switches(self) -> list[str]:
        return [
            name
            for name, values in _SWITCHES.items()
            if len({self._render(**{name: value}) for value in values} - {""}) == 2
        ]

    @cached_property
    def _efforts(self) -> list[str]:
        """gpt-oss prints any effort but knows three, so an unusual one must be in the source."""
        source = self._template.source
        prompts = {
            effort: self._render(reasoning_effort=effort)
            for effort in EFFORTS
            if effort in _USUAL_EFFORTS or f'"{effort}"' in source or f"'{effort}'" in source
        }
        accepted = {effort: prompt for effort, prompt in prompts.items() if prompt}
        return list(accepted) if len(set(accepted.values())) > 1 else []

    @cached_property
    def _reads_no_think(self) -> bool:
        if self._switches:
            return False
        plain = (Message(Role.SYSTEM, "Some rules."), SAMPLE_QUESTION)
        marked = self._template.try_render(_with_no_think(plain))
        return _NO_THINK not in marked and marked != self._template.try_render(plain)

    def _render(self, **variables: Any) -> str:
        return self._template.try_render([SAMPLE_QUESTION], variables)


def _with_no_think(messages: Sequence[Message]) -> list[Message]:
    if messages and messages[0].role is Role.SYSTEM:
        return [replace(messages[0], content=f"{messages[0].content} {_NO_THINK}"), *messages[1:]]
    return [Message(Role.SYSTEM, _NO_THINK), *messages]
