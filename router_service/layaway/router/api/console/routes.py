"""The console's files, and the status that it shows."""

from starlette.responses import Response

from layaway.router.api.console.files import FILES
from layaway.router.api.http.protocol import Call, HttpProtocol, json_response
from layaway.router.api.shapes.errors import error_object
from layaway.shared.proto_json import to_plain
from layaway.v1.router_pb2 import GetStatusRequest


async def status(call: Call) -> Response:
    answer = await call.gateway.status(GetStatusRequest(), call.caller)
    return json_response(to_plain(answer), {"cache-control": "no-store"})


CONSOLE = HttpProtocol(
    [*(("GET", path, send) for path, send in FILES.items()), ("GET", "/status", status)],
    error_object,
    public_paths=list(FILES),
)
