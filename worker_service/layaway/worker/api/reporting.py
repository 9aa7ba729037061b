"""What a worker's status and an adapter's have in common."""

from layaway.shared.runtime.auth import Caller
from layaway.v1 import worker_pb2 as pb
from layaway.worker.engine.speed import SpeedModel

HEARTBEAT_SECONDS = 0.8
MIN_GAP_SECONDS = 0.1
"""A status stream sends a change no sooner than this after its last message."""
MAX_CONVERSATIONS = 256


def write_work(caller: Caller, prefill_tokens: int, expected_tokens: int) -> pb.Work:
    return pb.Work(
        request_id=caller.request_id,
        call_id=caller.call_id,
        share=caller.share,
        prefill_tokens=prefill_tokens,
        expected_tokens=expected_tokens,
    )


def write_speed(speed: SpeedModel) -> pb.Speed:
    return pb.Speed(
        step_seconds=speed.step,
        sequence_seconds=speed.row,
        prefill_token_seconds=speed.prefill_token,
        sequence_context_seconds=speed.row_context,
        prefill_context_seconds=speed.prefill_context,
        load_seconds=speed.load,
        state_token_bytes=speed.state_token_bytes,
    )


def for_any_user(status: pb.ModelStatus) -> pb.ModelStatus:
    """Routers pass a description on to any user, who must learn nothing of what others run."""
    del status.conversations[:], status.work[:]
    return status
