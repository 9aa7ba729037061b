"""Finds the part of a JSON Schema that can be enforced, and names the rest.

Callers often can't edit their schemas: an MCP server or an SDK wrote them. A schema that compiles
is used as it is. Any other is rewritten with exact equivalents, and then loses the keywords that
still don't compile. llguidance itself is asked which those are, so there is no list to keep.
"""

import json
import threading
from dataclasses import dataclass
from functools import cache
from hashlib import blake2b
from typing import Any

from cachetools import LRUCache, cached

from layaway.shared.errors import InvalidArgument
from layaway.worker.chat.json_text import dump_json
from layaway.worker.grammar.equivalents import Node
from layaway.worker.grammar.patterns import without_assertions
from layaway.worker.grammar.probes import compile_error
from layaway.worker.grammar.rewriting import CONTAINERS, RewrittenSchema
from layaway.worker.grammar.schema import check_bounds, json_rule

_CACHED_CHARACTERS = 16 << 20
_PATH_CHARACTERS = 512
_SEARCH_COMPILES = 200
_SEARCH_CHARACTERS = 4 << 20
"""The search stops after this many compiles or characters. A time limit would let two workers
disagree about a reply's grammar."""

_RANKS = {"$ref": 1, **dict.fromkeys(CONTAINERS, 2), "type": 3, "required": 4}
"""Of two keywords that don't compile together, the one with the lower rank is kept."""
_ROOT_TYPE_RANK, _OTHER_RANK, _ONE_OF_RANK = 0, 5, 6

_REST_AFTER = {
    "properties": "additionalProperties",
    "patternProperties": "additionalProperties",
    "prefixItems": "items",
}
"""Each value covers what its key doesn't, so alone it would forbid valid members."""
_NAMING_PROPERTIES = {"$ref", "allOf", "anyOf", "oneOf", "then", "else", "patternProperties"}


@dataclass(frozen=True, slots=True)
class DroppedKeyword:
    path: str
    """A JSON Pointer to the subschema that has it."""
    keyword: str
    cause: str


@dataclass(frozen=True)
class _Relaxed:
    text: str
    dropped: tuple[DroppedKeyword, ...] = ()

    def size(self) -> int:
        return 200 + len(self.text) + sum(len(each.path + each.cause) for each in self.dropped)


def relax(schema: Node) -> tuple[Node, tuple[DroppedKeyword, ...]]:
    """A schema that `json_rule` compiles, and the keywords of the original that it lacks."""
    relaxed = _relax(dump_json(schema))
    return json.loads(relaxed.text), relaxed.dropped


def _digest(text: str) -> bytes:
    return blake2b(text.encode(), digest_size=16).digest()


@cached(LRUCache(_CACHED_CHARACTERS, _Relaxed.size), key=_digest, lock=threading.Lock())
def _relax(text: str) -> _Relaxed:
    """Cached, since an agent sends the same tools with every request."""
    schema = json.loads(text)
    if not _compile_error(schema):
        return _Relaxed(text)
    rewritten = RewrittenSchema(schema)
    dropped = _Pruner(rewritten).prune()
    return _Relaxed(dump_json(rewritten.whole()), dropped)


@dataclass(frozen=True)
class _Keyword:
    """One keyword of one subschema, while it is taken out."""

    rank: int
    path: str
    node: Node
    name: str
    value: Any
    stands_in: bool = False
    """It is the `anyOf` that holds a `oneOf`'s choices until they prove disjoint."""


class _Pruner:
    """Edits a rewritten schema until it compiles."""

    def __init__(self, schema: RewrittenSchema) -> None:
        self._schema = schema
        self._dropped: dict[tuple[str, str], str] = {}
        self._losses: list[tuple[Node, str]] = []
        size = len(dump_json(schema.whole()))
        self._compiles_left = min(_SEARCH_COMPILES, _SEARCH_CHARACTERS // size)

    def prune(self) -> tuple[DroppedKeyword, ...]:
        self._drop_what_fails_alone()
        if _compile_error(self._schema.whole()):
            self._put_back(sorted(self._take_all_out(), key=lambda keyword: keyword.rank))
        for node, name in self._losses:
            if name in _REST_AFTER:
                node.pop(_REST_AFTER[name], None)
            # `json_rule` would close the object, and forbid the properties that the keyword named.
            if name in _NAMING_PROPERTIES and "properties" in node:
                node.setdefault("additionalProperties", True)
        return tuple(
            DroppedKeyword(path[:_PATH_CHARACTERS], name, cause)
            for (path, name), cause in self._dropped.items()
        )

    def _drop_what_fails_alone(self) -> None:
        """Most keywords that fail do so wherever they stand, and need no search."""
        error_of = cache(lambda name, text: _compile_error({name: json.loads(text)}))
        for path, node in self._schema.nodes:
            for name, value in list(node.items()):
                if name in CONTAINERS or (name == "$ref" and str(value) in self._schema.references):
                    continue
                if cause := error_of(name, dump_json(value)):
                    del node[name]
                    self._note(path, node, name, cause)
                    if name == "pattern" and isinstance(value, str):
                        looser = without_assertions(value)
                        if not error_of(name, dump_json(looser)):
                            node[name] = looser

    def _take_all_out(self) -> list[_Keyword]:
        keywords = []
        for path, node in self._schema.nodes:
            for name, value in node.items():
                rank = _RANKS.get(name, _OTHER_RANK)
                if name == "type" and node is self._schema.root:
                    rank = _ROOT_TYPE_RANK
                if name == "oneOf" and "anyOf" not in node:
                    keywords.append(_Keyword(rank, path, node, "anyOf", value, stands_in=True))
                rank = _ONE_OF_RANK if name == "oneOf" else rank
                keywords.append(_Keyword(rank, path, node, name, value))
            node.clear()
        return keywords

    def _put_back(self, keywords: list[_Keyword]) -> None:
        """Tries them together, and if that fails each half, down to the keywords at fault."""
        cause = "the schema is too intricate"
        if self._compiles_left > 0:
            self._compiles_left -= 1
            if not (cause := self._try(keywords)):
                return
            if half := len(keywords) // 2:
                self._put_back(keywords[:half])
                self._put_back(keywords[half:])
                return
        for each in keywords:
            self._note(each.path, each.node, "oneOf" if each.stands_in else each.name, cause)

    def _try(self, keywords: list[_Keyword]) -> str:
        """Keeps the keywords if the schema compiles with them. Otherwise returns the error."""
        before = [(each.node, dict(each.node)) for each in keywords]
        for each in keywords:
            if each.name == "oneOf" and each.node.get("anyOf") is each.value:
                del each.node["anyOf"]
            each.node[each.name] = each.value
        if error := _compile_error(self._schema.whole()):
            for node, contents in before:
                node.clear()
                node.update(contents)
        return error

    def _note(self, path: str, node: Node, name: str, cause: str) -> None:
        self._dropped.setdefault((path, name), cause)
        self._losses.append((node, name))


def _compile_error(schema: Node) -> str:
    """Why the schema can't be enforced, or "". No model's vocabulary changes the answer."""
    try:
        check_bounds("the schema", schema)
    except InvalidArgument as error:
        return str(error)
    return compile_error(f"start: {json_rule(schema)}")
