"""A tokenizer and chat template from a Hugging Face folder, as a library has neither."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from gguf.vocab import bytes_to_unicode
from tokenizers import Tokenizer

from layaway.shared.errors import FailedPrecondition
from layaway.worker.backends.base import ChatHints
from layaway.worker.models.conversion.checkpoint import NotConvertible, read_json
from layaway.worker.models.conversion.vocabulary import (
    pipeline_steps,
    read_chat_templates,
    read_special_tokens,
)
from layaway.worker.tokens import check_token

_BYTE_OF = {character: bytes([byte]) for byte, character in bytes_to_unicode().items()}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


class FolderVocabulary:
    def __init__(self, folder: Path, size: int) -> None:
        """`size` is the library's, which may be padded beyond the tokenizer's."""
        try:
            self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
        except Exception as error:  # `tokenizers` raises nothing narrower.
            raise FailedPrecondition(f"can't read {folder / 'tokenizer.json'}: {error}") from None
        try:
            document = read_json(folder / "tokenizer.json")
            self._pieces = _pieces(document, size)
            special = read_special_tokens(folder, document)
            templates = read_chat_templates(folder)
        except NotConvertible as reason:
            raise FailedPrecondition(f"can't use the tokenizer in {folder}: {reason}") from None

        self.size = size
        self.bos = special.bos
        self.eos = special.ends[0]
        self.end_tokens = frozenset(special.ends)
        self.adds_bos = special.adds_bos
        added = document.get("added_tokens", ())
        self.control_tokens = frozenset(token["id"] for token in added if token["special"])
        self.chat_template = templates.get("default")
        self.chat_hints = ChatHints(
            user_defined_tokens=frozenset(token["id"] for token in added if not token["special"]),
            tool_template=templates.get("tool_use"),
        )

    def tokenize(
        self, text: str, *, parse_special: bool = False, add_special: bool = False
    ) -> list[int]:
        encoding = self._tokenizer.encode(
            text,
            add_special_tokens=add_special,
            encode_special_tokens=not parse_special,
            padding=None,
            truncation=None,
        )
        return list(encoding.ids)

    def piece(self, token: int) -> bytes:
        check_token(token, self.size)
        return self._pieces[token]

    def detokenize(self, tokens: Sequence[int]) -> str:
        for token in tokens:
            check_token(token, self.size)
        return self._tokenizer.decode(tokens, skip_special_tokens=False)


def _pieces(document: dict[str, Any], size: int) -> list[bytes]:
    if "merges" not in document["model"]:
        raise NotConvertible("it isn't BPE")
    decoders = {step["type"] for step in pipeline_steps(document.get("decoder"), "decoders")}
    to_bytes: Callable[[str], bytes] = _byte_level if "ByteLevel" in decoders else _sentence_piece
    pieces = {id_: to_bytes(text) for text, id_ in document["model"]["vocab"].items()}
    pieces |= {token["id"]: token["content"].encode() for token in document.get("added_tokens", ())}
    # The library would read beyond its embedding.
    if (highest := max(pieces, default=0)) >= size:
        raise NotConvertible(f"it has the token {highest}, and the library's vocab_size is {size}")
    return [pieces.get(id_, b"") for id_ in range(size)]


def _byte_level(text: str) -> bytes:
    return b"".join(_BYTE_OF.get(character) or character.encode() for character in text)


def _sentence_piece(text: str) -> bytes:
    if byte := _BYTE_TOKEN.fullmatch(text):
        return bytes.fromhex(byte[1])
    return text.replace("▁", " ").encode()
