"""POST /api/embed, and its older form /api/embeddings."""

from time import monotonic
from typing import Annotated

from pydantic import Field
from starlette.responses import Response

from layaway.router.api.http.bodies import Body, Count, Texts
from layaway.router.api.http.errors import BadRequest
from layaway.router.api.http.protocol import Call, json_response, worker_header
from layaway.router.api.ollama.models import check_model, nanoseconds
from layaway.router.api.shapes.retrieval import vectors_response
from layaway.shared import limits
from layaway.v1 import generation_pb2 as pb


class OllamaEmbedBody(Body):
    model: str = ""
    input: str | Annotated[Texts, Field(max_length=limits.EMBED_INPUTS)] = ""
    truncate: bool = True
    dimensions: Count = 0


class OllamaEmbeddingsBody(Body):
    model: str = ""
    prompt: str = ""


async def embed(call: Call) -> Response:
    body, began = await OllamaEmbedBody.load(call.body), monotonic()
    answer, workers = await _embed(call, body)
    fields = {
        "model": body.model or answer.model,
        "total_duration": nanoseconds(monotonic() - began),
        "prompt_eval_count": answer.prompt_tokens,
    }
    return await vectors_response(answer, workers, fields, "embeddings", lambda _, row: list(row))


async def embed_one(call: Call) -> Response:
    body = await OllamaEmbeddingsBody.load(call.body)
    answer, workers = await _embed(call, OllamaEmbedBody(model=body.model, input=body.prompt))
    vector = list(answer.embeddings[0].values) if answer.embeddings else []
    return json_response({"embedding": vector}, worker_header(*workers))


async def _embed(call: Call, body: OllamaEmbedBody) -> tuple[pb.EmbedResponse, list[str]]:
    if not body.input:
        await check_model(call, body.model)
        return pb.EmbedResponse(), []
    texts = [body.input] if isinstance(body.input, str) else body.input
    if not all(texts):
        raise BadRequest(f"input[{texts.index('')}] is empty", "input")
    inputs = [pb.Input(text=text) for text in texts]
    request = pb.EmbedRequest(
        model=body.model, inputs=inputs, truncate=body.truncate, dimensions=body.dimensions
    )
    return await call.gateway.corpus.embed(request, call.caller)
