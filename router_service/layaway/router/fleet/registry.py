"""All of a router's workers, as they come and go."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from contextvars import Context
from typing import Any
from weakref import WeakKeyDictionary

from layaway.router.fleet.contexts import ColdContexts
from layaway.router.fleet.devices import LocalDevice
from layaway.router.fleet.discovery import Discovery, Resolver
from layaway.router.fleet.joined import JoinedWorker
from layaway.router.fleet.local import LocalWorker
from layaway.router.fleet.mismatches import exclude_mismatches
from layaway.router.fleet.remote import RemoteWorker
from layaway.router.fleet.supervisor import Supervisor
from layaway.router.fleet.upstream import UpstreamWorker
from layaway.router.fleet.worker import WorkerHandle
from layaway.router.scheduling.view import WorkerView
from layaway.shared.errors import NotFound, Unavailable
from layaway.shared.matching import plain_name
from layaway.shared.settings import Settings
from layaway.shared.settings.upstream import UpstreamSettings
from layaway.shared.text import join_names
from layaway.v1 import worker_pb2

log = logging.getLogger(__name__)

_FIRST_CONTACT = 2.0


class Fleet:
    def __init__(
        self,
        settings: Settings,
        devices: Sequence[LocalDevice],
        supervisor: Supervisor,
        resolver: Resolver,
        upstreams: Sequence[UpstreamSettings] = (),
    ) -> None:
        self.views: list[WorkerView] = []
        """What scheduling reads. Only the fleet changes it."""
        self.settings = settings
        """The latest. A reload, or a command that changes the models, replaces them."""
        self._supervisor = supervisor
        self._listeners: list[Callable[[WorkerHandle], None]] = []
        self._discovery = Discovery(settings.workers, resolver)
        self._discovering = asyncio.Lock()
        self._remote: dict[str, RemoteWorker] = {}
        self._joined: list[JoinedWorker] = []
        self._by_view: dict[WorkerView, WorkerHandle] = {}
        self._shapes = WeakKeyDictionary[WorkerHandle, set[tuple[str, str, bool]]]()
        self._tasks: set[asyncio.Task[None]] = set()
        self._has_models = asyncio.Event()

        # Until speeds are measured the first is tried first, and a card is the best bet.
        devices = sorted(devices, key=lambda device: device.kind != "gpu")
        self.local = [LocalWorker(device, supervisor, self, settings) for device in devices]
        self.upstreams = [UpstreamWorker(each, supervisor, self, settings) for each in upstreams]
        self.cold_contexts = ColdContexts(settings, [device.name for device in devices])

    @property
    def workers(self) -> list[WorkerHandle]:
        remote = (each for each in self._remote.values() if not each.duplicate)
        return [*self.local, *self.upstreams, *remote, *self._joined]

    def subscribe(self, listener: Callable[[WorkerHandle], None]) -> None:
        """It is told of each change to a worker. One that has left has an empty status."""
        self._listeners.append(listener)

    async def start(self) -> None:
        for worker in (*self.local, *self.upstreams):
            self._add(worker)
        for upstream in self.upstreams:
            await upstream.started()
        await self._discover()
        self.spawn(self._keep_discovering())

    async def reconfigure(self, settings: Settings) -> None:
        """Returns once the local workers have the models, and new remote ones have been tried."""
        self.settings = self._supervisor.settings = settings
        self.cold_contexts.reconfigure(settings)
        await asyncio.gather(*(worker.reconfigure(settings) for worker in self.local))
        async with self._discovering:
            self._discovery.retarget(settings.workers)
            await self._discover()

    async def close(self) -> None:
        """Returns when every child has exited."""
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        """Runs `work` apart from any caller's request, until it ends or the fleet closes."""
        task = asyncio.create_task(work, context=Context())
        self._tasks.add(task)
        task.add_done_callback(self._reap)

    def join(self, name: str) -> JoinedWorker:
        """Adds a joined machine's worker, which stays until it is dismissed."""
        self._joined.append(worker := JoinedWorker(name, self, self.settings))
        self._add(worker)
        return worker

    def handle(self, view: WorkerView) -> WorkerHandle:
        if view not in self._by_view:
            raise Unavailable(f"worker {view.name} has left")
        return self._by_view[view]

    def named(self, name: str) -> WorkerHandle:
        workers = self.workers
        for worker in workers:
            if worker.name == name:
                return worker
        names = join_names(worker.name for worker in workers) or "none"
        raise NotFound(f"there is no worker {name!r}; the workers are {names}")

    def offering(self, model: str) -> list[WorkerHandle]:
        return [worker for worker in self.workers if model in worker.view.replicas]

    def resolve(self, model: str) -> str:
        """The model that a name or alias means. A name that means none is returned as it is."""
        for name in (model, plain_name(model)):
            if any(name in view.replicas for view in self.views):
                return name
            offered = (each for worker in self.workers for each in worker.status.models)
            if aliased := next((each for each in offered if name in each.aliases), None):
                return aliased.name
        return model

    def outage(self, model: str) -> Unavailable:
        """The error for a request that no worker of the model can take now."""
        states = join_names(
            f"{worker.name} ({worker.view.unavailable})"
            for worker in self.offering(model)
            if worker.view.unavailable
        )
        return Unavailable(f"no worker for {model} is up" + (f": {states}" if states else ""))

    async def wait_for_models(self) -> None:
        if self._has_models.is_set():
            return
        if not (self.settings.workers or self.upstreams):
            raise Unavailable("this server has no model: give it a MODEL, or a --worker")
        try:
            await asyncio.wait_for(self._has_models.wait(), self.settings.worker_wait)
        except TimeoutError:
            states = join_names(
                f"{each.name} ({each.view.unavailable or 'it has no model'})"
                for each in self.workers
            )
            raise Unavailable(
                f"no worker has answered yet at {states or join_names(self.settings.workers)}"
            ) from None

    def changed(self, worker: WorkerHandle) -> None:
        if any(view.replicas for view in self._by_view):
            self._has_models.set()
        else:
            self._has_models.clear()
        self._compare_models(worker)
        for listener in self._listeners:
            listener(worker)

    def register(self, worker: WorkerHandle, status: worker_pb2.WorkerStatus) -> bool:
        assert isinstance(worker, RemoteWorker)
        if worker in self._joined:
            return True  # Its name comes from its certificate, and not from what it says.
        others = [each for each in self.workers if each is not worker]
        if any(each.link and each.status.instance == status.instance for each in others):
            return False
        worker.view.name = status.name
        for other in others:
            if other.name != status.name:
                continue
            # The name goes with the worker when it comes back at a new address.
            renamed = other if isinstance(other, RemoteWorker) and other.link is None else worker
            renamed.view.name = f"{status.name}#{renamed.address}"
        return True

    def is_last(self, worker: WorkerHandle) -> bool:
        return any(self.offering(model) == [worker] for model in worker.view.replicas)

    def _compare_models(self, worker: WorkerHandle) -> None:
        """Statuses come often and shapes seldom change, so only a change is looked into."""
        shapes = {(model, it.shape, worker.listed) for model, it in worker.view.replicas.items()}
        changed = shapes ^ self._shapes.get(worker, set())
        self._shapes[worker] = shapes
        for model in {model for model, _, _ in changed}:
            exclude_mismatches(model, self.offering(model))

    async def _keep_discovering(self) -> None:
        while True:
            await asyncio.sleep(self.settings.dns_interval)
            async with self._discovering:
                await self._discover()

    async def _discover(self) -> None:
        """One answer may both add a worker and drop the last other, so the new are met first."""
        addresses = await self._discovery.addresses()
        new = [RemoteWorker(it, self, self.settings) for it in addresses if it not in self._remote]
        for worker in new:
            self._remote[worker.address] = worker
            self._add(worker)
        with suppress(TimeoutError):
            async with asyncio.timeout(_FIRST_CONTACT):
                for worker in new:
                    await worker.tried.wait()
        for address, worker in self._remote.items():
            worker.set_listed(address in addresses)

    def _add(self, worker: WorkerHandle) -> None:
        self._by_view[worker.view] = worker
        self.views.append(worker.view)
        self.spawn(self._keep(worker))
        self.changed(worker)

    async def _keep(self, worker: WorkerHandle) -> None:
        try:
            await worker.run()
        finally:
            del self._by_view[worker.view]
            self.views.remove(worker.view)
            if isinstance(worker, JoinedWorker):
                self._joined.remove(worker)
            elif isinstance(worker, RemoteWorker):
                del self._remote[worker.address]
            worker.forget_status()

    def _reap(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("a background task failed", exc_info=error)
