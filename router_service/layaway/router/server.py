"""Puts a router together and runs it."""

import logging
from collections.abc import Collection, Sequence
from copy import copy
from functools import partial
from random import Random
from time import monotonic

import grpc
from starlette.routing import BaseRoute
from starlette.types import ASGIApp

from layaway.router import metrics
from layaway.router.api import http_app
from layaway.router.api.exposition import exposition, update_gauges
from layaway.router.api.grpc import RouterServicer
from layaway.router.fleet.catalog import Catalog
from layaway.router.fleet.devices import LocalDevice
from layaway.router.fleet.discovery import Resolver, system_resolver
from layaway.router.fleet.registry import Fleet
from layaway.router.fleet.scorer import LocalScorer, RemoteScorer, ScorerHandle
from layaway.router.fleet.scorer_client import ScorerClient
from layaway.router.fleet.settings_checks import check_devices_run, check_router, check_serve
from layaway.router.fleet.spawning import SpareProcess
from layaway.router.fleet.supervisor import Supervisor
from layaway.router.joining.membership import Membership
from layaway.router.joining.roster import Roster
from layaway.router.kv.prefix_index import PrefixIndex
from layaway.router.requests.administration import Administration
from layaway.router.requests.gateway import Gateway
from layaway.router.requests.interruptions import let_replies_resume
from layaway.router.requests.preloading import activate_all, load_any
from layaway.router.scheduling.policies import policy_named
from layaway.router.scheduling.scheduler import Scheduler
from layaway.shared.errors import FailedPrecondition
from layaway.shared.runtime import server
from layaway.shared.runtime.auth import Caller, PublicGate
from layaway.shared.runtime.listeners import join_address
from layaway.shared.runtime.reloading import Reloaded
from layaway.shared.runtime.service import Service
from layaway.shared.settings import Settings
from layaway.shared.settings.source import SettingsSource
from layaway.shared.state_folders import claim_state_dir
from layaway.v1 import router_pb2, router_pb2_grpc

log = logging.getLogger(__name__)

_STATE_FOLDER = "router"


def serve(
    settings: Settings,
    local: Sequence[LocalDevice] | None = None,
    on_listening: server.OnListening | None = None,
    has_a_model: bool = True,
    source: SettingsSource | None = None,
    spare: SpareProcess | None = None,
) -> None:
    """With `local` it is `layaway serve`, which runs those devices' workers and the scorer."""
    router = partial(Router, settings, local, has_a_model=has_a_model, spare=spare)
    server.run(router, settings, on_listening or partial(_say_ready, settings), source)


def _say_ready(settings: Settings, _grpc_port: int, http_port: int) -> None:
    host = "localhost" if settings.host in ("0.0.0.0", "::") else settings.host
    scheme = "https" if settings.tls_cert else "http"
    log.info("ready; the console is at %s://%s", scheme, join_address(host, http_port))


