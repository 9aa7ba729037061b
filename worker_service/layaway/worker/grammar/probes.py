"""Asks llguidance about a Lark grammar over plain bytes, so that no model is needed."""

from functools import cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from layaway.shared.errors import InvalidArgument
from layaway.worker.grammar.guide import accepts_all, explain


def matches(grammar: str, text: str) -> bool:
    """Whether a small grammar accepts the text."""
    return accepts_all(_matcher(grammar), list(text.encode()))


def first_bytes(grammar: str) -> set[int]:
    """The bytes with which a small grammar's texts can begin. Raises if it is invalid."""
    matcher = _matcher(grammar)
    allowed = matcher.compute_logit_bias()
    if matcher.is_error():
        raise InvalidArgument(explain(matcher))
    return {byte for byte in range(256) if allowed[byte]}


def compile_error(grammar: str) -> str:
    """Why the grammar is invalid or can't be satisfied. Empty if it is neither."""
    matcher = _matcher(grammar)
    matcher.compute_bitmask()  # Some grammars show only here that nothing satisfies them.
    return explain(matcher) if matcher.is_error() else ""


def _matcher(grammar: str) -> LLMatcher:
    limits = LLParserLimits(verbose_errors=False)
    return LLMatcher(_byte_tokenizer(), grammar, log_level=0, limits=limits)


@cache
def _byte_tokenizer() -> LLTokenizer:
    return LLTokenizer("byte")
