"""Embedding and reranking on seeded models, through a router with two workers."""

import gguf
import httpx2
import numpy as np
import pytest

from layaway.client import AsyncClient, Client, InvalidArgument, Overloaded, TooLong, Unimplemented
from tests.support import ggufs
from tests.support.bare_llama import Bare
from tests.support.routing import fleet, worker
from tests.support.stack import Process

TEXTS = [f"Passage {number} " + "of the text " * (number % 7) for number in range(600)]
LONG = "the end of it " * 200


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoders")
    return {
        "chat": ggufs.write_llama(folder / "chat.gguf"),
        "bert": ggufs.write_encoder(folder / "bert.gguf", pooling=gguf.PoolingType.MEAN),
        "gemma": ggufs.write_sliding_window(folder / "gemma.gguf", 0, 512, embedder=True),
        "cross": ggufs.write_encoder(folder / "cross.gguf", pooling=None),
        "qwen": ggufs.write_causal_reranker(folder / "qwen.gguf"),
    }


@pytest.fixture(scope="module")
def models(files):
    return {name: {"source": path, "threads": 1} for name, path in files.items()}


@pytest.fixture(scope="module")
def workers(tmp_path_factory, models):
    return [worker(tmp_path_factory.mktemp(name), name, models) for name in "ab"]


@pytest.fixture(scope="module")
def router(tmp_path_factory, workers):
    folder = tmp_path_factory.mktemp("router")
    with fleet(folder, workers, embedding_model="bert", policy="least-loaded") as router:
        yield router


@pytest.fixture
def client(router):
    with Client(router.address) as client:
        yield client


def post(router, path, **body):
    return httpx2.post(router.url + path, json=body, timeout=60)


def bare_vector(path, text):
    with Bare(path, embeddings=True) as bare:
        vector = bare.embedding(bare.tokenize(text))
    return vector / np.linalg.norm(vector)


def test_with_no_model_named_the_first_reranker_is_found(client):
    assert client.rerank("Why?", TEXTS[:3]) == client.rerank("Why?", TEXTS[:3], model="cross")


@pytest.mark.parametrize("model", ["bert", "gemma"])
def test_inputs_that_share_a_step_get_the_vectors_that_each_gets_alone(client, files, model):
    texts = [*TEXTS[:9], LONG[:600]]  # The last has more tokens than a chat model's step returns.
    for text, vector in zip(texts, client.embed(texts, model=model), strict=True):
        assert bare_vector(files[model], text) @ vector > 0.9999


def test_a_corpus_is_spread_over_the_workers_in_few_steps_and_keeps_its_order(
    router, workers, files
):
    def steps():
        return np.array([it.metric("layaway_worker_steps_total", model="bert") for it in workers])

    before = steps()
    response = post(router, "/v1/embeddings", input=TEXTS)
    answer, taken = response.json(), steps() - before
    assert answer["model"] == "bert"
    assert sorted(response.headers["x-layaway-worker"].split(", ")) == ["a", "b"]
    assert taken.all()
    assert taken.sum() < answer["usage"]["prompt_tokens"] / 400
    for index in (0, 301, 599):
        assert answer["data"][index]["index"] == index
        assert (
            bare_vector(files["bert"], TEXTS[index]) @ answer["data"][index]["embedding"] > 0.9999
        )


def test_dimensions_keeps_the_first_values_at_length_1(router, client):
    [whole], [short] = client.embed("Hi"), client.embed("Hi", dimensions=8)
    assert short == pytest.approx(whole[:8] / np.linalg.norm(whole[:8]), abs=1e-6)
    [over_http] = post(router, "/v1/embeddings", input="Hi", dimensions=8).json()["data"]
    assert over_http["embedding"] == pytest.approx(short, abs=1e-6)
    too_many = post(router, "/v1/embeddings", input="Hi", dimensions=129)
    assert (too_many.status_code, too_many.json()["error"]["param"]) == (400, "dimensions")


def test_an_input_that_is_too_long_is_named_or_else_cut(router, client):
    texts = [*TEXTS[:555], LONG, "Hi"]
    with pytest.raises(TooLong, match=r"input 555 has \d+ tokens.*truncate") as caught:
        client.embed(texts)
    assert caught.value.index == 555
    with pytest.raises(TooLong, match="input 1 has"):
        client.rerank("Why?", ["Hi", LONG])
    with pytest.raises(InvalidArgument, match="the query leaves no room"):
        client.rerank(LONG, ["Hi"], truncate=True)

    for path in ("/v1/embeddings", "/api/embed"):
        assert "input 1 has" in post(router, path, input=["Hi", LONG], truncate=False).text

    cut = post(router, "/v1/embeddings", input=[LONG, LONG + "!"], truncate=True).json()
    assert cut["usage"]["prompt_tokens"] == 1024
    assert cut["data"][0]["embedding"] == cut["data"][1]["embedding"]
    cut = post(router, "/v1/rerank", query="Why?", documents=[LONG], truncate=True).json()
    assert cut["usage"]["prompt_tokens"] == 512


