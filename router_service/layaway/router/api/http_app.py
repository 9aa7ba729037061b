"""The router's HTTP API. Every route translates to a call of the gateway, as gRPC's do."""

from starlette.exceptions import HTTPException
from starlette.middleware.exceptions import ExceptionMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Mount, Route, Router
from starlette.types import ASGIApp

from layaway.router.api.anthropic.routes import ANTHROPIC
from layaway.router.api.console.routes import CONSOLE
from layaway.router.api.http.endpoint import Endpoint
from layaway.router.api.http.errors import BadRequest, error_response
from layaway.router.api.http.guard import Guard
from layaway.router.api.http.protocol import protocol_at
from layaway.router.api.llama_server.routes import LLAMA_SERVER
from layaway.router.api.ollama.routes import OLLAMA
from layaway.router.api.openai.routes import OPENAI
from layaway.router.api.responses.routes import RESPONSES
from layaway.router.api.systemone.routes import SYSTEMONE
from layaway.router.requests.gateway import Gateway
from layaway.shared.runtime.auth import PublicGate
from layaway.shared.settings.server import ServerSettings

PROTOCOLS = (OPENAI, RESPONSES, ANTHROPIC, OLLAMA, SYSTEMONE, LLAMA_SERVER, CONSOLE)
ROUTES = [route for protocol in PROTOCOLS for route in protocol.routes]


def routes(gateway: Gateway) -> list[BaseRoute]:
    """They take every path, and work only inside `wrap`, which admits their callers."""
    known = [
        Route(path, Endpoint(handler, protocol.encode_error, gateway), methods=[method])
        for protocol in PROTOCOLS
        for method, path, handler in protocol.routes
    ]
    router = Router(known, redirect_slashes=False)
    return [Mount("", ExceptionMiddleware(router, {HTTPException: _no_route}))]


def wrap(app: ASGIApp, gate: PublicGate, settings: ServerSettings) -> ASGIApp:
    return Guard(app, PROTOCOLS, gate, settings)


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    path = request.scope["path"]
    message = f"there is no route {path!r}; OpenAI's are under /v1, as in /v1/chat/completions"
    if error.headers:
        message = f"this route takes {error.headers['Allow']}, not {request.method}"
    refusal = BadRequest(message, status=error.status_code)
    response = error_response(refusal, protocol_at(path, PROTOCOLS).encode_error)
    response.headers.update(error.headers or {})
    return response
