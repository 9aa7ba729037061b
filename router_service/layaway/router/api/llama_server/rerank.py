"""POST /v1/rerank, in the shape that llama-server and vLLM share."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field
from starlette.responses import Response

from layaway.router.api.http.bodies import Body, Count
from layaway.router.api.http.protocol import Call, Json, json_response, worker_header
from layaway.shared import limits
from layaway.v1 import generation_pb2 as pb


def _text_of(document: Any) -> Any:
    """Cohere's and Jina's clients may send a document as an object."""
    return document.get("text", document) if isinstance(document, dict) else document


Document = Annotated[str, BeforeValidator(_text_of)]


class RerankBody(Body):
    unsupported = {"truncate_prompt_tokens": (-1,), "max_tokens_per_doc": (), "rank_fields": ()}

    model: str = ""
    query: str
    documents: list[Document] = Field(max_length=limits.EMBED_INPUTS, fail_fast=True)
    top_n: Count = 0
    return_documents: bool = False
    truncate: bool = False
    truncate_prompt_tokens: int | None = None
    """vLLM's way to ask for `truncate`."""
    device: str = ""


async def rerank(call: Call) -> Response:
    body = await RerankBody.load(call.body)
    request = pb.RerankRequest(
        **body.model_dump(include={"model", "query", "documents", "top_n", "device"}),
        truncate=body.truncate or body.truncate_prompt_tokens is not None,
    )
    answer, workers = await call.gateway.corpus.rerank(request, call.caller)
    content = {
        "object": "list",
        "model": answer.model,
        "results": [_result(each, body) for each in answer.results],
        "usage": {"prompt_tokens": answer.prompt_tokens, "total_tokens": answer.prompt_tokens},
    }
    return json_response(content, worker_header(*workers))


def _result(ranked: pb.RankedDocument, body: RerankBody) -> Json:
    document = {"document": {"text": body.documents[ranked.index]}} if body.return_documents else {}
    return {"index": ranked.index, "relevance_score": ranked.score, **document}
