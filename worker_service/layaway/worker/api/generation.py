"""Generate: runs a reply on the engine, and streams its tokens."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Callable
from dataclasses import replace
from functools import partial

from layaway.shared.errors import Paused, drop_tracebacks
from layaway.shared.images import IMAGE_TOKENS
from layaway.shared.matching import capabilities_needed
from layaway.shared.runtime.auth import current_caller
from layaway.shared.runtime.offload import offload_if_large
from layaway.v1 import generation_pb2 as pb
from layaway.worker import metrics
from layaway.worker.api import wire
from layaway.worker.api.images import with_images
from layaway.worker.backends.base import Capability
from layaway.worker.engine.generation import GenerationJob
from layaway.worker.kv_cache.branch_points import find_branch_points
from layaway.worker.reply import Output
from layaway.worker.worker import Worker

_MESSAGE_TOKENS = 256
"""The most tokens in one message, so that a slow client's backlog fits gRPC's size limit."""


class _JobPaused(Paused):
    def __init__(self, job: GenerationJob) -> None:
        super().__init__(str(job.error))
        self.event = pb.PausedReply(usage=_result(job).usage, cleared=job.cleared)
        if kept := job.kept:
            self.event.conversation, self.event.kept_tokens = kept.id, len(kept.tokens)


async def generate(
    worker: Worker, message: pb.GenerateRequest
) -> AsyncGenerator[pb.GenerateResponse, None]:
    """Generation runs in its own task, so a client that stops reading doesn't hold a slot."""
    outputs: deque[Output] = deque()
    updated = asyncio.Event()
    writing = asyncio.create_task(_write(worker, message, outputs, updated.set))
    writing.add_done_callback(lambda _: updated.set())
    try:
        written = False
        while not written:
            await updated.wait()
            updated.clear()
            written = writing.done()
            for left in range(len(outputs), 0, -_MESSAGE_TOKENS):
                taken = [outputs.popleft() for _ in range(min(left, _MESSAGE_TOKENS))]
                yield pb.GenerateResponse(token=wire.write_token(taken))
    finally:
        writing.cancel()
    if isinstance(paused := writing.exception(), _JobPaused):
        drop_tracebacks(paused)
        yield pb.GenerateResponse(paused=paused.event)
    yield pb.GenerateResponse(result=writing.result())


async def _write(
    worker: Worker,
    message: pb.GenerateRequest,
    outputs: deque[Output],
    on_output: Callable[[], None],
) -> pb.Result:
    model = worker.model(message.model)
    request = await offload_if_large(
        message.ByteSize(), lambda: wire.read_request(message, model.settings.sampling)
    )
    images = [image for each in message.messages for image in each.images]
    estimate = wire.estimate_text_tokens(message) + len(images) * IMAGE_TOKENS
    with worker.admit(model, message.device, estimate, message.expected_tokens) as active:
        needs = (Capability[name.upper()] for name in capabilities_needed(message))
        facts = await worker.require(model, *needs)
        if images:
            messages = await with_images(request.messages, message.messages, facts.sees)
            request = replace(request, messages=messages)
        async with worker.residency.engine(model, message.activate) as (engine, processor):

            def prepare() -> GenerationJob:
                if message.HasField("resume_text"):
                    processor.replies.check_replay(
                        request, message.resume_text, engine.facts.context
                    )
                encoder = engine.images.encoder if engine.images else None
                reply = processor.replies.open(request, engine.facts.context, encoder)
                hashes = partial(wire.read_prefix_hashes, message, current_caller.get().tenant)
                key = wire.read_cache_key(message.session, message.cache_salt, hashes())
                job = GenerationJob(reply, key, outputs, hashes)
                job.cleared = message.leave_no_state
                if engine.cache.takes_checkpoints:
                    job.branch_points = find_branch_points(
                        request.messages, reply.prompt, processor.vocabulary.piece, reply.tiles
                    )
                return job

            job = await asyncio.to_thread(prepare)
            try:
                await worker.run(active, engine, job, on_output)
            except Paused:
                raise _JobPaused(job) from None
            finally:
                _count(model.name, job)
    result = _result(job)
    result.model, result.worker = model.name, worker.name
    return result


def _reused(job: GenerationJob) -> int:
    return min(job.reused or 0, len(job.reply.prompt))


def _result(job: GenerationJob) -> pb.Result:
    result = wire.write_result(job.reply)
    usage, timings = result.usage, result.timings
    usage.reused_tokens = _reused(job)
    usage.drafted_tokens, usage.accepted_tokens, usage.steps = job.drafted, job.accepted, job.steps
    first_token_at = job.first_output_at or job.ended_at
    timings.queue_seconds = job.started_at - job.submitted_at
    timings.prefill_seconds = first_token_at - job.started_at
    timings.decode_seconds = job.ended_at - first_token_at
    return result


def _count(model: str, job: GenerationJob) -> None:
    reply = job.reply
    generated = len(reply.tokens) - len(reply.request.resume_ids)
    counts = {
        "prompt": len(reply.prompt),
        "reused": _reused(job),
        "generated": max(generated, 0),
        "reasoning": reply.reasoning_tokens,
        "drafted": job.drafted,
        "accepted": job.accepted,
        "forced": reply.forced_tokens,
    }
    if reply.tiles:
        metrics.IMAGES.labels(model).inc(reply.tiles[-1].image_number + 1)
        metrics.ENCODED_IMAGES.labels(model).inc(job.encoded_images)
    if reply.request.unenforced:
        metrics.RELAXED.labels(model).inc()
    first_token = decode = None
    if job.first_output_at is not None:
        metrics.QUEUE.labels(model).observe(job.started_at - job.submitted_at)
        first_token = job.first_output_at - job.submitted_at
        decode = job.ended_at - job.first_output_at if job.ended else None
    metrics.record_reply(model, counts, first_token, decode)
