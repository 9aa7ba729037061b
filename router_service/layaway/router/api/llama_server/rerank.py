"""POST /v1/rerank, in the shape that llama-server and vLLM share."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field
from starlette.responses import Response

from layaway.router.api.http.bodies import Count
from layaway.router.api.http.protocol import Call, Json, json_response, worker_header
from layaway.router.api.shapes.retrieval import RetrievalBody, usage
from layaway.shared import limits
from layaway.v1 import generation_pb2 as pb


def _text_of(document: Any) -> Any:
    """Cohere's and Jina's clients may send a document as an object."""
    return document.get("text", document) if isinstance(document, dict) else document


Document = Annotated[str, BeforeValidator(_text_of)]


class RerankBody(RetrievalBody):
    unsupported = {**RetrievalBody.unsupported, "max_tokens_per_doc": (), "rank_fields": ()}

    query: str
    documents: list[Document] = Field(max_length=limits.EMBED_INPUTS, fail_fast=True)
    top_n: Count = 0
    return_documents: bool = False


async def rerank(call: Call) -> Response:
    body = await RerankBody.load(call.body)
    request = pb.RerankRequest(
        **body.model_dump(include={"model", "query", "documents", "top_n", "device"}),
        truncate=body.truncates,
    )
    answer, workers = await call.gateway.corpus.rerank(request, call.caller)
    content = {
        "object": "list",
        "model": answer.model,
        "results": [_result(each, body) for each in answer.results],
        "usage": usage(answer.prompt_tokens),
    }
    return json_response(content, worker_header(*workers))


def _result(ranked: pb.RankedDocument, body: RerankBody) -> Json:
    document = {"document": {"text": body.documents[ranked.index]}} if body.return_documents else {}
    return {"index": ranked.index, "relevance_score": ranked.score, **document}
