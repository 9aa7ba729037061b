"""What an operator can do to the whole server: its models, its configuration and its machines.

These reach further than the operations on a worker, so they have a stricter rule: they need the
operator's key or, on a server with no keys at all, a caller on its own machine.
"""

import asyncio
import os
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine
from functools import partial
from pathlib import PurePath
from typing import Any

from layaway.router.fleet.catalog import Catalog, OnProgress
from layaway.router.fleet.overlay import AddedModel
from layaway.router.joining.membership import Membership
from layaway.shared import limits
from layaway.shared.errors import FailedPrecondition, InvalidArgument, PermissionDenied
from layaway.shared.matching import can_name_a_model, plain_name
from layaway.shared.runtime.auth import Caller
from layaway.shared.runtime.reloading import Reloaded
from layaway.shared.settings.models import default_name, split_hub_id
from layaway.v1 import router_pb2 as pb

_BUFFERED_STEPS = 16

Progress = AsyncGenerator[pb.ModelProgress, None]


class Administration:
    def __init__(
        self,
        catalog: Catalog,
        reload: Callable[[], Awaitable[Reloaded]],
        membership: Membership | None,
    ) -> None:
        self._catalog = catalog
        self._reload = reload
        self._membership = membership

    def add_model(self, request: pb.AddModelRequest, caller: Caller) -> Progress:
        """Closing it stops the download."""
        authorize("AddModel", caller)
        source = _checked_source(request.source)
        name = request.name or default_name(source)
        limits.check_size("aliases", len(request.aliases), limits.MAX_ALIASES, "entries")
        for each in (name, *request.aliases):
            limits.check_names(name=each)
            if not can_name_a_model(each):
                raise InvalidArgument(f"a model can't be named {each!r}")
        model = AddedModel(source=source, aliases=list(request.aliases))
        return _progress_of(name, partial(self._catalog.add, name, model))

    def pull_model(self, hub_id: str, caller: Caller) -> Progress:
        """Updates the model that answers to a name, or else adds it from the hub alone."""
        authorize("AddModel", caller)
        source = plain_name(hub_id)
        if name := self._catalog.settings.name_of(source):
            return self.update_model(pb.UpdateModelRequest(model=name), caller)
        if not split_hub_id(source):
            raise InvalidArgument(
                f"{hub_id[:80]!r} isn't on the hub; name a model as hf.co/OWNER/REPO[:QUANT]"
            )
        return self.add_model(pb.AddModelRequest(source=source), caller)

    def update_model(self, request: pb.UpdateModelRequest, caller: Caller) -> Progress:
        authorize("UpdateModel", caller)
        limits.check_names(model=request.model)
        name = self._catalog.name_of(request.model)
        return _progress_of(name, partial(self._catalog.update, name))

    async def remove_model(
        self, request: pb.RemoveModelRequest, caller: Caller
    ) -> pb.RemoveModelResponse:
        authorize("RemoveModel", caller)
        limits.check_names(model=request.model)
        name = self._catalog.name_of(request.model)
        return pb.RemoveModelResponse(model=name, configured=await self._catalog.remove(name))

    async def reload(self, request: pb.ReloadRequest, caller: Caller) -> pb.ReloadResponse:
        authorize("Reload", caller)
        outcome = await asyncio.shield(self._reload())
        return pb.ReloadResponse(applied=outcome.applied, need_restart=outcome.need_restart)

    async def invite(self, request: pb.InviteRequest, caller: Caller) -> pb.InviteResponse:
        authorize("Invite", caller)
        return await self._require_membership().invite(request.seconds)

    async def revoke(self, request: pb.RevokeRequest, caller: Caller) -> pb.RevokeResponse:
        authorize("Revoke", caller)
        limits.check_names(machine=request.machine)
        self._require_membership().revoke(request.machine)
        return pb.RevokeResponse()

    def machines(self) -> list[pb.MachineSummary]:
        return self._membership.summaries() if self._membership else []

    @property
    def runs_models(self) -> bool:
        return self._membership is not None

    def own_models(self) -> list[str]:
        return list(self._catalog.settings.models) if self.runs_models else []

    def _require_membership(self) -> Membership:
        if self._membership is None:
            raise FailedPrecondition(
                "this router has no models of its own; machines join `layaway serve MODEL`"
            )
        return self._membership


def is_administrator(caller: Caller) -> bool:
    # A caller with a key has a tenant, and one who is the operator for want of keys has none.
    return caller.operator and (bool(caller.tenant) or caller.local)


def authorize(action: str, caller: Caller) -> None:
    caller.require_operator(action)
    if not is_administrator(caller):
        raise PermissionDenied(
            f"this server has no --operator-key, so it takes {action} only from its own "
            "machine, and not through a proxy or from another site's page"
        )


def _checked_source(source: str) -> str:
    """Only data: a folder, a library or a backend can come from the configuration alone."""
    limits.check_size("source", len(source), limits.MAX_SOURCE_CHARACTERS, "characters")
    is_gguf = PurePath(source).is_absolute() and source.lower().endswith(".gguf")
    is_folder = os.path.isdir(source)  # noqa: PTH112 (Path's raises for a name that is too long)
    if is_folder or not source.isprintable() or not (is_gguf or split_hub_id(source)):
        raise InvalidArgument(
            f"the source {source[:200]!r} is neither a hub id, such as owner/repo:Q4_K_M, nor the "
            "absolute path of a .gguf file on the server"
        )
    return source


async def _progress_of(
    model: str, work: Callable[[OnProgress], Coroutine[Any, Any, None]]
) -> Progress:
    """A caller who reads slowly gets only the latest steps, and holds nothing up."""
    steps: deque[pb.ModelProgress] = deque(maxlen=_BUFFERED_STEPS)
    changed = asyncio.Event()

    def on_progress(step: pb.ModelProgress) -> None:
        steps.append(step)
        changed.set()

    working = asyncio.create_task(work(on_progress))
    working.add_done_callback(lambda _: changed.set())
    try:
        while steps or not working.done():
            if steps:
                yield steps.popleft()
            else:
                changed.clear()
                await changed.wait()
    finally:
        working.cancel()
    working.result()
    yield pb.ModelProgress(model=model, step="Done", done=True)
