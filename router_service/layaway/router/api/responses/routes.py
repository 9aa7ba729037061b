"""POST /v1/responses."""

from starlette.types import ASGIApp

from layaway.router.api.http.generation import generate
from layaway.router.api.http.protocol import Call, HttpProtocol, json_response, worker_header
from layaway.router.api.http.streams import StreamedResponse
from layaway.router.api.responses.request import ResponsesBody
from layaway.router.api.responses.response import ResponseBuilder, ResponseEncoder
from layaway.router.api.shapes.errors import error_object


async def create(call: Call) -> ASGIApp:
    body = await ResponsesBody.load(call.body)
    request = await call.convert(body.to_generate_request)
    if body.stream:
        return StreamedResponse(call, ResponseEncoder(body), request)
    response = ResponseBuilder(body)
    async for _, event in generate(call, [request]):
        response.add(event)
    return json_response(response.to_json(), worker_header(response.route.worker))


RESPONSES = HttpProtocol(routes=[("POST", "/v1/responses", create)], encode_error=error_object)
