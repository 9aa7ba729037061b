"""POST /v1/embeddings."""

import base64
import struct
from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field
from pydantic_core import to_json
from starlette.responses import Response

from layaway.router.api.http.bodies import Body, Count, Inputs, split_inputs
from layaway.router.api.http.errors import BadRequest
from layaway.router.api.http.protocol import Call, worker_header
from layaway.shared.runtime.offload import extend, offload_if_large
from layaway.v1 import generation_pb2 as pb


class EmbeddingBody(Body):
    unsupported = {"embd_normalize": (2,), "truncate_prompt_tokens": (-1,)}

    model: str = ""
    input: Inputs
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[Count, Field(gt=0)] | None = None
    truncate: bool = False
    truncate_prompt_tokens: int | None = None
    """vLLM's way to ask for `truncate`."""
    device: str = ""

    def to_request(self) -> pb.EmbedRequest:
        request = pb.EmbedRequest(model=self.model, device=self.device)
        request.dimensions = self.dimensions or 0
        request.truncate = self.truncate or self.truncate_prompt_tokens is not None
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
    content = await offload_if_large(answer.ByteSize(), lambda: _response(answer, body))
    return Response(content, 200, worker_header(*workers), "application/json")


def _response(answer: pb.EmbedResponse, body: EmbeddingBody) -> bytes:
    """Each vector is encoded apart, so that other threads can run between them."""
    data = b",".join(
        to_json(
            {"object": "embedding", "index": index, "embedding": _encode(each.values, body)},
            inf_nan_mode="null",
        )
        for index, each in enumerate(answer.embeddings)
    )
    usage = {"prompt_tokens": answer.prompt_tokens, "total_tokens": answer.prompt_tokens}
    fields = (to_json(answer.model), data, to_json(usage))
    return b'{"object":"list","model":%b,"data":[%b],"usage":%b}' % fields


def _encode(values: Sequence[float], body: EmbeddingBody) -> str | list[float]:
    if body.encoding_format == "float":
        return list(values)
    return base64.b64encode(struct.pack(f"<{len(values)}f", *values)).decode()
