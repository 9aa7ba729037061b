"""Reads calls out of a reply as it is written. Their arguments come out as JSON."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from layaway.worker.chat.cursor import Cursor, EndOfText, Reading, discard
from layaway.worker.chat.formats.description import PYTHON, Tagged
from layaway.worker.chat.formats.patterns import NEWLINE, captured, either, fixed, one_of, run_of
from layaway.worker.chat.json_text import dump_json
from layaway.worker.chat.messages import ToolCall
from layaway.worker.chat.tools.literals import read_value, read_verbatim
from layaway.worker.chat.tools.syntax import CallSyntax, argument_schema, argument_shapes
from layaway.worker.grammar.lark import LarkRules
from layaway.worker.grammar.probes import matches
from layaway.worker.grammar.shapes import Shape, members, shapes
from layaway.worker.grammar.values import BARE_KEY, ValueRules


class CallParser:
    """The grammar has vouched for the text. A call's first part has its id and its whole name."""

    def __init__(self, syntax: CallSyntax, make_id: Callable[[int], str]) -> None:
        self.syntax = syntax
        self._make_id = make_id
        self._index = -1
        self._parts: list[ToolCall] = []
        # With many tools, compiling these is too slow for the device's thread.
        for pattern in (syntax.trigger, syntax.any_header):
            _ = pattern.complete, pattern.unfinished

    def take(self) -> tuple[ToolCall, ...]:
        """What has been read since the last time, in at most one part a call."""
        parts, self._parts = tuple(self._parts), []
        return parts

    def read(self, cursor: Cursor) -> Reading[None]:
        """Reads one call, from before its opening to the end of its arguments."""
        syntax, form = self.syntax, self.syntax.form.arguments
        found = yield from cursor.until(discard, syntax.any_header)
        tool = syntax.tools[found.captured]
        self._index += 1
        self._parts.append(ToolCall(self._make_id(self._index), tool.name, "", self._index))
        if isinstance(form, Tagged):
            yield from self._read_tags(cursor, form, argument_schema(tool))
            return
        if syntax.header_opens_arguments:
            cursor.unread(form.opening)
        yield from read_value(cursor, form.notation, self._write)

    def _write(self, text: str) -> None:
        if self._parts:
            last = self._parts[-1]
            self._parts[-1] = ToolCall(last.id, last.name, last.arguments + text, last.index)
        elif text:
            self._parts.append(ToolCall(arguments=text, index=self._index))

    def _read_tags(self, cursor: Cursor, form: Tagged, schema: dict[str, Any]) -> Reading[None]:
        objects = [members(shape) for shape in argument_shapes(schema)]
        listed = [key for properties, _ in objects for key in properties if key]
        any_key = captured(either([run_of(BARE_KEY, 0, 64), *([one_of(listed)] if listed else [])]))
        string = self.syntax.before_argument(form.before_string, any_key)
        value = self.syntax.before_argument(form.before_value, any_key)
        closing = fixed(form.closing.removeprefix(form.opening))
        separator = ""
        self._write("{")
        while (
            found := (yield from cursor.until(discard, string, value, closing))
        ).target != closing:
            if form.before_string.endswith("\n") and not found.match[0].endswith("\n"):
                yield from cursor.skip(NEWLINE)
            key = found.captured
            self._write(f"{separator}{dump_json(key)}: ")
            separator = ", "
            if string != value:
                choices = [{"type": "string"}] if found.target == string else None
            else:
                allowed = [properties.get(key, others) for properties, others in objects]
                choices = shapes({"anyOf": allowed}, schema)
            yield from self._read_tagged_value(cursor, form, choices or [], schema)
        self._write("}")

    def _read_tagged_value(
        self, cursor: Cursor, form: Tagged, choices: list[Shape], root: dict[str, Any]
    ) -> Reading[None]:
        """A string has no quotes here, so the schema says whether `42` is one."""
        ending = self.syntax.after_string(form)
        others = [shape for shape in choices if shape["type"] != "string"]
        if others == choices:
            yield from read_value(cursor, PYTHON, self._write)
            yield from cursor.until(discard, ending)
        elif not others:
            yield from read_verbatim(cursor, ending, self._write)
        else:
            parts: list[str] = []
            yield from cursor.until(parts.append, ending)
            self._write(_as_json("".join(parts), others, root))


def _as_json(text: str, others: list[Shape], root: dict[str, Any]) -> str:
    """The text as a value of one of the other shapes if it is one, and else as a string."""
    rules = LarkRules()
    start = ValueRules(rules, PYTHON, root, exact=False).any_of(others)
    if not matches(rules.text(f"{start} /[ \\t]?/"), text):
        return dump_json(text)
    parts: list[str] = []
    with suppress(EndOfText):
        next(read_value(Cursor(text + "\n", ended=True), PYTHON, parts.append), None)
    return "".join(parts)
