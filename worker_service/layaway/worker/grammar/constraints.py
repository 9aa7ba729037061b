"""The forms that an answer can be held to. Each writes itself in llguidance's Lark dialect."""

import re
from dataclasses import dataclass
from typing import Any, Protocol

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

from layaway.shared.errors import InvalidArgument
from layaway.shared.limits import check_size
from layaway.worker.grammar.schema import json_rule
from layaway.worker.text.json_text import spell_json

GBNF_RULES = 512


class Constraint(Protocol):
    def lark(self) -> str:
        """A whole grammar, with the rule `start`."""


@dataclass(frozen=True)
class JsonSchema:
    schema: dict[str, Any]

    def lark(self) -> str:
        return f"start: {json_rule(self.schema)}"


@dataclass(frozen=True)
class Regex:
    pattern: str

    def lark(self) -> str:
        # As in JSON Schema and JavaScript, \d and \w mean ASCII.
        return f"start: /{regex_to_lark(self.pattern, 'dw')}/" if self.pattern else 'start: ""'


@dataclass(frozen=True)
class Choices:
    values: tuple[str, ...]

    def lark(self) -> str:
        return f"start: CHOICE\nCHOICE: {' | '.join(map(literal, self.values))}"


@dataclass(frozen=True)
class Gbnf:
    text: str

    def lark(self) -> str:
        rules = re.findall(r"^\s*([\w-]+)\s*::=", self.text, re.MULTILINE)
        check_size("constraint.gbnf", len(rules), GBNF_RULES, "rules")
        try:
            return gbnf_to_lark(self.text)
        except RecursionError:
            raise InvalidArgument("constraint.gbnf is nested too deeply") from None
        except Exception as error:  # The converter raises nothing more specific.
            raise InvalidArgument(f"constraint.gbnf is invalid: {error}") from None


def literal(text: str) -> str:
    return spell_json(text).replace("\x7f", "\\u007f")
