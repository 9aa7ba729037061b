"""The client for asyncio. It has the methods of `Client`, and a test keeps the two alike."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack, cast

import grpc

from layaway.client import requests
from layaway.client.connection import DEFAULT_RESUME_WAIT, Connection
from layaway.client.replies import OnProgress, Reply, StreamBase, batch_outcomes
from layaway.client.requests import Input, Messages, Options, Raw, Text, build_request
from layaway.client.routers import Routers, Tries
from layaway.shared.errors import LayawayError
from layaway.shared.runtime.channels import write_all
from layaway.shared.status import status_request
from layaway.v1 import generation_pb2 as pb
from layaway.v1 import router_pb2
from layaway.v1.route_pb2 import Route
from layaway.v1.router_pb2_grpc import RouterServiceStub
from layaway.v1.worker_pb2 import DescribeModelRequest, DescribeModelResponse, ModelStatus

if TYPE_CHECKING:
    from layaway.v1.router_pb2_grpc import RouterServiceAsyncStub

Response = TypeVar("Response")


class AsyncStream(StreamBase):
    """A reply's tokens as they come. Leaving its `async with` block cancels what is left."""

    async def __aiter__(self) -> AsyncIterator[pb.Token]:
        while True:
            try:
                async for event in self._call:
                    if (token := self._take(event)) is not None:
                        yield token
                return
            except grpc.RpcError as failure:
                if self._finished:
                    return
                await asyncio.sleep(self._wait_to_resume(failure))
            self._resume()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.cancel()


