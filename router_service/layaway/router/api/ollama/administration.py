"""POST /api/pull and DELETE /api/delete."""

import hashlib
from contextlib import aclosing

from starlette.responses import Response

from layaway.router.api.http.progress import progress_response
from layaway.router.api.http.protocol import Call, Json, json_response
from layaway.router.api.http.streams import NDJSON, ndjson_line
from layaway.router.api.ollama.errors import error_line
from layaway.router.api.ollama.models import OllamaModelBody
from layaway.v1 import router_pb2 as pb


class PullBody(OllamaModelBody):
    stream: bool = True


async def pull(call: Call) -> Response:
    body = await PullBody.load(call.body)
    progress = call.gateway.administration.pull_model(body.model, call.caller)
    steps = await call.resources.enter_async_context(aclosing(progress))
    if body.stream:
        return progress_response(steps, NDJSON, lambda step: ndjson_line(_status(step)), error_line)
    async for _ in steps:
        pass
    return json_response({"status": "success"})


async def delete(call: Call) -> Response:
    body = await OllamaModelBody.load(call.body)
    request = pb.RemoveModelRequest(model=body.model)
    await call.gateway.administration.remove_model(request, call.caller)
    return Response()


def _status(step: pb.ModelProgress) -> Json:
    if not step.total_bytes:
        return {"status": "success" if step.done else step.step}
    # Front ends draw one bar for each digest.
    digest = "sha256:" + hashlib.sha256(step.step.encode()).hexdigest()
    sizes = {"total": step.total_bytes, "completed": step.completed_bytes}
    return {"status": step.step, "digest": digest, **sizes}
