"""The scorer's server. It is ready as soon as its first tier is; Laya loads in the background."""

from functools import partial

import grpc

from layaway.scorer.cascade import Cascade
from layaway.scorer.first_tier import FirstTier
from layaway.scorer.loading import OFF, load_laya
from layaway.scorer.runner import LayaRunner
from layaway.scorer.servicer import ScorerServicer
from layaway.shared.runtime.auth import InternalGate
from layaway.shared.runtime.server import OnListening, run
from layaway.shared.runtime.service import Service
from layaway.shared.settings import Settings
from layaway.shared.settings.source import SettingsSource
from layaway.v1 import scorer_pb2, scorer_pb2_grpc


def serve(
    settings: Settings,
    on_listening: OnListening | None = None,
    source: SettingsSource | None = None,
    *,
    on_demand: bool = False,
) -> None:
    """With `on_demand`, Laya isn't downloaded or loaded until it can change an answer."""
    run(partial(ScorerService, settings, on_demand), settings, on_listening, source)


class ScorerService(Service):
    grpc_name = scorer_pb2.DESCRIPTOR.services_by_name["ScorerService"].full_name

    def __init__(self, settings: Settings, on_demand: bool) -> None:
        self.gate = InternalGate(settings)
        first_tier = FirstTier(settings)
        self._runner = LayaRunner(None if settings.laya == OFF else partial(load_laya, settings))
        self._servicer = ScorerServicer(Cascade(first_tier, self._runner), self._runner)
        always_needed = settings.policy == "laya" or first_tier.classifier is None
        self._loads_at_start = always_needed or not on_demand

    def register(self, server: grpc.aio.Server) -> None:
        scorer_pb2_grpc.add_ScorerServiceServicer_to_server(self._servicer, server)

    async def start(self) -> None:
        if self._loads_at_start:
            self._runner.start()

    async def close(self) -> None:
        await self._runner.close()
