"""The adapter as a server runs it."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing
from functools import partial
from types import SimpleNamespace
from typing import NoReturn

import grpc

from layaway.shared.replies import Events, batch_of_replies, whole_reply
from layaway.shared.runtime.auth import InternalGate
from layaway.shared.runtime.interceptor import Call
from layaway.shared.runtime.service import Service
from layaway.shared.settings import Settings
from layaway.v1 import generation_pb2 as pb
from layaway.v1 import worker_pb2, worker_pb2_grpc
from layaway.worker.upstream import generation, lookups
from layaway.worker.upstream.adapter import Adapter


class AdapterService(Service):
    """It is ready even while its upstream is down, so that routers can say why."""

    grpc_name = "layaway.v1.WorkerService"

    def __init__(self, settings: Settings) -> None:
        self.gate = InternalGate(settings)
        self._adapter = Adapter(settings)
        self._following: asyncio.Task[None] | None = None

    def register(self, server: grpc.aio.Server) -> None:
        servicer = AdapterServicer(self._adapter)
        # Before each call, gRPC would go through a task for every method that is registered.
        unregistered = SimpleNamespace(
            add_generic_rpc_handlers=server.add_generic_rpc_handlers,
            add_registered_method_handlers=lambda *_: None,
        )
        worker_pb2_grpc.add_WorkerServiceServicer_to_server(servicer, unregistered)  # type: ignore[arg-type]

    def alive(self) -> bool:
        return not (self._following and self._following.done())

    async def start(self) -> None:
        await self._adapter.catalogue.check()
        self._following = asyncio.create_task(self._adapter.catalogue.follow())

    async def drain(self) -> None:
        await self._adapter.drain()

    async def close(self) -> None:
        if self._following:
            self._following.cancel()
        self._adapter.catalogue.connection.close()


class AdapterServicer:
    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        generate = partial(generation.generate, adapter)
        self.GenerateOnce = lambda request, _: whole_reply(generate(request))
        self.GenerateBatch = lambda batch, _: batch_of_replies(batch, generate)
        self.Embed = lambda request, _: lookups.embed(adapter, request)
        self.Tokenize = lambda request, _: lookups.tokenize(adapter, request)
        self.Detokenize = lambda request, _: lookups.detokenize(adapter, request)
        self.ApplyTemplate = lambda request, _: lookups.apply_template(adapter, request)
        self.DescribeModel = lambda request, _: lookups.describe(adapter, request)
        self.WatchStatus = lambda request, _: adapter.watch()

    async def Generate(self, request: pb.GenerateRequest, call: Call) -> Events:
        """A client reads no message until it has the headers, so they go while the model works."""
        async with aclosing(generation.generate(self._adapter, request)) as events:
            async for event in events:
                if event.ListFields():
                    yield event
                else:
                    await call.send_initial_metadata(())

    async def GetInfo(
        self, request: worker_pb2.GetInfoRequest, context: object
    ) -> worker_pb2.WorkerStatus:
        return self._adapter.status(request.model)

    def __getattr__(self, rpc: str) -> Callable[[object, object], NoReturn]:
        """Every other RPC concerns what the upstream keeps to itself, such as loading and state."""

        def refuse(request: object, context: object) -> NoReturn:
            raise self._adapter.catalogue.dialect.cannot(rpc)

        return refuse
