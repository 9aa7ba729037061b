"""The console's files and controls, and the status that it shows."""

from starlette.responses import Response

from layaway.router.api.console.controls import CONTROLS
from layaway.router.api.console.files import FILES
from layaway.router.api.http.protocol import Call, HttpProtocol, json_response
from layaway.router.api.shapes.errors import error_object
from layaway.shared.proto_json import to_plain
from layaway.shared.status import status_request


async def status(call: Call) -> Response:
    request = status_request(call.query.get("filter", ""), call.query.get("search", ""))
    answer = await call.gateway.status(request, call.caller)
    return json_response(to_plain(answer), {"cache-control": "no-store"})


CONSOLE = HttpProtocol(
    [
        ("GET", "/status", status),
        *(("GET", path, send) for path, send in FILES.items()),
        *(("POST", path, control) for path, control in CONTROLS.items()),
    ],
    error_object,
    public_paths=list(FILES),
)
