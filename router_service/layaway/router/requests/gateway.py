"""What the router offers its callers. gRPC and HTTP are both thin layers over it."""

from collections.abc import AsyncIterator
from time import monotonic
from typing import Any, cast

from layaway.router.fleet import summaries
from layaway.router.fleet.registry import Fleet
from layaway.router.fleet.scorer_client import ScorerClient
from layaway.router.kv.drain import Drainer
from layaway.router.kv.prefix_index import PrefixIndex
from layaway.router.kv.sessions import Sessions
from layaway.router.requests.accounts import Accounts
from layaway.router.requests.administration import Administration, is_administrator
from layaway.router.requests.classification import RequestClassifier
from layaway.router.requests.client_request import UnaryRequest, UploadRequest
from layaway.router.requests.corpus import CorpusCalls, estimate_tokens
from layaway.router.requests.generation import GenerationRequest
from layaway.router.requests.loop import RequestLoop
from layaway.router.requests.operations import Operations
from layaway.router.requests.replies import stream_reply
from layaway.router.scheduling.scheduler import Scheduler
from layaway.shared import limits
from layaway.shared.errors import InvalidArgument
from layaway.shared.prefix_hashes import CHARACTERS_PER_TOKEN
from layaway.shared.replies import Events, batch_of_replies, whole_reply
from layaway.shared.runtime.auth import Caller, PublicGate
from layaway.shared.settings import Settings
from layaway.v1 import generation_pb2 as pb
from layaway.v1 import router_pb2
from layaway.v1.worker_pb2 import DescribeModelRequest, DescribeModelResponse

TokenRequest = pb.TokenizeRequest | pb.DetokenizeRequest | pb.ApplyTemplateRequest


