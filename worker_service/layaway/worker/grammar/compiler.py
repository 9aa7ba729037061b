"""Compiles one model's grammars, and remembers the recent ones."""

import json
import threading
from collections.abc import Mapping
from functools import lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from layaway.shared.errors import InvalidArgument
from layaway.worker.chat.detokenizer import Detokenizer
from layaway.worker.grammar.guide import GrammarGuide, explain

CACHED_GRAMMARS = 64

# llguidance's own bounds on size and on work a step, with no dump of the reply in its errors.
_LIMITS = LLParserLimits(verbose_errors=False)
_FUEL_PER_SEARCH = 5000


class GrammarCompiler:
    """Thread-safe. It builds llguidance's tokenizer on first use."""

    def __init__(self, detokenizer: Detokenizer) -> None:
        self._detokenizer = detokenizer
        self._lock = threading.Lock()
        self._tokenizer: LLTokenizer | None = None
        self._cached = lru_cache(CACHED_GRAMMARS)(self._compile)

    def start(
        self,
        field: str,
        grammars: Mapping[str, str],
        forcing: bool = True,
        usual: Mapping[str, str] | None = None,
        searches: int = 0,
    ) -> GrammarGuide:
        """Returns a guide at the start of the first Lark grammar, which may use others as `@name`.

        Errors name `field`. Without `forcing`, the model may tokenize fixed text in any way.
        `usual` is a narrower grammar, from which the guide guesses what comes next.
        `searches` is how many texts the grammar looks for at once, which multiplies a step's work.
        """
        matcher = self._matcher(grammars, forcing, searches)
        if matcher.is_error():
            raise InvalidArgument(f"{field} is invalid or can't be satisfied: {explain(matcher)}")
        guesser = self._matcher(usual, forcing, searches) if usual and usual != grammars else None
        return GrammarGuide(matcher, self._detokenizer, field, forcing, guesser)

    def _matcher(self, grammars: Mapping[str, str], forcing: bool, searches: int) -> LLMatcher:
        options = "" if forcing else '%llguidance {"no_forcing": true}\n'
        parts = [{"name": name, "lark_grammar": options + text} for name, text in grammars.items()]
        pristine = self._cached(json.dumps({"grammars": parts}), searches)
        with self._lock:  # A matcher can't be borrowed by two threads at once.
            return pristine.deep_copy()

    def _compile(self, grammar: str, searches: int) -> LLMatcher:
        with self._lock:
            if self._tokenizer is None:
                self._tokenizer = _build_tokenizer(self._detokenizer)
        fuel = _LIMITS.step_lexer_fuel + searches * _FUEL_PER_SEARCH
        limits = LLParserLimits(step_lexer_fuel=fuel, verbose_errors=False)
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)
        # An unsatisfiable grammar may fail only when its first mask is computed.
        matcher.compute_bitmask()
        return matcher


class _GuidanceVocabulary:
    """A vocabulary in the shape that llguidance's `TokenizerWrapper` takes."""

    bos_token_id = None

    def __init__(self, detokenizer: Detokenizer) -> None:
        vocabulary = detokenizer.vocabulary
        self._detokenizer = detokenizer
        self.tokens = [vocabulary.piece(token) for token in range(vocabulary.size)]
        # llguidance insists on an end token, which a vocabulary may lack.
        self.eos_token_id = len(self.tokens)
        self.tokens.append(b"<end>")
        self.special_token_ids = [*detokenizer.silent, self.eos_token_id]

    def __call__(self, text: bytes) -> list[int]:
        return self._detokenizer.tokenize_exact(text.decode())


def _build_tokenizer(detokenizer: Detokenizer) -> LLTokenizer:
    wrapped = _GuidanceVocabulary(detokenizer)
    end_tokens = sorted(detokenizer.vocabulary.end_tokens) or [wrapped.eos_token_id]
    return LLTokenizer(TokenizerWrapper(wrapped), eos_token=end_tokens)