class Router(Service):
    grpc_name = router_pb2.DESCRIPTOR.services_by_name["RouterService"].full_name
    internal = False
    reloads = metrics.RELOADS
    reloadable = (
        "models",
        "rules",
        "workers",
        *("api_keys", "keys", "operator_key", "service_key", "keys_dir"),
    )

    def __init__(
        self,
        settings: Settings,
        local: Sequence[LocalDevice] | None = None,
        resolver: Resolver = system_resolver,
        has_a_model: bool = True,
        spare: SpareProcess | None = None,
    ) -> None:
        self._local = local
        folder = claim_state_dir(settings, _STATE_FOLDER) / _STATE_FOLDER if local else None
        self._roster = Roster(folder) if folder else None
        self._catalog = Catalog(settings, folder, self._check_change, self._apply)
        settings = self._catalog.settings
        self._check(settings)
        self._settings = settings
        self.why_unready = "" if has_a_model else "no model could be fetched"
        self.gate: PublicGate = PublicGate(settings)

        models = settings.models.values()
        devices = [each for each in local or () if any(m.runs_on(each.name) for m in models)]
        self._supervisor = Supervisor(settings, devices, spare)
        upstreams = () if local is None else settings.upstreams
        self._fleet = fleet = Fleet(settings, devices, self._supervisor, resolver, upstreams)
        self._scorer: ScorerHandle | None = None
        if settings.scorer:
            self._scorer = RemoteScorer(settings.scorer, settings, resolver)
        elif local is not None:
            self._scorer = LocalScorer(self._supervisor)

        random, index = Random(), PrefixIndex()
        policy = policy_named(settings.policy, random, settings.live_moves)
        self._scheduler = Scheduler(
            fleet.views, index.lookup, policy, settings.max_queue, monotonic, random
        )
        scorer = ScorerClient(self._scorer, settings.class_wait)
        self._membership = None
        if folder and self._roster:
            self._membership = Membership(fleet, self._roster, folder)
        administration = Administration(self._catalog, self._reload, self._membership)
        self.gateway = Gateway(
            settings, fleet, self._scheduler, index, scorer, self.gate, administration
        )
        fleet.subscribe(lambda worker: index.report(worker.view, worker.status.models, monotonic()))
        fleet.subscribe(self.gateway.drainer.notice)
        fleet.subscribe(lambda worker: self._scheduler.observe(worker.view))

    def register(self, server: grpc.aio.Server) -> None:
        servicer = RouterServicer(self.gateway)
        router_pb2_grpc.add_RouterServiceServicer_to_server(servicer, server)  # type: ignore[arg-type]

    def routes(self) -> Sequence[BaseRoute]:
        return http_app.routes(self.gateway)

    def wrap(self, app: ASGIApp) -> ASGIApp:
        return http_app.wrap(app, self.gate, self._settings)

    async def start(self) -> None:
        settings = self._settings
        if not (self._fleet.workers or settings.workers):
            log.warning(
                "there is no MODEL and no --worker, so no request for a reply can be served"
            )
        # Only a child costs anything to start, and not even that is put off if every request
        # will wait for it.
        asks_always = settings.policy == "laya" or any(r.request_class for r in settings.rules)
        if self._scorer and (asks_always or settings.scorer):
            self._scorer.wake()
        await self._fleet.start()
        if self._membership:
            await self._membership.start()
        if settings.preload:
            await activate_all(self.gateway.operations, self._fleet.local)
        elif self.why_unready:
            log.warning("not ready, as no model could be had; trying again until one loads")
            await load_any(self.gateway.operations, self._fleet.local, self._stay_unready)
        self.why_unready = ""

    async def reconfigure(self, settings: Settings) -> Collection[str]:
        """Remote workers keep the key that they started with, so the router goes on sending it."""
        running = self._catalog.settings
        key = running.credential if running.workers or running.scorer else None
        pinned = settings.model_copy(update={"service_key": key}) if key else settings
        await self._catalog.reconfigure(pinned)
        chosen = settings.service_key or settings.operator_key
        wanted = [chosen] if chosen else settings.user_keys
        return ["service_key"] if key and key not in wanted else []

    async def close(self) -> None:
        if self._membership:
            await self._membership.close()
        await self._fleet.close()
        if self._scorer:
            await self._scorer.close()

    async def metrics(self) -> bytes:
        update_gauges(self._fleet, self._scheduler)
        by_key = self.gateway.accounts.seen_by(Caller()) if self._settings.metrics_by_key else []
        return await exposition(self._supervisor.metrics_urls, by_key)

    def _stay_unready(self, why: str) -> None:
        self.why_unready = why

    def _check(self, settings: Settings) -> None:
        if self._local is None:
            check_router(settings)
        else:
            check_serve(settings, self._local, bool(self._roster and self._roster.machines))
        if settings.workers or settings.scorer:
            # This raises now if it isn't clear which key to show the workers.
            _ = settings.credential

    def _check_change(self, settings: Settings) -> None:
        self._check(settings)
        copy(self.gate).replace_keys(settings)  # A trial, since it may refuse them.
        if self._local is not None:
            check_devices_run(settings, self._local, [each.name for each in self._fleet.local])

    async def _apply(self, settings: Settings) -> None:
        self.gate.replace_keys(settings)
        if self._scorer and any(rule.request_class for rule in settings.rules):
            self._scorer.wake()
        served = self._fleet.settings.models if self._local else {}
        going = [name for name, model in served.items() if model != settings.models.get(name)]
        await let_replies_resume(self._scheduler, going, settings.drain_timeout)
        await self._fleet.reconfigure(settings)
        if self._membership:
            self._membership.models_changed()

    async def _reload(self) -> Reloaded:
        if self.reloader is None:
            raise FailedPrecondition("this router wasn't started from a configuration")
        return await self.reloader.reload()
