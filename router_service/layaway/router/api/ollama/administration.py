"""POST /api/pull and DELETE /api/delete."""

import hashlib
from collections.abc import AsyncIterator
from contextlib import aclosing

from pydantic import AliasChoices, Field
from starlette.responses import Response, StreamingResponse

from layaway.router.api.http.bodies import Body
from layaway.router.api.http.errors import public_error
from layaway.router.api.http.protocol import Call, Json, json_response
from layaway.router.api.http.streams import json_line
from layaway.router.api.ollama.errors import ollama_error
from layaway.v1 import router_pb2 as pb


class OllamaModelBody(Body):
    model: str = Field(validation_alias=AliasChoices("model", "name"))
    stream: bool = True


async def pull(call: Call) -> Response:
    body = await OllamaModelBody.load(call.body)
    progress = call.gateway.administration.pull_model(body.model, call.caller)
    steps = await call.resources.enter_async_context(aclosing(progress))
    if body.stream:
        return StreamingResponse(_lines(steps), media_type="application/x-ndjson")
    async for _ in steps:
        pass
    return json_response({"status": "success"})


async def delete(call: Call) -> Response:
    body = await OllamaModelBody.load(call.body)
    request = pb.RemoveModelRequest(model=body.model)
    await call.gateway.administration.remove_model(request, call.caller)
    return Response()


async def _lines(steps: AsyncIterator[pb.ModelProgress]) -> AsyncIterator[str]:
    try:
        async for step in steps:
            yield json_line(_status(step)) + "\n"
    except Exception as error:
        yield json_line(ollama_error(public_error(error))) + "\n"


def _status(step: pb.ModelProgress) -> Json:
    if not step.total_bytes:
        return {"status": "success" if step.done else step.step}
    # Front ends draw one bar for each digest.
    digest = "sha256:" + hashlib.sha256(step.step.encode()).hexdigest()
    sizes = {"total": step.total_bytes, "completed": step.completed_bytes}
    return {"status": step.step, "digest": digest, **sizes}
