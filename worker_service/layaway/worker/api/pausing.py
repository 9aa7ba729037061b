"""PauseReply and SnapshotReply, by which a router pauses a reply or moves it to another worker."""

from layaway.shared.errors import FailedPrecondition, NotFound, Paused
from layaway.shared.runtime.auth import current_caller
from layaway.v1 import worker_pb2 as pb
from layaway.worker.engine.engine import LlmEngine
from layaway.worker.engine.generation import GenerationJob
from layaway.worker.worker import Worker


async def pause_reply(worker: Worker, request: pb.ReplyRequest) -> pb.PauseReplyResponse:
    """Cancelling the call would also keep the KV, but with tokens that the router hasn't seen.

    Recurrent and sliding-window models can't take those back.
    """
    engine, job = _find(worker, request.call_id)
    await worker.thread.call(lambda: engine.cancel(job, Paused("the reply was paused")))
    return pb.PauseReplyResponse()


async def snapshot_reply(worker: Worker, request: pb.ReplyRequest) -> pb.Conversation:
    engine, job = _find(worker, request.call_id)

    def snapshot() -> pb.Conversation:
        if (conversation := engine.snapshot(job)) is None or job.sequence is None:
            raise FailedPrecondition(f"{worker.name} can't cache a copy of that reply now")
        size = engine.cache.saved_bytes(job.sequence, engine.facts.kv_token_bytes)
        return pb.Conversation(id=conversation.id, tokens=len(conversation.tokens), bytes=size)

    return await worker.thread.call(snapshot)


def _find(worker: Worker, call_id: str) -> tuple[LlmEngine, GenerationJob]:
    wanted = (current_caller.get().tenant, call_id)
    for active in worker.requests:
        named = call_id and (active.caller.tenant, active.caller.call_id) == wanted
        if named and active.model.engine and isinstance(active.job, GenerationJob):
            if active.model is not worker.models.get(active.model.name):
                raise FailedPrecondition("the reply's model has been replaced, so it must end here")
            return active.model.engine, active.job
    raise NotFound(f"no reply with the call id {call_id[:80]!r} has started on {worker.name}")
