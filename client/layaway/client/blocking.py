"""The client for ordinary, blocking code."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar, Unpack, cast

import grpc

from layaway.client import requests
from layaway.client.connection import DEFAULT_RESUME_WAIT, Connection
from layaway.client.replies import OnProgress, Reply, StreamBase, batch_outcomes
from layaway.client.requests import Input, Messages, Options, Raw, Text, build_request
from layaway.client.routers import Routers, Tries
from layaway.shared.errors import LayawayError
from layaway.shared.status import status_request
from layaway.v1 import generation_pb2 as pb
from layaway.v1 import router_pb2
from layaway.v1.route_pb2 import Route
from layaway.v1.router_pb2_grpc import RouterServiceStub
from layaway.v1.worker_pb2 import DescribeModelRequest, DescribeModelResponse, ModelStatus

Response = TypeVar("Response")


class Stream(StreamBase):
    """A reply's tokens as they come. Leaving its `with` block cancels what is left."""

    def __iter__(self) -> Iterator[pb.Token]:
        while True:
            try:
                for event in self._call:
                    if (token := self._take(event)) is not None:
                        yield token
                return
            except grpc.RpcError as failure:
                if self._finished:
                    return
                time.sleep(self._wait_to_resume(failure))
            self._resume()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.cancel()


