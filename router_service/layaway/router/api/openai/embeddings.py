"""POST /v1/embeddings."""

import base64
import struct
from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field
from starlette.responses import Response

from layaway.router.api.http.bodies import Count, Inputs, split_inputs
from layaway.router.api.http.errors import BadRequest
from layaway.router.api.http.protocol import Call, Json
from layaway.router.api.shapes.retrieval import RetrievalBody, usage, vectors_response
from layaway.shared.runtime.offload import extend
from layaway.v1 import generation_pb2 as pb


class EmbeddingBody(RetrievalBody):
    unsupported = {**RetrievalBody.unsupported, "embd_normalize": (2,)}

    input: Inputs
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[Count, Field(gt=0)] | None = None

    def to_request(self) -> pb.EmbedRequest:
        request = pb.EmbedRequest(model=self.model, device=self.device)
        request.dimensions = self.dimensions or 0
        request.truncate = self.truncates
        for each in split_inputs(self.input, "input"):
            if isinstance(each, str):
                request.inputs.add(text=each)
            else:
                extend(request.inputs.add().token_ids, each)
        return request


async def create(call: Call) -> Response:
    body = await EmbeddingBody.load(call.body)
    request = await call.convert(body.to_request)
    answer, workers = await call.gateway.corpus.embed(request, call.caller)

    width = len(answer.embeddings[0].values)
    if body.dimensions not in (None, width):
        message = f"dimensions is {body.dimensions}, but this model's vectors have {width}"
        raise BadRequest(message, "dimensions")

    def entry(index: int, values: Sequence[float]) -> Json:
        return {"object": "embedding", "index": index, "embedding": _encode(values, body)}

    fields = {"object": "list", "model": answer.model, "usage": usage(answer.prompt_tokens)}
    return await vectors_response(answer, workers, fields, "data", entry)


def _encode(values: Sequence[float], body: EmbeddingBody) -> str | list[float]:
    if body.encoding_format == "float":
        return list(values)
    return base64.b64encode(struct.pack(f"<{len(values)}f", *values)).decode()
