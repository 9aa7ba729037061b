"""Rewrites a regex, so that it matches the same texts as they stand inside a JSON string."""

import json
import re
from collections.abc import Iterator
from functools import lru_cache

from layaway.shared.errors import InvalidArgument
from layaway.worker.chat.formats.patterns import escape
from layaway.worker.grammar.probes import first_bytes

_NEED_ESCAPE = ['"', "\\", *map(chr, range(0x20))]
_UNESCAPED = r'[^"\\\x00-\x1f]'
_PART = re.compile(
    r"""\\[pPxuU]\{[^}]*\} | \\(?:[pP].|x..|u....|U.{8}|.)
    | \[\^?\]? | \(\?[a-zA-Z-]*[:)] | .""",
    re.VERBOSE | re.DOTALL,
)


def json_escaped(regex: str) -> str:
    """Each part that matches one character is replaced by the JSON spellings of those it takes."""
    written, dot_is_any = [], [False]
    for part in _parts(regex):
        if part.startswith("("):
            turned_on, _, turned_off = part.partition("-")
            if "x" in turned_on:
                raise InvalidArgument("a regex has the flag x, which isn't supported")
            dot_is_any.append("s" in turned_on or (dot_is_any[-1] and "s" not in turned_off))
            if part.endswith(")"):  # Flags alone hold until the end of the group that they are in.
                del dot_is_any[-2]
        elif part == ")":
            dot_is_any.pop()
        elif part == ".":
            part = _spellings(r"[\s\S]" if dot_is_any[-1] else r"[^\n]")
        elif part[0] in ("[", *_NEED_ESCAPE) and part not in (r"\A", r"\z"):
            part = _spellings(f"[{part}]")
        written.append(part)
    return "".join(written)


def _parts(regex: str) -> Iterator[str]:
    """A class is one part, with all the classes nested in it."""
    held, depth = "", 0
    for part in _PART.findall(regex):
        held += part
        depth = max(0, depth + part.startswith("[") - (part == "]"))
        if not depth:
            yield held
            held = ""


@lru_cache(1024)
def _spellings(characters: str) -> str:
    allowed = first_bytes(f"start: /{characters}/")
    escapes = [escape(json.dumps(each)[1:-1]) for each in _NEED_ESCAPE if ord(each) in allowed]
    if not escapes:
        return characters
    return f"(?:[{characters}&&{_UNESCAPED}]|(?-i:{'|'.join(escapes)}))"
