"""The operator's controls. Each is the RPC of its name, with JSON for its messages."""

from contextlib import aclosing
from functools import partial

from pydantic import Field
from starlette.responses import Response
from starlette.types import ASGIApp

from layaway.router.api.http.bodies import Body, Count
from layaway.router.api.http.progress import progress_response
from layaway.router.api.http.protocol import Call, Handler, json_response
from layaway.router.api.http.streams import SSE, SSE_DONE, sse_event
from layaway.router.api.shapes.errors import error_object
from layaway.router.requests.administration import authorize
from layaway.router.requests.operations import Transition
from layaway.shared import limits
from layaway.shared.proto_json import to_plain
from layaway.v1 import router_pb2 as pb


class WorkerBody(Body):
    worker: str = Field(min_length=1, max_length=limits.NAME_CHARACTERS)


class DrainBody(WorkerBody):
    undo: bool = False


class ServedModelBody(Body):
    model: str = Field(min_length=1, max_length=limits.NAME_CHARACTERS)


class ReplicaBody(WorkerBody, ServedModelBody):
    pass


class NewModelBody(Body):
    source: str
    name: str = ""


class InviteBody(Body):
    seconds: Count = 0


class RevokeBody(Body):
    machine: str


async def transition(rpc: Transition, call: Call) -> Response:
    request = pb.WorkerModelRequest(**dict(await ReplicaBody.load(call.body)))
    status = await call.gateway.operations.transition(rpc, request, call.caller)
    return json_response(to_plain(status))


async def drain(call: Call) -> Response:
    request = pb.DrainRequest(**dict(await DrainBody.load(call.body)))
    return json_response(to_plain(await call.gateway.operations.drain(request, call.caller)))


async def add_model(call: Call) -> Response:
    request = pb.AddModelRequest(**dict(await NewModelBody.load(call.body)))
    progress = call.gateway.administration.add_model(request, call.caller)
    steps = await call.resources.enter_async_context(aclosing(progress))
    return progress_response(steps, SSE, _event, lambda error: sse_event(error_object(error)))


async def remove_model(call: Call) -> Response:
    request = pb.RemoveModelRequest(**dict(await ServedModelBody.load(call.body)))
    removed = await call.gateway.administration.remove_model(request, call.caller)
    return json_response(to_plain(removed))


async def invite(call: Call) -> Response:
    request = pb.InviteRequest(**dict(await InviteBody.load(call.body)))
    return json_response(to_plain(await call.gateway.administration.invite(request, call.caller)))


async def revoke(call: Call) -> Response:
    request = pb.RevokeRequest(**dict(await RevokeBody.load(call.body)))
    return json_response(to_plain(await call.gateway.administration.revoke(request, call.caller)))


def _event(step: pb.ModelProgress) -> bytes:
    return sse_event(to_plain(step)) + (SSE_DONE if step.done else b"")


async def _authorized(rpc: str, handler: Handler, call: Call) -> ASGIApp:
    """Any page can post to a route, so even a drain has the rule for changing a server."""
    authorize(rpc, call.caller)
    return await handler(call)


_HANDLERS: dict[str, Handler] = {
    "Activate": partial(transition, "Activate"),
    "Unload": partial(transition, "Unload"),
    "Drain": drain,
    "AddModel": add_model,
    "RemoveModel": remove_model,
    "Invite": invite,
    "Revoke": revoke,
}
CONTROLS: dict[str, Handler] = {
    f"/console/{rpc}": partial(_authorized, rpc, handler) for rpc, handler in _HANDLERS.items()
}
