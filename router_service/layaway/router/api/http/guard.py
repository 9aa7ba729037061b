"""What every HTTP request passes through: its origin, its key, and the limit on open requests."""

import uuid
from collections.abc import Sequence
from dataclasses import replace

from starlette.datastructures import Headers, MutableHeaders
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from layaway.router.api.http.errors import error_response
from layaway.router.api.http.origins import Origins
from layaway.router.api.http.protocol import HttpProtocol, protocol_at
from layaway.shared.errors import LayawayError, Overloaded, PermissionDenied
from layaway.shared.runtime.auth import REQUEST_ID, Caller, PublicGate, current_caller
from layaway.shared.runtime.listeners import is_direct
from layaway.shared.settings.server import ServerSettings

_PROBES = {"/health", "/health/live", "/metrics"}


class Guard:
    """Refuses before any of a body is read. Routes find their caller in `current_caller`."""

    def __init__(
        self,
        app: ASGIApp,
        protocols: Sequence[HttpProtocol],
        gate: PublicGate,
        settings: ServerSettings,
    ) -> None:
        self._app = app
        self._protocols = protocols
        self._public = _PROBES.union(*(protocol.public_paths for protocol in protocols))
        self._gate = gate
        self._origins = Origins(settings)
        self._max_streams = settings.max_streams
        self._open = 0
        # Only requests from allowed origins are sent through it.
        self._cors = CORSMiddleware(
            self._answer,
            allow_origin_regex=".*",
            allow_methods=("GET", "POST", "DELETE"),
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=(REQUEST_ID, "x-layaway-worker", "retry-after"),
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers[REQUEST_ID] = current_caller.get().request_id or uuid.uuid4().hex
                headers["x-content-type-options"] = "nosniff"
            await send(message)

        current_caller.set(Caller(operator=False))
        origin = Headers(scope=scope).get("origin")
        app = self._cors if origin and self._origins.grants(origin) else self._answer
        await app(scope, receive, send_with_headers)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            app = self._admit(scope)
        except LayawayError as error:
            app = error_response(error, protocol_at(scope["path"], self._protocols).encode_error)
        await app(scope, receive, send)

    def _admit(self, scope: Scope) -> ASGIApp:
        headers = dict(Headers(scope=scope).items())
        # A server with keys needs no check of origins, because a stranger's page has no key.
        if self._gate.open:
            self._origins.check(headers)
        if scope["method"] == "OPTIONS" and "access-control-request-method" in headers:
            raise PermissionDenied("this origin isn't listed in --allow-origin")
        if scope["path"] in self._public:
            return self._app
        host, _ = scope.get("client") or ("", 0)
        local = is_direct(host, headers) and self._origins.is_own_page(headers)
        current_caller.set(replace(self._gate.admit(headers), local=local))
        if self._open >= self._max_streams:
            raise Overloaded(f"{self._max_streams} requests are open, the limit (max_streams)")
        return self._counted

    async def _counted(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._open += 1
        try:
            await self._app(scope, receive, send)
        finally:
            self._open -= 1
