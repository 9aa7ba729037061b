"""`layaway.v1.WorkerService`."""

from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any

from layaway.shared.replies import batch_of_replies, whole_reply
from layaway.shared.settings.server import ServerSettings
from layaway.v1 import worker_pb2
from layaway.v1.worker_pb2 import ModelRequest, ModelStatus, WorkerStatus
from layaway.worker.api import generation, pausing, peers, pooling, state, tokenization
from layaway.worker.api.reporting import for_any_user
from layaway.worker.api.status import StatusReporter
from layaway.worker.residency.model import ResidencyState
from layaway.worker.worker import Worker

_Answer = Awaitable[Any] | AsyncIterator[Any]


class WorkerServicer:
    def __init__(self, worker: Worker, reporter: StatusReporter, settings: ServerSettings) -> None:
        self._worker = worker
        self._reporter = reporter
        generate = partial(generation.generate, worker)
        self.Generate = self._rpc(generation.generate)
        self.GenerateOnce = lambda request, _: whole_reply(generate(request))
        self.GenerateBatch = lambda batch, _: batch_of_replies(batch, generate)
        self.PauseReply = self._rpc(pausing.pause_reply)
        self.SnapshotReply = self._rpc(pausing.snapshot_reply)
        self.Tokenize = self._rpc(tokenization.tokenize)
        self.Detokenize = self._rpc(tokenization.detokenize)
        self.ApplyTemplate = self._rpc(tokenization.apply_template)
        self.EvaluateLogprobs = self._rpc(pooling.evaluate_logprobs)
        self.Embed = self._rpc(pooling.embed)
        self.Rerank = self._rpc(pooling.rerank)
        self.SaveState = self._rpc(state.save_state)
        self.RestoreState = self._rpc(state.restore_state)
        self.ClearState = self._rpc(state.clear_state)
        self.OfferState = self._rpc(peers.offer_state)
        self.PullState = lambda request, _: peers.pull_state(worker, settings, request)
        self.FetchState = lambda _, call: peers.fetch_state(
            worker, dict(call.invocation_metadata())
        )

    async def Load(self, request: ModelRequest, context: object) -> ModelStatus:
        model = self._worker.model(request.model)
        await self._worker.residency.load(model)
        return self._reporter.model_status(model)

    async def Activate(self, request: ModelRequest, context: object) -> ModelStatus:
        model = self._worker.model(request.model)
        await self._worker.residency.activate(model)
        return self._reporter.model_status(model)

    async def Deactivate(self, request: ModelRequest, context: object) -> ModelStatus:
        model = self._worker.model(request.model)
        await self._worker.residency.step_down(model, ResidencyState.WARM)
        return self._reporter.model_status(model)

    async def Unload(self, request: ModelRequest, context: object) -> ModelStatus:
        model = self._worker.model(request.model)
        await self._worker.residency.step_down(model, ResidencyState.COLD)
        return self._reporter.model_status(model)

    async def GetInfo(self, request: worker_pb2.GetInfoRequest, context: object) -> WorkerStatus:
        worker = self._worker
        models = [worker.model(request.model)] if request.model else worker.models.values()
        return self._reporter.worker_status(models)

    async def DescribeModel(
        self, request: worker_pb2.DescribeModelRequest, context: object
    ) -> worker_pb2.DescribeModelResponse:
        model = self._worker.model(request.model)
        description = await tokenization.describe(self._worker, model, request.load)
        description.status.CopyFrom(for_any_user(self._reporter.model_status(model)))
        return description

    def WatchStatus(
        self, request: worker_pb2.WatchStatusRequest, context: object
    ) -> AsyncIterator[WorkerStatus]:
        return self._reporter.watch()

    def _rpc(self, handler: Callable[[Worker, Any], _Answer]) -> Callable[[Any, object], _Answer]:
        """The interceptor awaits or iterates what the handler returns."""
        return lambda request, _: handler(self._worker, request)
