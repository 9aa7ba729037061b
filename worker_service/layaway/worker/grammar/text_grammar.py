"""Holds a tool's text input to the caller's Lark grammar.

The model writes that text as a string argument, in its own format. So the grammar is rewritten for
the way in which that format spells a string: with JSON's escapes, or as it is, up to a marker.
"""

import json
import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from layaway.shared.errors import InvalidArgument
from layaway.shared.limits import check_size
from layaway.worker.chat.formats.patterns import escape
from layaway.worker.grammar.compiler import CACHED_GRAMMARS
from layaway.worker.grammar.escaping import json_escaped
from layaway.worker.grammar.lark import LarkRules
from layaway.worker.grammar.probes import first_bytes
from layaway.worker.grammar.strings import without_marker

_MAX_PARTS = 512
"""Definitions and groups. llguidance recurses for each, and crashes at some thousands."""
_LONGEST_LEXEME = 1 << 16
"""In characters, with every name written out. Each definition can double that length."""

_STRING = r'"(?:[^"\\\n]|\\.)*"'
_SYMBOL = re.compile(
    rf"""(?P<unused> [ \t\r]+ | (?://|\#).* | \n\s*(?=\|) | ->[ \t]*\w+ | \.-?\d+ | ^[ \t]*[?!] )
    | (?P<first>{_STRING}) [ \t]*\.\.[ \t]* (?P<last>{_STRING})
    | (?P<string>{_STRING}) (?P<any_case>i?)
    | /(?P<regex>(?:[^/\\]|\\.)+)/ (?P<flags>[imsux]*)
    | %import [ \t]+ common [ \t]* (?P<imports> \.\w+(?:[ \t]*->[ \t]*\w+)? | \([\w, ]+\) )
    | (?P<name>[A-Za-z_]\w*)
    | (?P<sign> %ignore | [\n:|()\[\]*+?] | ~[ \t]*\d+(?:[ \t]*\.\.[ \t]*\d+)? | \{{[\d, ]+\}} )
    | (?P<unknown>.+)""",
    re.VERBOSE | re.MULTILINE,
)

_DECIMAL = r"(?:[0-9]+\.[0-9]*|\.[0-9]+)"
_EXPONENT = "(?:[eE][+-]?[0-9]+)"
_NUMBERS = {
    "INT": "[0-9]+",
    "FLOAT": f"(?:{_DECIMAL}{_EXPONENT}?|[0-9]+{_EXPONENT})",
    "NUMBER": f"(?:{_DECIMAL}|[0-9]+){_EXPONENT}?",
}
_COMMON = {
    **_NUMBERS,
    **{f"SIGNED_{name}": f"[+-]?{regex}" for name, regex in _NUMBERS.items()},
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "DECIMAL": _DECIMAL,
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[a-zA-Z]",
    "WORD": "[a-zA-Z]+",
    "CNAME": "[_a-zA-Z][_a-zA-Z0-9]*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
    "SH_COMMENT": "#.*",
    "SQL_COMMENT": "--.*",
    "CPP_COMMENT": r"\/\/.*",
    "C_COMMENT": r"\/\*(?:[^*]|\*+[^*\/])*\*+\/",
    "ESCAPED_STRING": r'"(?:[^"\\]|\\.)*"',
}
"""Lark's common terminals. They are spelt out here so that they can be rewritten too."""


class _Symbol(NamedTuple):
    kind: str
    """`name`, `sign` or `regex`. Strings and ranges become regexes."""
    text: str


_Spell = Callable[[str], str]
_NEWLINE, _COLON = _Symbol("sign", "\n"), _Symbol("sign", ":")