class AsyncClient:
    """Takes the arguments of `Client`. Make it inside the event loop that will use it."""

    def __init__(
        self,
        address: str | Sequence[str] | None = None,
        *,
        api_key: str | None = None,
        tls: bool | None = None,
        tls_ca: str | Path | None = None,
        tls_server_name: str | None = None,
        timeout: float | None = None,
        resume_wait: float = DEFAULT_RESUME_WAIT,
    ) -> None:
        to = Connection(address, api_key, tls, tls_ca, tls_server_name, timeout, resume_wait)
        self._connection = to
        self._routers = Routers(to, grpc.aio.secure_channel, grpc.aio.insecure_channel)
        self._stub: RouterServiceAsyncStub = RouterServiceStub(
            cast(grpc.aio.Channel, self._routers)
        )

    async def generate(self, input: Input, **options: Unpack[Options]) -> Reply:
        async with self.stream(input, **options) as stream:
            async for _ in stream:
                pass
        return stream.reply

    def stream(self, input: Input, **options: Unpack[Options]) -> AsyncStream:
        request = build_request(input, **options)
        return AsyncStream(self._stub.Generate, request, Tries(self._routers, patient=True))

    async def batch(
        self, inputs: Iterable[Input], **options: Unpack[Options]
    ) -> list[Reply | LayawayError]:
        request = requests.batch_request(inputs, **options)
        return batch_outcomes(await self._call(self._stub.GenerateBatch, request, patient=True))

    async def route(self, input: Input, **options: Unpack[Options]) -> Route:
        return (await self._call(self._stub.Route, build_request(input, **options))).route

    async def embed(
        self,
        texts: str | Sequence[Text],
        *,
        model: str = "",
        device: str = "",
        truncate: bool = False,
        dimensions: int = 0,
    ) -> list[list[float]]:
        request = requests.embed_request(texts, model, device, truncate, dimensions)
        answer = await self._call(self._stub.Embed, request)
        return [list(embedding.values) for embedding in answer.embeddings]

    async def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        model: str = "",
        device: str = "",
        truncate: bool = False,
        top_n: int = 0,
    ) -> list[pb.RankedDocument]:
        request = requests.rerank_request(query, documents, model, device, truncate, top_n)
        answer = await self._call(self._stub.Rerank, request)
        return list(answer.results)

    async def evaluate_logprobs(
        self,
        text: Text | Raw,
        *,
        model: str = "",
        device: str = "",
        top_logprobs: int | None = None,
    ) -> pb.EvaluateLogprobsResponse:
        request = requests.evaluate_request(text, model, device, top_logprobs)
        return await self._call(self._stub.EvaluateLogprobs, request)

    async def tokenize(
        self, text: str, *, model: str = "", add_special: bool = False, parse_special: bool = False
    ) -> list[int]:
        request = pb.TokenizeRequest(
            model=model, text=text, add_special=add_special, parse_special=parse_special
        )
        return list((await self._call(self._stub.Tokenize, request)).ids)

    async def context(self, model: str = "") -> int:
        """The longest conversation that the model takes, in tokens. It may load the model."""
        return (await self._call(self._stub.Tokenize, pb.TokenizeRequest(model=model))).context

    async def describe(self, model: str = "") -> DescribeModelResponse:
        return await self._call(self._stub.DescribeModel, DescribeModelRequest(model=model))

    async def detokenize(self, ids: Sequence[int], *, model: str = "") -> str:
        return (
            await self._call(self._stub.Detokenize, pb.DetokenizeRequest(model=model, ids=ids))
        ).text

    async def apply_template(
        self, messages: Messages, *, model: str = "", **options: Unpack[requests.TemplateOptions]
    ) -> str:
        request = requests.template_request(messages, model, **options)
        return (await self._call(self._stub.ApplyTemplate, request)).prompt

    async def save_state(self, session: str, *, model: str = "") -> bytes:
        async def download(request: pb.SaveStateRequest, **arguments: Any) -> bytes:
            return b"".join(
                [chunk.data async for chunk in self._stub.SaveState(request, **arguments)]
            )

        return await self._call(download, pb.SaveStateRequest(model=model, session=session))

    async def restore_state(
        self,
        state: bytes,
        session: str = "",
        *,
        model: str = "",
        device: str = "",
        cache_salt: str = "",
    ) -> pb.RestoreStateResponse:
        first = pb.RestoreStateRequest(
            model=model, session=session, device=device, cache_salt=cache_salt
        )

        async def stream(
            parts: Iterable[pb.RestoreStateRequest],
        ) -> AsyncIterator[pb.RestoreStateRequest]:
            for part in parts:
                yield part

        async def upload(
            first: pb.RestoreStateRequest, **arguments: Any
        ) -> pb.RestoreStateResponse:
            parts = stream(requests.restore_parts(state, first))
            call = self._stub.RestoreState(None, **arguments)
            try:
                await write_all(call, parts)
                return await call
            finally:
                call.cancel()

        return await self._call(upload, first)

    async def clear_state(self, session: str | None, *, model: str = "") -> int:
        return (
            await self._call(self._stub.ClearState, requests.clear_request(session, model))
        ).cleared

    async def models(self) -> list[router_pb2.ModelSummary]:
        return list(
            (await self._call(self._stub.ListModels, router_pb2.ListModelsRequest())).models
        )

    async def status(self, *, filter: str = "", search: str = "") -> router_pb2.RouterStatus:
        return await self._call(self._stub.GetStatus, status_request(filter, search))

    async def load(self, model: str = "", *, worker: str = "") -> ModelStatus:
        request = router_pb2.WorkerModelRequest(model=model, worker=worker)
        return await self._call(self._stub.Load, request)

    async def activate(self, model: str = "", *, worker: str = "") -> ModelStatus:
        request = router_pb2.WorkerModelRequest(model=model, worker=worker)
        return await self._call(self._stub.Activate, request)

    async def deactivate(self, model: str = "", *, worker: str = "") -> ModelStatus:
        request = router_pb2.WorkerModelRequest(model=model, worker=worker)
        return await self._call(self._stub.Deactivate, request)

    async def unload(self, model: str = "", *, worker: str = "") -> ModelStatus:
        request = router_pb2.WorkerModelRequest(model=model, worker=worker)
        return await self._call(self._stub.Unload, request)

    async def drain(self, worker: str, *, undo: bool = False) -> int:
        request = router_pb2.DrainRequest(worker=worker, undo=undo)
        return (await self._call(self._stub.Drain, request)).moved_conversations

    async def add_model(
        self,
        source: str,
        *,
        name: str = "",
        aliases: Sequence[str] = (),
        on_progress: OnProgress | None = None,
    ) -> str:
        request = router_pb2.AddModelRequest(source=source, name=name, aliases=aliases)
        return await self._follow(self._stub.AddModel, request, on_progress)

    async def update_model(self, model: str, *, on_progress: OnProgress | None = None) -> str:
        request = router_pb2.UpdateModelRequest(model=model)
        return await self._follow(self._stub.UpdateModel, request, on_progress)

    async def remove_model(self, model: str) -> router_pb2.RemoveModelResponse:
        return await self._call(self._stub.RemoveModel, router_pb2.RemoveModelRequest(model=model))

    async def reload(self) -> router_pb2.ReloadResponse:
        return await self._call(self._stub.Reload, router_pb2.ReloadRequest())

    async def invite(self, seconds: int = 0) -> router_pb2.InviteResponse:
        return await self._call(self._stub.Invite, router_pb2.InviteRequest(seconds=seconds))

    async def revoke(self, machine: str) -> None:
        await self._call(self._stub.Revoke, router_pb2.RevokeRequest(machine=machine))

    async def close(self) -> None:
        for channel in self._routers.channels:
            await channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _call(
        self, method: Callable[..., Awaitable[Response]], request: object, patient: bool = False
    ) -> Response:
        tries = Tries(self._routers, patient)
        while True:
            try:
                return await method(request, **tries.begin())
            except grpc.RpcError as failure:
                await asyncio.sleep(tries.failed(failure))

    async def _follow(
        self,
        method: Callable[..., AsyncIterable[router_pb2.ModelProgress]],
        request: object,
        on_progress: OnProgress | None,
    ) -> str:
        with self._connection.errors():
            async for step in method(request, **self._connection.arguments):
                if on_progress:
                    on_progress(step)
        return step.model
