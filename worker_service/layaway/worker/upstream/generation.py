"""Generate: asks the upstream for a reply, and relays it."""

import asyncio
from contextlib import aclosing
from dataclasses import replace
from time import monotonic

from layaway.shared.matching import capabilities_needed
from layaway.shared.replies import Emit, Events, events_of
from layaway.shared.runtime.auth import current_caller
from layaway.shared.runtime.offload import offload_if_large
from layaway.shared.settings.models import ModelSettings
from layaway.v1 import generation_pb2 as pb
from layaway.worker import metrics
from layaway.worker.api import wire
from layaway.worker.api.images import with_notes
from layaway.worker.chat.messages import can_continue
from layaway.worker.chat.options import PromptOptions
from layaway.worker.chat.thinking_switch import THINKING_VARIABLES
from layaway.worker.reply.request import ReplyRequest
from layaway.worker.upstream.adapter import Adapter
from layaway.worker.upstream.dialects.base import Dialect, ReplyChunk, UpstreamRequest
from layaway.worker.upstream.replica import UpstreamCall, UpstreamReplica
from layaway.worker.upstream.reply import UpstreamReply


def generate(adapter: Adapter, message: pb.GenerateRequest) -> Events:
    """The first event is empty if the upstream accepts the request before it has a token."""
    return events_of(lambda emit: _write(adapter, message, emit))


def read_request(replica: UpstreamReplica, message: pb.GenerateRequest) -> ReplyRequest:
    """It is checked, and given its model's defaults, as on one of our own workers."""
    reply = wire.read_request(message, replica.settings.sampling)
    options = _prompt_options(reply, replica.settings)
    messages = with_notes(reply.messages, message.messages)
    return replace(reply, messages=messages, prompt_options=options)


def _prompt_options(reply: ReplyRequest, model: ModelSettings) -> PromptOptions:
    """A request's effort replaces all that the model's variables say about thinking."""
    options, defaults = reply.prompt_options, model.template_kwargs
    if options.reasoning_effort:
        defaults = {name: defaults[name] for name in defaults if name not in THINKING_VARIABLES}
    continues = options.continue_final_message
    if continues is None:
        continues = model.continue_final_message and can_continue(reply.messages)
    kwargs = defaults | dict(options.template_kwargs)
    return replace(options, template_kwargs=kwargs, continue_final_message=continues)


async def _write(adapter: Adapter, message: pb.GenerateRequest, emit: Emit) -> pb.Result:
    replica, size = adapter.catalogue.replica(message.model), message.ByteSize()
    dialect = adapter.catalogue.dialect
    request = await offload_if_large(size, lambda: _prepare(replica, dialect, message))
    reply = UpstreamReply(request, adapter.upstream.name)
    estimate = wire.estimate_text_tokens(message)
    async with adapter.admit(replica, message.device, estimate, message.expected_tokens) as call:
        try:
            if request.reply.max_tokens == 0:
                reply.add(ReplyChunk(finish_reason=pb.FINISH_REASON_LENGTH))
            else:
                await _relay(adapter, replica, call, reply, emit)
            result = reply.result(estimate)
        except BaseException:
            _record_unfinished(replica, call)
            raise
    result.model, result.worker = replica.name, adapter.name
    _record(replica, call, result, len(message.resume_ids))
    replica.learn_speed(call, result.usage, reply.prefill_seconds)
    await _remember(replica, message, result)
    return result


def _prepare(
    replica: UpstreamReplica, dialect: Dialect, message: pb.GenerateRequest
) -> UpstreamRequest:
    model, reply = replica.model, read_request(replica, message)
    replica.require(capabilities_needed(message))
    if reply.infill:
        raise dialect.cannot("infill")
    if reply.tools and not model.calls_tools:
        raise dialect.cannot(f"tools with the model {replica.name}")
    if reply.prompt_options.continue_final_message and not model.continues_text:
        raise dialect.cannot("continue_final_message")
    if reply.resume_ids and not (model.prompt_format and message.HasField("resume_text")):
        raise dialect.cannot("resume_ids")
    if reply.max_tokens is not None:
        reply = replace(reply, max_tokens=max(0, reply.max_tokens - len(reply.resume_ids)))
    salt = wire.read_cache_key(message.session, message.cache_salt).scope.hex()
    return UpstreamRequest(model, reply, salt, message.resume_text)


async def _relay(
    adapter: Adapter, replica: UpstreamReplica, call: UpstreamCall, reply: UpstreamReply, emit: Emit
) -> None:
    catalogue, clock = adapter.catalogue, asyncio.get_running_loop().time
    async with (
        catalogue.exchange() as deadline,
        aclosing(catalogue.dialect.generate(reply.request)) as chunks,
    ):
        is_first = True
        async for chunk in chunks:
            if (token := reply.add(chunk)) or is_first:
                emit(pb.GenerateResponse(token=token))
            is_first = False
            if reply.written > call.work.generated_tokens:
                replica.note_progress(call, reply.written, bool(chunk.written or chunk.token.ids))
                deadline.reschedule(clock() + adapter.upstream.timeout)


def _record(replica: UpstreamReplica, call: UpstreamCall, result: pb.Result, resumed: int) -> None:
    """Fills in the timings, and counts the reply."""
    usage, timings, ended_at = result.usage, result.timings, monotonic()
    first_token_at = call.first_token_at or ended_at
    timings.prefill_seconds = first_token_at - call.began_at
    timings.decode_seconds = ended_at - first_token_at
    generated = max(0, usage.completion_tokens - resumed)
    call.work.generated_tokens = generated
    counts = {
        "prompt": usage.prompt_tokens,
        "reused": usage.reused_tokens,
        "generated": generated,
        "reasoning": usage.reasoning_tokens,
    }
    metrics.record_reply(replica.name, counts, timings.prefill_seconds, timings.decode_seconds)


def _record_unfinished(replica: UpstreamReplica, call: UpstreamCall) -> None:
    """Its prompt isn't counted, since an upstream reports that only at a reply's end."""
    if call.first_token_at:
        counts = {"generated": call.work.generated_tokens}
        metrics.record_reply(replica.name, counts, call.first_token_at - call.began_at, None)


async def _remember(
    replica: UpstreamReplica, message: pb.GenerateRequest, result: pb.Result
) -> None:
    """The router then sends the conversation's next turn here, where it is probably cached."""
    tenant = current_caller.get().tenant
    hashes = await offload_if_large(
        message.ByteSize(), lambda: wire.read_prefix_hashes(message, tenant, result.text)
    )
    key = wire.read_cache_key(message.session, message.cache_salt, hashes)
    replica.remember(key, result.usage.prompt_tokens + result.usage.completion_tokens)