class TextGrammar:
    """Raises InvalidArgument unless the definition is valid, and in the Lark that OpenAI takes."""

    def __init__(self, definition: str) -> None:
        self._lines: list[list[_Symbol]] = [[]]
        for symbol in _read(definition):
            if symbol == _NEWLINE:
                self._lines.append([])
            else:
                self._lines[-1].append(symbol)
        self._lines = list(filter(None, self._lines))
        self._bodies = {line[0].text: line[2:] for line in self._lines if line[1:2] == [_COLON]}
        groups = sum(text in ("(", "[") for line in self._lines for _, text in line)
        check_size("it", len(self._lines) + groups, _MAX_PARTS, "definitions and groups")
        if self._inlining_order(set(filter(str.isupper, self._bodies))) is None:
            raise InvalidArgument(
                f"a terminal cites itself, or has over {_LONGEST_LEXEME} characters"
            )
        first_bytes(self._text(str))
        self._text(json_escaped)

    def in_json(self, rules: LarkRules) -> str:
        """A JSON string that holds the text."""
        if terminal := self._as_terminal(rules, json_escaped):
            return rules.terminal(f'/"/ {terminal} /"/')
        quote = rules.regex('"')
        return f"{quote} {self._as_rule(rules, json_escaped)} {quote}"

    def as_it_is(self, rules: LarkRules, marker: str, ending: str) -> str:
        """The text with no escapes, and then the regex `ending`, which holds the marker."""
        if terminal := self._as_terminal(rules, str):
            return rules.lazy(f"({terminal} & /{without_marker(marker)}/) /{ending}/")
        return f"{self._as_rule(rules, str)} {rules.regex(ending)}"

    def _as_terminal(self, rules: LarkRules, spell: _Spell) -> str | None:
        """The grammar as one lexeme, which can't run past a marker. None if it needs a parser."""
        ignores = len(self._bodies) < len(self._lines)
        if ignores or not (order := self._inlining_order(set(self._bodies))):
            return None
        terminals: dict[str, str] = {}
        for name in order:
            terminals[name] = rules.terminal(_write(self._bodies[name], spell, terminals) or '""')
        return terminals["start"]

    def _inlining_order(self, names: set[str]) -> list[str] | None:
        """Each name after those that it cites. None if they can't be written out as lexemes."""
        cited = {
            name: [text for _, text in body if text in names]
            for name, body in self._bodies.items()
            if name in names
        }
        try:
            order = list(TopologicalSorter(cited).static_order())
        except CycleError:
            return None
        lengths: dict[str, int] = {}
        for name in order:
            lengths[name] = sum(lengths.get(text, len(text)) for _, text in self._bodies[name])
        return order if max(lengths.values(), default=0) <= _LONGEST_LEXEME else None

    def _as_rule(self, rules: LarkRules, spell: _Spell) -> str:
        return rules.rule(f"%lark {{\n{self._text(spell)}\n}}")

    def _text(self, spell: _Spell) -> str:
        return "\n".join(_write(line, spell, {}) for line in self._lines)


@lru_cache(CACHED_GRAMMARS)
def text_grammar(definition: str) -> TextGrammar:
    return TextGrammar(definition)


def _write(symbols: list[_Symbol], spell: _Spell, names: dict[str, str]) -> str:
    return " ".join(
        f"/{spell(text)}/" if kind == "regex" else names.get(text, text) for kind, text in symbols
    )


def _read(definition: str) -> Iterator[_Symbol]:
    for match in _SYMBOL.finditer(definition):
        if match["unknown"]:
            raise InvalidArgument(f"it has {match[0][:40]!r}, which isn't supported")
        if match["imports"]:
            yield from _imported(match["imports"])
        elif match["first"]:
            yield _Symbol("regex", f"[{_literal(match['first'])}-{_literal(match['last'])}]")
        elif match["string"]:
            yield _Symbol("regex", f"(?{match['any_case']}:{_literal(match['string'])})")
        elif match["regex"]:
            flags = f"(?{match['flags']})" if match["flags"] else ""
            yield _Symbol("regex", flags + match["regex"])
        elif not match["unused"]:
            yield _Symbol("name" if match["name"] else "sign", match[0])


def _imported(names: str) -> Iterator[_Symbol]:
    for name, alias in re.findall(r"(\w+)(?:\s*->\s*(\w+))?", names):
        if name not in _COMMON:
            raise InvalidArgument(f"it imports common.{name[:40]}, which doesn't exist")
        regex = _Symbol("regex", _COMMON[name])
        yield from (_Symbol("name", alias or name), _COLON, regex, _NEWLINE)


def _literal(string: str) -> str:
    """The regex for a Lark string, whose escapes are JSON's and `\\xNN`."""
    as_json = re.sub(r"\\(.)", lambda m: r"\u00" if m[1] == "x" else m[0], string)
    try:
        return escape(json.loads(as_json, strict=False))
    except ValueError:
        raise InvalidArgument(f"the string {string[:40]} has a wrong escape") from None
