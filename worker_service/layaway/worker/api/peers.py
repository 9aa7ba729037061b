"""OfferState, FetchState and PullState: a state moves straight from one worker to another."""

import asyncio
import re
import uuid
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing, closing
from functools import partial

import grpc

from layaway.shared import limits
from layaway.shared.errors import InvalidArgument, NotFound, PeerUnreachable
from layaway.shared.runtime.auth import Caller
from layaway.shared.runtime.channels import open_channel
from layaway.shared.runtime.streams import stream_of
from layaway.shared.settings.server import ServerSettings
from layaway.v1 import generation_pb2 as pb
from layaway.v1 import worker_pb2, worker_pb2_grpc
from layaway.worker.api.state import copy_state, restore_state
from layaway.worker.kv_cache.tickets import TICKET, Tickets
from layaway.worker.worker import Worker

# Chunks are small, so that even a slow link shows its progress every second or so.
_CHUNK_BYTES = 256 << 10
_HOST_AND_PORT = re.compile(r"([\w.-]{1,253}|\[[\w:.%]{2,64}\]):\d{1,5}", re.ASCII)


class TicketGate:
    """Admits a peer by its ticket alone. No key does, not even the router's."""

    def __init__(self, tickets: Tickets) -> None:
        self._tickets = tickets

    def admit(self, headers: Mapping[str, str]) -> Caller:
        self._tickets.check(headers)
        return Caller(operator=False, request_id=uuid.uuid4().hex)


async def offer_state(
    worker: Worker, request: pb.SaveStateRequest
) -> AsyncGenerator[worker_pb2.StateOffer, None]:
    # Transfers count as an owner of their own, so no caller's SaveState can hold them up.
    exporting = worker.export_budget.export(None, lambda: copy_state(worker, request))
    async with worker.transfers.track(exporting) as export:
        with worker.tickets.issue(export) as ticket:
            yield worker_pb2.StateOffer(ticket=ticket, bytes=export.size)
            await export.closed.wait()


async def fetch_state(
    worker: Worker, headers: Mapping[str, str]
) -> AsyncGenerator[pb.StateChunk, None]:
    with closing(worker.tickets.redeem(headers)) as export:
        for chunk in export.chunks(_CHUNK_BYTES):
            yield pb.StateChunk(data=chunk)


def pull_state(
    worker: Worker, settings: ServerSettings, request: worker_pb2.PullStateRequest
) -> AsyncGenerator[worker_pb2.PullStateResponse, None]:
    return stream_of(partial(_pull, worker, settings, request))


async def _pull(
    worker: Worker,
    settings: ServerSettings,
    request: worker_pb2.PullStateRequest,
    emit: Callable[[worker_pb2.PullStateResponse], None],
) -> worker_pb2.PullStateResponse:
    if not _HOST_AND_PORT.fullmatch(request.address):
        raise InvalidArgument(f"address must be HOST:PORT, not {request.address[:80]!r}")
    if not re.fullmatch(r"[\w-]{1,256}", request.ticket, re.ASCII):
        raise InvalidArgument("ticket must be one that OfferState gave")

    async def parts() -> AsyncGenerator[pb.RestoreStateRequest, None]:
        yield pb.RestoreStateRequest(model=request.model, keep_identity=True, activate=True)
        async with aclosing(_fetch(request, settings)) as chunks:
            async for data in chunks:
                emit(worker_pb2.PullStateResponse(received_bytes=len(data)))
                yield pb.RestoreStateRequest(data=data)

    async with aclosing(parts()) as upload:
        return worker_pb2.PullStateResponse(restored=await restore_state(worker, upload))


async def _fetch(
    request: worker_pb2.PullStateRequest, settings: ServerSettings
) -> AsyncGenerator[bytes, None]:
    """Each pull has a connection of its own, and shows the peer no key."""
    tls = settings.model_copy(update={"tls_server_name": request.tls_server_name})
    peer, seconds = f"the worker at {request.address}", limits.MAX_PEER_SILENCE_SECONDS
    # The scheme is stated, so that a host named "unix" isn't taken for one.
    async with open_channel(f"dns:///{request.address}", tls, limits.MESSAGE_BYTES) as channel:
        call = worker_pb2_grpc.WorkerServiceStub(channel).FetchState(
            worker_pb2.FetchStateRequest(), metadata=((TICKET, request.ticket),)
        )
        chunks = aiter(call)
        try:
            while chunk := await asyncio.wait_for(anext(chunks, None), seconds):
                yield chunk.data
        except TimeoutError:
            raise PeerUnreachable(f"{peer} has sent nothing for {seconds} s") from None
        except grpc.RpcError as error:
            kind = NotFound if error.code() is grpc.StatusCode.NOT_FOUND else PeerUnreachable
            raise kind(f"can't fetch the state from {peer}: {error.details()}") from None
