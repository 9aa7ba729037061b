"""The calls that have one answer: embeddings, tokens, prompts and a model's description."""

import numpy as np

from layaway.shared import limits
from layaway.shared.images import text_bytes
from layaway.shared.prefix_hashes import CHARACTERS_PER_TOKEN
from layaway.shared.runtime.offload import offload_if_large
from layaway.v1 import generation_pb2 as pb
from layaway.v1 import worker_pb2
from layaway.worker.api import wire
from layaway.worker.api.reporting import for_any_user
from layaway.worker.upstream.adapter import Adapter
from layaway.worker.upstream.dialects.tokenizing import TokenizingDialect
from layaway.worker.upstream.generation import read_request


async def embed(adapter: Adapter, request: pb.EmbedRequest) -> pb.EmbedResponse:
    catalogue, texts = adapter.catalogue, [each.text for each in request.inputs]
    replica = catalogue.replica(request.model)
    replica.require(frozenset({"embeddings"}))
    limits.check_embed(request)
    if any(each.token_ids for each in request.inputs):
        raise catalogue.dialect.cannot("token_ids to embed")
    estimate = request.ByteSize() // CHARACTERS_PER_TOKEN
    async with adapter.admit(replica, request.device, estimate), catalogue.exchange():
        lists, tokens = await catalogue.dialect.embed(replica.model, texts, request.truncate)
        vectors = np.array(lists, np.float32)
        if vectors.ndim != 2 or len(vectors) != len(texts) or not np.isfinite(vectors).all():
            raise catalogue.connection.failure("didn't send one vector for each input")
        response = pb.EmbedResponse(model=replica.name, prompt_tokens=tokens)
    await offload_if_large(
        vectors.nbytes, lambda: wire.write_embeddings(response, vectors, request.dimensions)
    )
    return response


async def tokenize(adapter: Adapter, request: pb.TokenizeRequest) -> pb.TokenizeResponse:
    limits.check_size("text", len(request.text), limits.TOKENIZE_CHARACTERS, "characters")
    model = adapter.catalogue.replica(request.model).model
    async with adapter.catalogue.exchange():
        response = await _tokenizer(adapter).tokenize(model, request)
    response.count, response.context = len(response.ids), model.context
    return response


async def detokenize(adapter: Adapter, request: pb.DetokenizeRequest) -> pb.DetokenizeResponse:
    limits.check_size("ids", len(request.ids), limits.TOKENIZE_CHARACTERS, "entries")
    model = adapter.catalogue.replica(request.model).model
    async with adapter.catalogue.exchange():
        return pb.DetokenizeResponse(text=await _tokenizer(adapter).detokenize(model, request.ids))


async def apply_template(
    adapter: Adapter, request: pb.ApplyTemplateRequest
) -> pb.ApplyTemplateResponse:
    limits.check_size("the request", text_bytes(request), limits.TOKENIZE_CHARACTERS, "bytes")
    replica, tokenizer = adapter.catalogue.replica(request.model), _tokenizer(adapter)
    message = pb.GenerateRequest(
        messages=request.messages,
        tools=request.tools,
        reasoning_effort=request.reasoning_effort,
        template_kwargs=request.template_kwargs,
    )
    if request.HasField("continue_final_message"):
        message.continue_final_message = request.continue_final_message
    reply = await offload_if_large(message.ByteSize(), lambda: read_request(replica, message))
    opening = request.add_generation_prompt or not request.HasField("add_generation_prompt")
    async with adapter.catalogue.exchange():
        ids = await tokenizer.prompt_ids(replica.model, reply, opening)
        prompt = await tokenizer.detokenize(replica.model, ids)
        return pb.ApplyTemplateResponse(prompt=prompt, ids=ids)


async def describe(
    adapter: Adapter, request: worker_pb2.DescribeModelRequest
) -> worker_pb2.DescribeModelResponse:
    replica = adapter.catalogue.replica(request.model)
    status = for_any_user(replica.status(adapter.catalogue.dialect.name))
    return worker_pb2.DescribeModelResponse(
        status=status, chat_template=replica.model.chat_template, thinks=replica.model.thinks
    )


def _tokenizer(adapter: Adapter) -> TokenizingDialect:
    dialect = adapter.catalogue.dialect
    if not isinstance(dialect, TokenizingDialect):
        raise dialect.cannot("a call that needs a tokenizer")
    return dialect
