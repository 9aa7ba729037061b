"""RouterService: each RPC is a method of the gateway."""

from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any

from layaway.router.requests.gateway import Gateway
from layaway.shared.runtime.auth import Caller, current_caller
from layaway.v1 import generation_pb2 as pb


class RouterServicer:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self.Generate = _for_caller(gateway.generate)
        self.GenerateOnce = _for_caller(gateway.generate_once)
        self.GenerateBatch = _for_caller(gateway.generate_batch)
        self.Tokenize = _for_caller(gateway.tokenize)
        self.Detokenize = _for_caller(gateway.detokenize)
        self.ApplyTemplate = _for_caller(gateway.apply_template)
        self.DescribeModel = _for_caller(gateway.describe_model)
        self.EvaluateLogprobs = _for_caller(gateway.evaluate_logprobs)
        self.Embed = _for_caller(self._embed)
        self.Rerank = _for_caller(self._rerank)
        self.SaveState = _for_caller(gateway.sessions.save)
        self.RestoreState = _for_caller(gateway.restore_state)
        self.ClearState = _for_caller(gateway.clear_state)
        self.Route = _for_caller(gateway.route)
        self.ListModels = _for_caller(gateway.list_models)
        self.GetStatus = _for_caller(gateway.status)
        self.Load = _for_caller(partial(gateway.operations.transition, "Load"))
        self.Activate = _for_caller(partial(gateway.operations.transition, "Activate"))
        self.Deactivate = _for_caller(partial(gateway.operations.transition, "Deactivate"))
        self.Unload = _for_caller(partial(gateway.operations.transition, "Unload"))
        self.Drain = _for_caller(gateway.operations.drain)
        self.AddModel = _for_caller(gateway.administration.add_model)
        self.UpdateModel = _for_caller(gateway.administration.update_model)
        self.RemoveModel = _for_caller(gateway.administration.remove_model)
        self.Reload = _for_caller(gateway.administration.reload)
        self.Invite = _for_caller(gateway.administration.invite)
        self.Revoke = _for_caller(gateway.administration.revoke)

    async def _embed(self, request: pb.EmbedRequest, caller: Caller) -> pb.EmbedResponse:
        response, _ = await self._gateway.corpus.embed(request, caller)
        return response

    async def _rerank(self, request: pb.RerankRequest, caller: Caller) -> pb.RerankResponse:
        response, _ = await self._gateway.corpus.rerank(request, caller)
        return response


def _for_caller(
    method: Callable[[Any, Caller], Awaitable[Any] | AsyncIterator[Any]],
) -> Callable[[Any, Any], Awaitable[Any] | AsyncIterator[Any]]:
    """The interceptor has admitted the caller, and awaits or iterates what this returns."""
    return lambda request, _: method(request, current_caller.get())
