"""A GGUF's tokenizer."""

import ctypes
import re
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import compress, pairwise, repeat
from pathlib import Path

from layaway.shared.errors import FailedPrecondition
from layaway.shared.runtime.offload import slices
from layaway.worker.backends.base import ChatHints, InfillTokens
from layaway.worker.backends.llama.weights import Weights
from layaway.worker.backends.pooling import PairTokens
from layaway.worker.libllama import lib
from layaway.worker.tokens import check_token

_NO_VOCABULARY = 0
_SPECIAL = lib.LLAMA_TOKEN_ATTR_CONTROL | lib.LLAMA_TOKEN_ATTR_UNKNOWN

_SAMPLING_KEYS: dict[str, tuple[str, Callable[[str], float]]] = {
    "temp": ("temperature", float),
    "top_k": ("top_k", int),
    "top_p": ("top_p", float),
    "min_p": ("min_p", float),
    "penalty_repeat": ("repeat_penalty", float),
    "penalty_last_n": ("repeat_last_n", int),
    "mirostat": ("mirostat", int),
    "mirostat_tau": ("mirostat_tau", float),
    "mirostat_eta": ("mirostat_eta", float),
}
"""A GGUF's keys under `general.sampling`, with our name and type for each."""

_RERANK_TEMPLATE = re.compile(r"(.*\n|)([^\n]*\{query\}.*\n)([^\n]*)\{document\}(.*)", re.DOTALL)

_LONGEST_WORD = 2048
"""llama.cpp finds some vocabularies' words with std::regex, which takes stack for each character
of a word, and crashes when there is none left. So a longer word is tokenized in parts."""
_TO_LAST_WORD_END = re.compile(r".*[^\W_][\s.,。、\N{FULLWIDTH COMMA}]", re.DOTALL)


