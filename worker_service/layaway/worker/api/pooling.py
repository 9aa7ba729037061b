"""EvaluateLogprobs, Embed and Rerank: the calls that run the model and generate nothing."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import cast

import numpy as np

from layaway.shared import limits
from layaway.shared.errors import InvalidArgument, TooLong
from layaway.shared.ranking import best_first
from layaway.shared.runtime.offload import offload, offload_if_large
from layaway.v1 import generation_pb2 as pb
from layaway.worker.api import wire
from layaway.worker.backends.base import Capability, Rows, Vocabulary
from layaway.worker.backends.pooling import PairVocabulary, PooledInput
from layaway.worker.engine.engine import LlmEngine
from layaway.worker.engine.pooling import EmbeddingJob, LogprobsJob, PoolingJob, packed
from layaway.worker.reply.reply import TokenLogprob
from layaway.worker.residency.model import TextProcessor
from layaway.worker.sampling.logprobs import Logprob
from layaway.worker.sampling.params import TOP_LOGPROBS
from layaway.worker.tokens import check_token
from layaway.worker.worker import Worker


async def evaluate_logprobs(
    worker: Worker, request: pb.EvaluateLogprobsRequest
) -> pb.EvaluateLogprobsResponse:
    model = worker.model(request.model)
    with worker.admit(model, request.device) as active:
        await worker.require(model, Capability.LOGPROBS)
        async with worker.residency.engine(model, request.activate) as (engine, processor):
            ids = await offload(partial(_scored_tokens, processor, engine.facts.context, request))
            job = LogprobsJob(ids, request.top_logprobs)
            if len(ids) > 1:
                await worker.run(active, engine, job)
    values = [each.value for each in job.logprobs]
    total = math.fsum(values)
    surprise = -total / max(len(values), 1)
    perplexity = math.inf if surprise > 700 else math.exp(surprise)
    response = pb.EvaluateLogprobsResponse(
        model=model.name, ids=ids, logprobs=values, total=total, perplexity=perplexity
    )
    if request.HasField("top_logprobs"):
        entries = [Logprob(ids[0], 0), *job.logprobs]
        spelt = (wire.write_logprob(TokenLogprob.of(x, processor.vocabulary)) for x in entries)
        await offload(lambda: response.tokens.extend(spelt))
    return response


async def embed(worker: Worker, request: pb.EmbedRequest) -> pb.EmbedResponse:
    model = worker.model(request.model)
    limits.check_embed(request)

    def read(vocabulary: Vocabulary, context: int, index: int) -> PooledInput:
        return PooledInput(_tokens(vocabulary, context, request.inputs[index], request.truncate))

    rows, tokens = await _pool(worker, request, Capability.EMBEDDINGS, len(request.inputs), read)
    response = pb.EmbedResponse(model=model.name, prompt_tokens=tokens)
    await offload_if_large(
        rows.nbytes, lambda: wire.write_embeddings(response, rows, request.dimensions)
    )
    return response


async def rerank(worker: Worker, request: pb.RerankRequest) -> pb.RerankResponse:
    model = worker.model(request.model)
    limits.check_rerank(request)

    def read(vocabulary: Vocabulary, context: int, index: int) -> PooledInput:
        pair = cast(PairVocabulary, vocabulary).tokenize_pair(
            request.query, request.documents[index]
        )
        room = context - len(pair.opening) - len(pair.closing)
        if room <= 0:
            raise InvalidArgument(f"the query leaves no room in the context of {context} tokens")
        if len(pair.document) > room and not request.truncate:
            raise TooLong(sum(map(len, pair)), context)
        return PooledInput(pair.opening + pair.document[:room] + pair.closing, len(pair.opening))

    rows, tokens = await _pool(worker, request, Capability.RERANKING, len(request.documents), read)
    scores = enumerate(rows[:, 0].tolist())
    results = (pb.RankedDocument(index=index, score=score) for index, score in scores)
    return pb.RerankResponse(
        model=model.name, prompt_tokens=tokens, results=best_first(results, request.top_n)
    )


async def _pool(
    worker: Worker,
    request: pb.EmbedRequest | pb.RerankRequest,
    need: Capability,
    count: int,
    read: Callable[[Vocabulary, int, int], PooledInput],
) -> tuple[Rows, int]:
    """A row for each input, and their tokens in all. Every input is checked before any is run."""
    model = worker.model(request.model)
    with worker.admit(model, request.device) as active:
        await worker.require(model, need)
        async with worker.residency.engine(model, request.activate) as (engine, processor):
            reader = partial(read, processor.vocabulary, engine.facts.context)
            jobs = await offload(lambda: _jobs(engine, _read_all(reader, count)))
            for job in jobs:
                await worker.run(active, engine, job)
    return np.concatenate([job.pooled for job in jobs]), sum(len(job.tokens) for job in jobs)


def _read_all(read: Callable[[int], PooledInput], count: int) -> Iterator[PooledInput]:
    for index in range(count):
        try:
            yield read(index)
        except TooLong as error:
            raise TooLong(error.tokens, error.context, index=index) from None


def _jobs(engine: LlmEngine, inputs: Iterable[PooledInput]) -> list[PoolingJob | EmbeddingJob]:
    if engine.geometry.pools:
        return [*packed(inputs, engine.geometry)]
    return [EmbeddingJob(each.tokens, engine.facts.pooling) for each in inputs]


def _scored_tokens(
    processor: TextProcessor, context: int, request: pb.EvaluateLogprobsRequest
) -> list[int]:
    limits.check_size("top_logprobs", request.top_logprobs, TOP_LOGPROBS, "alternatives")
    given = pb.Input(text=request.text, token_ids=request.token_ids)
    if request.prompt:
        if given.ByteSize():
            raise InvalidArgument("set exactly one of text, prompt and token_ids")
        given.token_ids.extend(processor.replies.tokenize_prompt(request.prompt, context))
    ids = _tokens(processor.vocabulary, context, given)
    if request.HasField("top_logprobs"):
        entries = len(ids) * (1 + request.top_logprobs)
        limits.check_size("the response", entries, limits.PROMPT_LOGPROBS, "log probabilities")
    elif len(ids) < 2:
        raise InvalidArgument("log probabilities need at least 2 tokens, and there is 1")
    return ids


def _tokens(
    vocabulary: Vocabulary, context: int, given: pb.Input, truncate: bool = False
) -> list[int]:
    text = given.text
    if bool(text) == bool(given.token_ids):
        raise InvalidArgument("set exactly one of text and token_ids")
    limits.check_size("text", len(text), limits.TOKENIZE_CHARACTERS, "characters")
    ids = vocabulary.tokenize(text, add_special=True) if text else given.token_ids
    if not ids:
        raise InvalidArgument("the text has no tokens")
    if truncate and len(ids) > context:
        # An encoder was trained with a closing token, so that stays.
        closing = vocabulary.tokenize("", add_special=True)[vocabulary.adds_bos :] if text else []
        ids = [*ids[: context - len(closing)], *closing]
    if len(ids) > context:
        raise TooLong(len(ids), context)
    check_token(max(ids), vocabulary.size)
    return list(ids)
