"""POST /v1/embeddings."""

import base64
import struct
from collections.abc import Sequence
from typing import Literal

from starlette.responses import Response

from layaway.router.api.http.bodies import Body, Inputs, split_inputs
from layaway.router.api.http.errors import BadRequest
from layaway.router.api.http.protocol import Call, json_response, worker_header
from layaway.shared.runtime.offload import extend
from layaway.v1 import generation_pb2 as pb


class EmbeddingBody(Body):
    unsupported = {"embd_normalize": (2,), "truncate_prompt_tokens": ()}

    model: str = ""
    input: Inputs
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    device: str = ""

    def to_request(self) -> pb.EmbedRequest:
        request = pb.EmbedRequest(model=self.model, device=self.device)
        for each in split_inputs(self.input, "input"):
            if isinstance(each, str):
                request.inputs.add(text=each)
            else:
                extend(request.inputs.add().token_ids, each)
        return request


async def create(call: Call) -> Response:
    body = await EmbeddingBody.load(call.body)
    request = await call.convert(body.to_request)
    answer, worker = await call.gateway.embed(request, call.caller)

    width = len(answer.embeddings[0].values)
    if body.dimensions not in (None, width):
        message = f"dimensions is {body.dimensions}, but this model's vectors have {width}"
        raise BadRequest(message, "dimensions")
    data = [
        {"object": "embedding", "index": index, "embedding": _encode(each.values, body)}
        for index, each in enumerate(answer.embeddings)
    ]
    usage = {"prompt_tokens": answer.prompt_tokens, "total_tokens": answer.prompt_tokens}
    content = {"object": "list", "model": answer.model, "data": data, "usage": usage}
    return json_response(content, worker_header(worker))


def _encode(values: Sequence[float], body: EmbeddingBody) -> str | list[float]:
    if body.encoding_format == "float":
        return list(values)
    return base64.b64encode(struct.pack(f"<{len(values)}f", *values)).decode()