class LlamaVocabulary:
    """Opens the file separately from the weights, so it stays valid when they move or unload."""

    def __init__(self, path: Path) -> None:
        self.file = Weights(path, vocabulary_only=True)
        self._handle = lib.llama_model_get_vocab(self.file.handle)
        if lib.llama_vocab_type(self._handle) == _NO_VOCABULARY:
            raise FailedPrecondition(f"{path} has no tokenizer")
        self._finds_words = lib.llama_vocab_type(self._handle) == lib.LLAMA_VOCAB_TYPE_BPE
        self.size: int = lib.llama_vocab_n_tokens(self._handle)
        self.bos = self._optional(lib.llama_vocab_bos(self._handle))
        self.eos = self._optional(lib.llama_vocab_eos(self._handle))
        self.adds_bos: bool = lib.llama_vocab_get_add_bos(self._handle)
        self.chat_template = self._template(None)
        self._pieces: dict[int, bytes] = {}

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        return frozenset(compress(range(self.size), self._for_each_token(lib.llama_vocab_is_eog)))

    @cached_property
    def control_tokens(self) -> frozenset[int]:
        return self._tokens_with(_SPECIAL)

    @cached_property
    def chat_hints(self) -> ChatHints:
        return ChatHints(
            user_defined_tokens=self._tokens_with(lib.LLAMA_TOKEN_ATTR_USER_DEFINED),
            tool_template=self._template(b"tool_use"),
            sampling=self._sampling(),
        )

    @cached_property
    def infill(self) -> InfillTokens | None:
        prefix, suffix, middle, repository, file = (
            self._optional(getattr(lib, f"llama_vocab_fim_{name}")(self._handle))
            for name in ("pre", "suf", "mid", "rep", "sep")
        )
        if prefix is None or suffix is None or middle is None:
            return None
        return InfillTokens(prefix, suffix, middle, repository, file)

    def tokenize(
        self, text: str, *, parse_special: bool = False, add_special: bool = False
    ) -> list[int]:
        cuts = list(self._cuts(text)) if self._finds_words else []
        if not cuts:
            return self._tokenize(text, parse_special, add_special)
        edges = self._tokenize("", parse_special, add_special)
        tokens, closing = edges[: self.adds_bos], edges[self.adds_bos :]
        for start, end in pairwise([0, *cuts, len(text)]):
            tokens += self._tokenize(text[start:end], parse_special, add_special=False)
        tokens += closing
        return tokens

    def tokenize_pair(self, query: str, document: str) -> PairTokens:
        if template := self._template(b"rerank"):
            return self._fill(template, query, document)
        closing = self.tokenize("", add_special=True)[self.adds_bos :]
        opening = self.tokenize(query, add_special=True)
        # RoBERTa ends the query with its end token, and then has a separator too.
        if lib.llama_vocab_get_add_eos(self._handle) and lib.llama_vocab_get_add_sep(self._handle):
            opening.append(lib.llama_vocab_sep(self._handle))
        return PairTokens(opening, self.tokenize(document), closing)

    def piece(self, token: int) -> bytes:
        if token not in self._pieces:
            check_token(token, self.size)
            size = -lib.llama_token_to_piece(self._handle, token, None, 0, 0, True)
            buffer = ctypes.create_string_buffer(size)
            lib.llama_token_to_piece(self._handle, token, buffer, size, 0, True)
            self._pieces[token] = buffer.raw
        return self._pieces[token]

    def detokenize(self, tokens: Sequence[int]) -> str:
        packed = array("i")
        for part in slices(tokens):  # A loop over each id would keep the GIL from the device.
            check_token(min(part), self.size)
            check_token(max(part), self.size)
            packed.extend(part)
        ids = (ctypes.c_int32 * len(tokens)).from_buffer(packed)
        room = -lib.llama_detokenize(self._handle, ids, len(ids), None, 0, False, True)
        buffer = ctypes.create_string_buffer(room)
        size = lib.llama_detokenize(self._handle, ids, len(ids), buffer, room, False, True)
        return str(memoryview(buffer)[:size], errors="replace")

    def _fill(self, template: str, query: str, document: str) -> PairTokens:
        """The lines that hold the caller's texts are plain text. Tokens don't span their starts."""
        parts = _RERANK_TEMPLATE.fullmatch(template)
        if not parts:
            raise FailedPrecondition("the model's rerank template has no query and document lines")
        head, query_lines, document_line, tail = parts.groups()
        opening = self.tokenize(head, parse_special=True)
        opening += self.tokenize(query_lines.replace("{query}", query))
        closing = self.tokenize(tail, parse_special=True)
        return PairTokens(opening, self.tokenize(document_line + document), closing)

    def _tokens_with(self, attributes: int) -> frozenset[int]:
        return frozenset(token for token, its in self._unusual_tokens.items() if its & attributes)

    @cached_property
    def _unusual_tokens(self) -> dict[int, int]:
        """The attributes of each token that isn't an ordinary one."""
        normal, found = lib.LLAMA_TOKEN_ATTR_NORMAL, self._for_each_token(lib.llama_vocab_get_attr)
        return {token: attributes for token, attributes in enumerate(found) if attributes != normal}

    def _for_each_token(self, ask: Callable[[int, int], int]) -> Iterator[int]:
        return map(ask, repeat(self._handle), range(self.size))

    def _template(self, name: bytes | None) -> str | None:
        template = lib.llama_model_chat_template(self.file.handle, name)
        return template.decode(errors="replace") if template else None

    def _sampling(self) -> dict[str, float]:
        values = {}
        for key, (name, parse) in _SAMPLING_KEYS.items():
            with suppress(ValueError):
                values[name] = parse(self.file.metadata(f"general.sampling.{key}") or "")
        return values

    @cached_property
    def _special_spellings(self) -> list[str]:
        tokens = self.control_tokens | self.chat_hints.user_defined_tokens
        return [self.piece(token).decode(errors="replace") for token in tokens]

    def _cuts(self, text: str) -> Iterator[int]:
        """Where to split words that are too long. A cut never falls inside a special token."""
        start = 0
        while (end := start + _LONGEST_WORD) < len(text):
            if words := _TO_LAST_WORD_END.match(text, start, end):
                start = words.end()
                continue
            start = end
            for spelling in self._special_spellings:
                found = text.find(spelling, end - len(spelling) + 1, end + len(spelling) - 1)
                if found >= 0:
                    start = max(start, found + len(spelling))
            yield start

    def _tokenize(self, text: str, parse_special: bool, add_special: bool) -> list[int]:
        data = text.encode(errors="replace")
        room = len(data) + 8
        while True:
            tokens = (ctypes.c_int32 * room)()
            count = lib.llama_tokenize(
                self._handle, data, len(data), tokens, room, add_special, parse_special
            )
            if count >= 0:
                return list(tokens[:count])
            room = -count

    def _optional(self, token: int) -> int | None:
        return token if 0 <= token < self.size else None
