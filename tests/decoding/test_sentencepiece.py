"""A SentencePiece vocabulary on llama.cpp, which puts a space before each text that it reads."""

import pytest
from gguf import TokenType

from layaway.worker.backends.llama.vocabulary import LlamaVocabulary
from layaway.worker.reply import ReplyFactory
from tests.support.ggufs import write_llama
from tests.support.vocabulary import babbling, chat, write

KINDS = {
    "<unk>": TokenType.UNKNOWN,
    **dict.fromkeys(["<s>", "</s>"], TokenType.CONTROL),
    **{f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)},
    **dict.fromkeys(["▁", "n", "o", "no", "▁no"], TokenType.NORMAL),
}


@pytest.fixture(scope="module")
def vocabulary(tmp_path_factory):
    metadata = {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.pre": None,
        "tokenizer.ggml.merges": None,
        "tokenizer.ggml.tokens": list(KINDS),
        "tokenizer.ggml.token_type": [int(kind) for kind in KINDS.values()],
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
    }
    path = tmp_path_factory.mktemp("sentencepiece") / "model.gguf"
    return LlamaVocabulary(write_llama(path, metadata=metadata))


@pytest.mark.parametrize("text", ["no no", " no", "  no\n", "é😀", "▁no", "</s>"])
def test_fixed_text_comes_out_exactly(vocabulary, text):
    message = chat(constraint={"choices": {"values": [text]}}, seed=0)
    result = write(ReplyFactory(vocabulary), message, babbling(vocabulary)).result
    assert result.text == text
    assert result.usage.forced_tokens > 0