def test_a_template_rerankers_scores_are_those_of_bare_llama_cpp(client, files):
    results = client.rerank("Why?", TEXTS[:5], model="qwen")
    with Bare(files["qwen"], embeddings=True) as bare:
        for each in results:
            pair = ggufs.RERANK_TEMPLATE.format(query="Why?", document=TEXTS[each.index])
            assert each.score == pytest.approx(bare.embedding(bare.tokenize(pair), 1)[0], abs=0.01)
    assert sorted(each.index for each in results) == [0, 1, 2, 3, 4]


def test_bert_is_told_where_the_document_begins(client):
    """This vocabulary has no separator, so nothing else differs between the two pairs."""
    [one], [other] = client.rerank("1 2", [" 3"]), client.rerank("1", [" 2 3"])
    assert abs(one.score - other.score) > 0.01


async def test_top_n_is_the_best_of_all_the_parts(router, client):
    every = client.rerank("Why?", TEXTS)
    assert [each.score for each in every] == sorted((each.score for each in every), reverse=True)
    assert sorted(each.index for each in every) == list(range(600))
    async with AsyncClient(router.address) as other:
        [alone] = await other.rerank("Why?", [TEXTS[every[0].index]])
    assert alone.score == pytest.approx(every[0].score, abs=0.01)

    documents = [{"text": each} for each in TEXTS]
    body = {"query": "Why?", "documents": documents, "top_n": 3, "return_documents": True}
    assert post(router, "/v1/rerank", **body).json()["results"] == [
        {
            "index": each.index,
            "relevance_score": pytest.approx(each.score, abs=0.01),
            "document": {"text": TEXTS[each.index]},
        }
        for each in every[:3]
    ]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"query": "", "documents": ["a"]}, "query is empty"),
        ({"query": "a", "documents": []}, "documents is empty"),
        ({"query": "a", "documents": ["a"] * 2049}, "2048"),
        ({"query": "a" * 16_385, "documents": ["a"]}, "the limit is 16384"),
        ({"query": "a", "documents": [{"image": "a"}]}, "documents[0]"),
        ({"query": "a", "documents": ["a"], "top_n": -1}, "top_n"),
    ],
)
def test_a_bad_rerank_request_gets_400(router, body, cause):
    response = post(router, "/v1/rerank", **body)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]


def test_a_model_of_the_wrong_kind_says_what_it_is_for(client):
    with pytest.raises(Unimplemented, match="only reranks, so use it with Rerank or /v1/rerank"):
        client.embed("Hi", model="cross")
    with pytest.raises(Unimplemented, match="it only embeds"):
        client.generate("Hi", model="gemma")
    with pytest.raises(Unimplemented, match="it only embeds"):
        client.rerank("Why?", ["Hi"], model="bert")


def test_the_list_of_models_shows_what_each_can_do_before_any_worker_runs(tmp_path, models):
    with Process(tmp_path, "serve", models=models) as server:
        listed = httpx2.get(f"{server.url}/v1/models", timeout=60).json()["data"]
    kinds = {"streaming", "embeddings", "reranking"}
    assert {each["id"]: kinds & {*each["capabilities"]} for each in listed} == {
        "chat": {"streaming", "embeddings"},
        "bert": {"embeddings"},
        "gemma": {"embeddings"},
        "cross": {"reranking"},
        "qwen": {"reranking"},
    }


def test_a_corpus_that_overdraws_its_key_runs_to_its_end(tmp_path, router, workers):
    keys = {"metered": {"key": "the-metered-key", "tokens_per_minute": 60, "max_slots": 1}}
    with (
        Process(tmp_path, "router", worker=[it.address for it in workers], keys=keys) as limited,
        Client(limited.address, api_key="the-metered-key") as client,
    ):
        assert len(client.embed(TEXTS, model="bert")) == len(TEXTS)
        with pytest.raises(Overloaded, match="tokens_per_minute"):
            client.embed(TEXTS, model="bert")


def test_a_corpus_outlives_a_killed_worker(router, workers, client):
    expected = client.embed(TEXTS)
    workers[0].popen.kill()
    assert np.allclose(client.embed(TEXTS), expected, atol=1e-3)
