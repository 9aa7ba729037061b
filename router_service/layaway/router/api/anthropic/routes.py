"""Anthropic's routes."""

from starlette.responses import Response
from starlette.types import ASGIApp

from layaway.router.api.anthropic.bodies import CountTokensBody, MessagesBody
from layaway.router.api.anthropic.errors import anthropic_error
from layaway.router.api.anthropic.replies import MessageEncoder
from layaway.router.api.http.generation import generate
from layaway.router.api.http.protocol import Call, HttpProtocol, json_response, worker_header
from layaway.router.api.http.streams import StreamedResponse
from layaway.shared.images import IMAGE_TOKENS
from layaway.v1 import generation_pb2 as pb


async def create(call: Call) -> ASGIApp:
    body = await MessagesBody.load(call.body)
    request, encoder = await call.convert(body.to_request), MessageEncoder(body.max_tokens)
    if body.stream:
        return StreamedResponse(call, encoder, request)
    async for _, event in generate(call, [request]):
        encoder.add(event)
    return json_response(encoder.message(), worker_header(encoder.result.worker))


async def count_tokens(call: Call) -> Response:
    body = await CountTokensBody.load(call.body)
    request = await call.convert(lambda: pb.ApplyTemplateRequest(**body.to_prompt()))
    prompt = await call.gateway.apply_template(request, call.caller)
    images = sum(len(message.images) for message in request.messages)
    return json_response({"input_tokens": len(prompt.ids) + images * IMAGE_TOKENS})


ANTHROPIC = HttpProtocol(
    routes=[("POST", "/v1/messages", create), ("POST", "/v1/messages/count_tokens", count_tokens)],
    encode_error=anthropic_error,
)
