"""llama.cpp's tokenizer, on text that would overflow its stack."""

import pytest

from layaway.v1 import generation_pb2 as pb
from tests.support import ggufs
from tests.support.stack import Process

# The families whose words llama.cpp finds with std::regex.
FAMILIES = ("gpt-4o", "tekken", "deepseek-v3")


@pytest.fixture(scope="module")
def stub(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vocabulary")
    edges = {f"tokenizer.ggml.add_{edge}_token": True for edge in ("bos", "eos")}
    models = {}
    for family in FAMILIES:
        metadata = {"tokenizer.ggml.pre": family} | edges
        models[family] = {"source": ggufs.write_llama(folder / f"{family}.gguf", metadata=metadata)}
    with Process(folder, "worker", models=models) as worker:
        yield worker.stub


def tokenize(stub, text, model="gpt-4o", **fields):
    return stub.Tokenize(pb.TokenizeRequest(model=model, text=text, load=True, **fields))


@pytest.mark.parametrize("model", FAMILIES)
@pytest.mark.parametrize("unit", ["a", " ", "\n", "!", "\n/", "_.", "a\u0301", "語"], ids=ascii)
def test_an_endless_word_is_tokenized_whole(stub, model, unit):
    text = unit * (60_000 // len(unit))
    assert b"".join(tokenize(stub, text, model, with_pieces=True).pieces).decode() == text


def test_an_endless_word_keeps_its_control_tokens_and_is_opened_and_closed_once(stub):
    short = list(tokenize(stub, "z<|im_start|>z", parse_special=True, add_special=True).ids)
    bos, z, control, _, eos = short
    for count in range(2030, 2050):
        text = "z" * count + "<|im_start|>" + "z" * 3000
        ids = tokenize(stub, text, parse_special=True, add_special=True).ids
        assert ids == [bos, *[z] * count, control, *[z] * 3000, eos]


def test_long_ordinary_text_is_not_cut(stub):
    sentence = " the keeper of the light is in."
    assert tokenize(stub, sentence * 500).ids == list(tokenize(stub, sentence).ids) * 500