class Client:
    """One connection to a router, which threads may share. Calls raise `LayawayError`.

    `address` may list several routers. A reply whose router is lost goes on through another, or
    through the same one if it is back within `resume_wait` seconds.

    An argument left out takes its variable, such as LAYAWAY_ADDRESS or LAYAWAY_API_KEY. `tls` uses
    the system's authorities, `tls_ca` your own. `timeout` is each call's deadline, in seconds.
    """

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
        self._routers = Routers(to, grpc.secure_channel, grpc.insecure_channel)
        self._stub = RouterServiceStub(cast(grpc.Channel, self._routers))

    def generate(self, input: Input, **options: Unpack[Options]) -> Reply:
        with self.stream(input, **options) as stream:
            for _ in stream:
                pass
        return stream.reply

    def stream(self, input: Input, **options: Unpack[Options]) -> Stream:
        request = build_request(input, **options)
        return Stream(self._stub.Generate, request, Tries(self._routers, patient=True))

    def batch(
        self, inputs: Iterable[Input], **options: Unpack[Options]
    ) -> list[Reply | LayawayError]:
        """Several replies at once, in order. One that fails is returned as its error."""
        request = requests.batch_request(inputs, **options)
        return batch_outcomes(self._call(self._stub.GenerateBatch, request, patient=True))

    def route(self, input: Input, **options: Unpack[Options]) -> Route:
        """Where this would run now, and why. Nothing is generated."""
        return self._call(self._stub.Route, build_request(input, **options)).route

    def embed(
        self,
        texts: str | Sequence[Text],
        *,
        model: str = "",
        device: str = "",
        truncate: bool = False,
        dimensions: int = 0,
    ) -> list[list[float]]:
        """A vector of length 1 for each text."""
        request = requests.embed_request(texts, model, device, truncate, dimensions)
        answer = self._call(self._stub.Embed, request)
        return [list(embedding.values) for embedding in answer.embeddings]

    def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        model: str = "",
        device: str = "",
        truncate: bool = False,
        top_n: int = 0,
    ) -> list[pb.RankedDocument]:
        """The `index` and `score` of each document, best first."""
        request = requests.rerank_request(query, documents, model, device, truncate, top_n)
        answer = self._call(self._stub.Rerank, request)
        return list(answer.results)

    def evaluate_logprobs(
        self,
        text: Text | Raw,
        *,
        model: str = "",
        device: str = "",
        top_logprobs: int | None = None,
    ) -> pb.EvaluateLogprobsResponse:
        request = requests.evaluate_request(text, model, device, top_logprobs)
        return self._call(self._stub.EvaluateLogprobs, request)

    def tokenize(
        self, text: str, *, model: str = "", add_special: bool = False, parse_special: bool = False
    ) -> list[int]:
        request = pb.TokenizeRequest(
            model=model, text=text, add_special=add_special, parse_special=parse_special
        )
        return list(self._call(self._stub.Tokenize, request).ids)

    def context(self, model: str = "") -> int:
        """The longest conversation that the model takes, in tokens. It may load the model."""
        return self._call(self._stub.Tokenize, pb.TokenizeRequest(model=model)).context

    def describe(self, model: str = "") -> DescribeModelResponse:
        """The model's chat template, facts and special tokens. It may load the model."""
        return self._call(self._stub.DescribeModel, DescribeModelRequest(model=model))

    def detokenize(self, ids: Sequence[int], *, model: str = "") -> str:
        return self._call(self._stub.Detokenize, pb.DetokenizeRequest(model=model, ids=ids)).text

    def apply_template(
        self, messages: Messages, *, model: str = "", **options: Unpack[requests.TemplateOptions]
    ) -> str:
        request = requests.template_request(messages, model, **options)
        return self._call(self._stub.ApplyTemplate, request).prompt

    def save_state(self, session: str, *, model: str = "") -> bytes:
        """The state of the conversation whose requests named this session."""

        def download(request: pb.SaveStateRequest, **arguments: Any) -> bytes:
            return b"".join([chunk.data for chunk in self._stub.SaveState(request, **arguments)])

        return self._call(download, pb.SaveStateRequest(model=model, session=session))

    def restore_state(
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

        def upload(first: pb.RestoreStateRequest, **arguments: Any) -> pb.RestoreStateResponse:
            return self._stub.RestoreState(requests.restore_parts(state, first), **arguments)

        return self._call(upload, first)

    def clear_state(self, session: str | None, *, model: str = "") -> int:
        """Drops a session or, given None, all of this key's state. Returns how many it dropped."""
        return self._call(self._stub.ClearState, requests.clear_request(session, model)).cleared

    def models(self) -> list[router_pb2.ModelSummary]:
        return list(self._call(self._stub.ListModels, router_pb2.ListModelsRequest()).models)

    def status(self, *, filter: str = "", search: str = "") -> router_pb2.RouterStatus:
        """`filter`, such as "failed" or "slow_start", and `search` pick its timelines."""
        return self._call(self._stub.GetStatus, status_request(filter, search))

    def load(self, model: str = "", *, worker: str = "") -> ModelStatus:
        """This and the four below need the operator's key, if the server has keys."""
        request = router_pb2.WorkerModelRequest(model=model, worker=worker)
        return self._call(self._stub.Load, request)

    def activate(self, model: str = "", *, worker: str = "") -> ModelStatus:
        request = router_pb2.WorkerModelRequest(model=model, worker=worker)
        return self._call(self._stub.Activate, request)

    def deactivate(self, model: str = "", *, worker: str = "") -> ModelStatus:
        request = router_pb2.WorkerModelRequest(model=model, worker=worker)
        return self._call(self._stub.Deactivate, request)

    def unload(self, model: str = "", *, worker: str = "") -> ModelStatus:
        request = router_pb2.WorkerModelRequest(model=model, worker=worker)
        return self._call(self._stub.Unload, request)

    def drain(self, worker: str, *, undo: bool = False) -> int:
        """Takes a worker out of rotation. Returns how many conversations moved to others."""
        request = router_pb2.DrainRequest(worker=worker, undo=undo)
        return self._call(self._stub.Drain, request).moved_conversations

    def add_model(
        self,
        source: str,
        *,
        name: str = "",
        aliases: Sequence[str] = (),
        on_progress: OnProgress | None = None,
    ) -> str:
        """Serves a hub id, or a GGUF on the server's machine, from now on. Returns its name."""
        request = router_pb2.AddModelRequest(source=source, name=name, aliases=aliases)
        return self._follow(self._stub.AddModel, request, on_progress)

    def update_model(self, model: str, *, on_progress: OnProgress | None = None) -> str:
        """Fetches its source again, and switches over. Returns its name."""
        request = router_pb2.UpdateModelRequest(model=model)
        return self._follow(self._stub.UpdateModel, request, on_progress)

    def remove_model(self, model: str) -> router_pb2.RemoveModelResponse:
        return self._call(self._stub.RemoveModel, router_pb2.RemoveModelRequest(model=model))

    def reload(self) -> router_pb2.ReloadResponse:
        """Has the server read its configuration again."""
        return self._call(self._stub.Reload, router_pb2.ReloadRequest())

    def invite(self, seconds: int = 0) -> router_pb2.InviteResponse:
        """A token for `layaway join`. It lasts 10 minutes, unless you say otherwise."""
        return self._call(self._stub.Invite, router_pb2.InviteRequest(seconds=seconds))

    def revoke(self, machine: str) -> None:
        """Puts a joined machine out of the fleet."""
        self._call(self._stub.Revoke, router_pb2.RevokeRequest(machine=machine))

    def close(self) -> None:
        for channel in self._routers.channels:
            channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _call(
        self, method: Callable[..., Response], request: object, patient: bool = False
    ) -> Response:
        tries = Tries(self._routers, patient)
        while True:
            try:
                return method(request, **tries.begin())
            except grpc.RpcError as failure:
                time.sleep(tries.failed(failure))

    def _follow(
        self,
        method: Callable[..., Iterable[router_pb2.ModelProgress]],
        request: object,
        on_progress: OnProgress | None,
    ) -> str:
        with self._connection.errors():
            for step in method(request, **self._connection.arguments):
                if on_progress:
                    on_progress(step)
        return step.model
