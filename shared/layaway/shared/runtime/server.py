"""Runs a service: gRPC with health and reflection, HTTP with /health and /metrics, and draining."""

import asyncio
import contextlib
import gc
import logging
import signal
import sys
from collections.abc import Callable
from typing import TypeAlias

import uvloop
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, disable_created_metrics
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Message, Receive, Scope, Send

from layaway.shared.runtime.certificates import Certificates
from layaway.shared.runtime.heap import return_freed_memory
from layaway.shared.runtime.interceptor import Interceptor
from layaway.shared.runtime.listeners import HttpServer, bind_grpc, is_loopback, join_address
from layaway.shared.runtime.reloading import Reloader
from layaway.shared.runtime.service import Service
from layaway.shared.runtime.systemd import notify_systemd
from layaway.shared.settings import Settings
from layaway.shared.settings.source import SettingsSource

log = logging.getLogger(__name__)

OnListening: TypeAlias = Callable[[int, int], None]
"""Takes the gRPC port and the HTTP port."""


def run(
    make_service: Callable[[], Service],
    settings: Settings,
    on_listening: OnListening | None = None,
    source: SettingsSource | None = None,
) -> None:
    """Serves until SIGTERM or SIGINT, then drains. A second signal cuts the draining short.

    With a `source`, SIGHUP reloads the settings from it.
    """

    async def main() -> None:
        server = Server(make_service(), settings, source)
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, server.reload)
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, server.stop)
        trimming = asyncio.create_task(return_freed_memory())
        await server.serve(on_listening)
        trimming.cancel()

    disable_created_metrics()  # type: ignore[no-untyped-call]
    # The event loop and the device's thread must get the GIL back promptly from a busy thread.
    sys.setswitchinterval(0.0005)
    # A full collection would stall every stream to walk the imported modules.
    gc.freeze()
    uvloop.run(main())


class Server:
    def __init__(
        self, service: Service, settings: Settings, source: SettingsSource | None = None
    ) -> None:
        self._service = service
        self._settings = settings
        self._status = "starting"
        self._stopping = asyncio.Event()
        self._shutdown: asyncio.Task[None] | None = None
        self._health = health.aio.HealthServicer()
        self._interceptor = Interceptor(service.gate, settings.max_streams, service.rpc_gates)

        certificates = Certificates(settings, service.internal)
        if source:
            service.reloader = Reloader(
                settings,
                source,
                service.reloadable,
                service.reconfigure,
                certificates,
                service.reloads,
            )

        self._grpc, self.grpc_port = bind_grpc(
            settings, [self._interceptor], service.internal, certificates.grpc_credentials()
        )
        service.register(self._grpc)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._grpc)
        names = [service.grpc_name, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, self._grpc)

        routes = [
            Route("/health", self._readiness),
            Route("/health/live", self._liveness),
            Route("/metrics", self._metrics),
            *service.routes(),
        ]
        self._app = service.wrap(Starlette(routes=routes))
        self._http = HttpServer(self._handle_http, settings, tls=certificates.http)

    def stop(self) -> None:
        if self._shutdown:
            self._shutdown.cancel()
        self._stopping.set()

    def reload(self) -> None:
        if reloader := self._service.reloader:
            reloader.asked.set()

    async def serve(self, on_listening: OnListening | None = None) -> None:
        await self._set_status("starting")
        await self._grpc.start()
        http = asyncio.create_task(self._http.serve([self._http.socket]))
        starting = asyncio.create_task(self._start(on_listening))
        try:
            await self._stopping.wait()
            if starting.done():
                starting.result()
            starting.cancel()
            self._shutdown = asyncio.create_task(self._drain(http))
            await asyncio.wait([self._shutdown])
        finally:
            await self._grpc.stop(0)
            self._http.should_exit = self._http.force_exit = True
            await http
            await self._service.close()

    async def _start(self, on_listening: OnListening | None) -> None:
        settings = self._settings
        keys = settings.user_keys or settings.operator_key
        if not (is_loopback(settings.host) or keys or self._admits_only_routers()):
            log.warning("listening on %s with no key: whoever reaches it can use it", settings.host)
        try:
            await self._service.start()
        except Exception:
            self._stopping.set()
            raise
        await self._set_status("ok")
        log.info(
            "listening: gRPC on %s, HTTP on %s",
            join_address(settings.host, self.grpc_port),
            join_address(settings.host, self._http.port),
        )
        if on_listening:
            on_listening(self.grpc_port, self._http.port)
        notify_systemd("READY=1")
        if reloader := self._service.reloader:
            await reloader.follow(settings.reload_interval)

    def _admits_only_routers(self) -> bool:
        return self._service.internal and bool(self._settings.service_key or self._settings.tls_ca)

    async def _drain(self, http: asyncio.Task[None]) -> None:
        log.info("draining")
        notify_systemd("STOPPING=1")
        await self._set_status("draining")
        await asyncio.sleep(self._settings.drain_delay)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._settings.drain_timeout):
                await self._service.drain()
                self._http.should_exit = True
                stopping_grpc = asyncio.create_task(self._grpc.stop(self._settings.drain_timeout))
                await self._interceptor.idle.wait()
                await asyncio.shield(http)
                # Give the last messages time to go out. The wait is short, because health
                # Watch streams never end.
                await asyncio.wait([stopping_grpc], timeout=2)

    async def _set_status(self, status: str) -> None:
        self._status = status
        answer = health_pb2.HealthCheckResponse
        for name in ("", self._service.grpc_name):
            await self._health.set(name, answer.SERVING if status == "ok" else answer.NOT_SERVING)

    async def _handle_http(self, scope: Scope, receive: Receive, send: Send) -> None:
        """While draining, each answer ends its connection. The client's next request then goes
        through its load balancer, and doesn't race with the closing of idle connections."""

        async def send_and_close(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), (b"connection", b"close")]
            await send(message)

        await self._app(scope, receive, send_and_close if self._status == "draining" else send)

    async def _readiness(self, request: Request) -> Response:
        reason = {"reason": why} if (why := self._service.why_unready) else {}
        return JSONResponse(
            {"status": self._status, **reason}, 200 if self._status == "ok" else 503
        )

    async def _liveness(self, request: Request) -> Response:
        alive = self._service.alive()
        return JSONResponse({"status": "ok" if alive else "stuck"}, 200 if alive else 503)

    async def _metrics(self, request: Request) -> Response:
        return Response(await self._service.metrics(), media_type=CONTENT_TYPE_PLAIN_0_0_4)