class Gateway:
    """Each method is the RPC of its name; its public attributes have the others.

    They all raise `LayawayError`, and can be cancelled.
    """

    def __init__(
        self,
        settings: Settings,
        fleet: Fleet,
        scheduler: Scheduler,
        index: PrefixIndex,
        scorer: ScorerClient,
        gate: PublicGate,
        administration: Administration,
    ) -> None:
        self._http_port = settings.http_port
        self._fleet = fleet
        self._scheduler = scheduler
        self.scorer = scorer
        self.administration = administration
        self.drainer = Drainer(fleet, scheduler, index)
        self.operations = Operations(fleet, scheduler, self.drainer)
        self.sessions = Sessions(fleet, scheduler, index, on_disk=settings.state_disk != 0)
        self._classifier = RequestClassifier(settings, fleet, scheduler, scorer)
        self.accounts = Accounts(gate, monotonic)
        self._loop = RequestLoop(
            fleet,
            scheduler,
            self._classifier,
            index,
            self.sessions,
            self.accounts,
            settings.worker_wait,
        )
        self.corpus = CorpusCalls(fleet, self._loop)

    def generate(self, request: pb.GenerateRequest, caller: Caller) -> Events:
        """Closing it cancels the reply. A route comes at once, and again if the request moves."""
        return stream_reply(self._loop, request, caller)

    async def generate_once(
        self, request: pb.GenerateRequest, caller: Caller
    ) -> pb.GenerateOnceResponse:
        return await whole_reply(self.generate(request, caller))

    async def generate_batch(
        self, request: pb.GenerateBatchRequest, caller: Caller
    ) -> pb.GenerateBatchResponse:
        return await batch_of_replies(request, lambda member: self.generate(member, caller))

    async def route(self, request: pb.GenerateRequest, caller: Caller) -> router_pb2.RouteResponse:
        dry_run = await GenerationRequest.create(request, caller)
        await self._classifier.classify(dry_run, explain=True)
        if (placement := self._scheduler.preview(dry_run)) is None:
            raise self._fleet.outage(dry_run.model)
        return router_pb2.RouteResponse(route=dry_run.route(placement))

    async def tokenize(self, request: pb.TokenizeRequest, caller: Caller) -> pb.TokenizeResponse:
        return cast(pb.TokenizeResponse, await self._look_up("Tokenize", request, caller))

    async def detokenize(
        self, request: pb.DetokenizeRequest, caller: Caller
    ) -> pb.DetokenizeResponse:
        return cast(pb.DetokenizeResponse, await self._look_up("Detokenize", request, caller))

    async def apply_template(
        self, request: pb.ApplyTemplateRequest, caller: Caller
    ) -> pb.ApplyTemplateResponse:
        limits.check_template_input(request)
        return cast(pb.ApplyTemplateResponse, await self._look_up("ApplyTemplate", request, caller))

    async def describe_model(
        self, request: DescribeModelRequest, caller: Caller
    ) -> DescribeModelResponse:
        unary = UnaryRequest("DescribeModel", request, caller, needs_slot=False)
        response: DescribeModelResponse = await self._loop.run(unary)
        return response

    async def evaluate_logprobs(
        self, request: pb.EvaluateLogprobsRequest, caller: Caller
    ) -> pb.EvaluateLogprobsResponse:
        tokens = estimate_tokens(request) + len(request.prompt) // CHARACTERS_PER_TOKEN
        needs, device = frozenset({"logprobs"}), request.device
        unary = UnaryRequest(
            "EvaluateLogprobs", request, caller, needs=needs, device=device, prompt_tokens=tokens
        )
        return cast(pb.EvaluateLogprobsResponse, await self._loop.run(unary))

    async def restore_state(
        self, parts: AsyncIterator[pb.RestoreStateRequest], caller: Caller
    ) -> pb.RestoreStateResponse:
        if (first := await anext(parts, None)) is None:
            raise InvalidArgument("the state is empty")
        return await self._loop.run(UploadRequest(first, parts, caller))

    async def clear_state(
        self, request: pb.ClearStateRequest, caller: Caller
    ) -> pb.ClearStateResponse:
        if request.session or request.prefixes or request.all:
            model = self._fleet.resolve(request.model)
            for unfinished in self.accounts.unfinished(caller):
                unfinished.clear_state(request, model)
        return await self.sessions.clear(request, caller)

    async def list_models(
        self, request: router_pb2.ListModelsRequest, caller: Caller
    ) -> router_pb2.ListModelsResponse:
        models = summaries.model_summaries(self._fleet.workers)
        unread = [model for model in models if not model.context]
        cold = await self._fleet.cold_contexts.read(model.name for model in unread)
        for model in unread:
            model.MergeFrom(router_pb2.ModelSummary(**cold.get(model.name, {})))
        return router_pb2.ListModelsResponse(models=models)

    async def status(
        self, request: router_pb2.GetStatusRequest, caller: Caller
    ) -> router_pb2.RouterStatus:
        scorer = await self.scorer.state()
        history, administration = self._loop.history, self.administration
        timelines, decisions = history.seen_by(caller, request)
        return router_pb2.RouterStatus(
            workers=map(summaries.worker_summary, self._fleet.workers),
            policy=self._scheduler.policy.name,
            in_flight=self._scheduler.in_flight,
            waiting=self._scheduler.waiting,
            decisions=decisions,
            timelines=timelines,
            keys=self.accounts.seen_by(caller),
            scorer=scorer,
            http_port=self._http_port,
            machines=administration.machines(),
            caller=router_pb2.CallerSummary(
                key=caller.key_name,
                operator=caller.operator,
                administrator=is_administrator(caller),
            ),
            traffic=history.traffic.read() if caller.operator else None,
            runs_models=administration.runs_models,
            own_models=administration.own_models(),
        )

    async def _look_up(self, rpc: str, request: TokenRequest, caller: Caller) -> Any:
        """A call that needs only the tokenizer, and so never queues."""
        unary = UnaryRequest(rpc, request, caller, needs=frozenset({"tokenizer"}), needs_slot=False)
        return await self._loop.run(unary)
