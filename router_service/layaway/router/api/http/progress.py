"""Streams the steps of fetching a model, in a protocol's own framing."""

from collections.abc import AsyncIterator, Callable

from starlette.responses import Response, StreamingResponse

from layaway.router.api.http.errors import public_error
from layaway.shared.errors import LayawayError
from layaway.v1.router_pb2 import ModelProgress


def progress_response(
    steps: AsyncIterator[ModelProgress],
    media_type: str,
    encode: Callable[[ModelProgress], bytes],
    fail: Callable[[LayawayError], bytes],
) -> Response:
    """The status is sent first, so a failure ends the stream."""

    async def body() -> AsyncIterator[bytes]:
        try:
            async for step in steps:
                yield encode(step)
        except Exception as error:
            yield fail(public_error(error))

    return StreamingResponse(body(), headers={"x-accel-buffering": "no"}, media_type=media_type)
