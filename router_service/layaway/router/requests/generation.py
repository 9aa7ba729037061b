"""A request for a reply, which is relayed token by token from as many workers as it takes."""

import logging
import random
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from time import monotonic
from typing import Self

import grpc

from layaway.router import metrics
from layaway.router.fleet.link import Link
from layaway.router.fleet.scorer_client import UNCLASSIFIED
from layaway.router.fleet.worker import WorkerHandle
from layaway.router.kv.prefix_index import CachedConversation
from layaway.router.requests import timeline
from layaway.router.requests.client_request import ClientRequest
from layaway.router.requests.history import History
from layaway.router.requests.placements import describe_placement
from layaway.router.requests.traffic import Traffic
from layaway.router.requests.written import WrittenReply
from layaway.router.scheduling.cost_model import CacheHit, Placement
from layaway.router.scheduling.request import Interruption
from layaway.router.scheduling.resumption import Way
from layaway.router.scheduling.view import Replica
from layaway.shared import limits
from layaway.shared.errors import Cancelled, Paused, Unavailable, Unimplemented
from layaway.shared.matching import capabilities_needed
from layaway.shared.prefix_hashes import CHARACTERS_PER_TOKEN, hash_prefixes, published
from layaway.shared.replies import Emit
from layaway.shared.runtime.auth import Caller
from layaway.shared.runtime.channels import shielded_read
from layaway.shared.runtime.offload import offload_if_large
from layaway.shared.runtime.service import outcome_of
from layaway.shared.templates import current_time
from layaway.v1 import generation_pb2 as pb
from layaway.v1 import route_pb2

log = logging.getLogger(__name__)

Stream = grpc.aio.UnaryStreamCall[pb.GenerateRequest, pb.GenerateResponse]

# What a chat template adds to each message, in tokens.
_MESSAGE_TOKENS = 5
# With any of these, a worker computes the logits of the tokens that it replays.
_NEED_LOGITS = ("logprobs", "top_logprobs", "mirostat", "entropy_control")


class GenerationRequest(ClientRequest[pb.Result]):
    """`emit` is given a route at the start of each attempt, and every token."""

    @classmethod
    async def create(
        cls, message: pb.GenerateRequest, caller: Caller, emit: Emit = lambda _: None
    ) -> Self:
        """A long prompt is hashed off the event loop."""
        limits.check_generate(message)
        return await offload_if_large(message.ByteSize(), lambda: cls(message, caller, emit))

    def __init__(self, message: pb.GenerateRequest, caller: Caller, emit: Emit) -> None:
        self.arrived_at = monotonic()
        hashes = hash_prefixes(message, caller.tenant)
        params, resumed = message.params, len(message.resume_ids)
        other_tokens = _MESSAGE_TOKENS * len(message.messages) + resumed
        super().__init__(
            caller,
            message.session,
            message.background,
            model=message.model,
            device=message.device,
            needs=capabilities_needed(message),
            prompt_tokens=hashes[-1].characters // CHARACTERS_PER_TOKEN + other_tokens,
            prefix_hashes=tuple(hashes),
            max_tokens=params.max_tokens - resumed if params.max_tokens > 0 else None,
            interruptible=True,
            replays=any(getattr(params, name) for name in _NEED_LOGITS),
        )
        self.message = deepcopy(message)
        """Its `resume_ids` grow with each token emitted, so it can be sent again at any moment."""
        self.message.device, self.message.activate = "", True
        if not message.params.HasField("seed"):
            self.message.params.seed = random.getrandbits(32)
        # Templates print the date, so every worker must see the same time in the same zone.
        self.message.time = message.time or current_time()

        self._written = WrittenReply(self.message)
        self.resumability = self._written.resumability

        self.classification = UNCLASSIFIED
        self.why_preferred = ""
        self.caveat = ""
        """In words, what the scorer was asked and didn't answer."""
        self.result = pb.Result()
        self._emit = emit
        self._traffic: Traffic
        """The history's, from `record` on."""
        self._received_before = len(message.resume_ids)
        self._attempts: list[pb.Attempt] = []
        self._paused_usages: list[pb.Usage] = []
        self._placed_at = self._prefill_began_at = self._first_token_at = self._last_token_at = 0.0

    def route(self, placement: Placement) -> route_pb2.Route:
        route = describe_placement(placement)
        route.model, route.expected_tokens = self.model, self.expected_tokens
        route.reason, route.failovers = self._reason(placement), self.failovers
        if self._attempts and self._attempts[-1].outcome == Interruption.MOVE.value:
            route.moved_from = self._attempts[-1].worker
        found = self.classification
        route.request_class, route.class_source = found.name, found.source
        route.confidence = found.confidence
        route.seed, route.time = self.message.params.seed, self.message.time
        route.reasoning_effort = self.message.reasoning_effort
        return route

    @contextmanager
    def record(self, history: History) -> Iterator[None]:
        history.add_timeline(self.timeline, self.caller)
        self._traffic = history.traffic
        try:
            yield
            self.timeline.finish(self.usage())
        except BaseException as error:
            self.timeline.fail(error)
            raise
        finally:
            self._traffic.count_end(timeline.has_failed(self.timeline.read()))

    @contextmanager
    def attempt(self, history: History) -> Iterator[None]:
        """Tells the caller where the request has gone, and records how it went there."""
        assert self.placement
        estimate, route = self.placement.chosen, self.route(self.placement)
        self._placed_at = monotonic()
        route.queue_seconds = self._placed_at - self.queued_at
        self._emit(pb.GenerateResponse(route=route))
        metrics.DECISIONS.labels(route.request_class or "none", route.device).inc()
        log.debug("placed on %s: %s", route.worker, route.reason)
        record = history.add(route, self.caller)
        try:
            yield
            record.outcome, record.completion_tokens = "ok", self.result.usage.completion_tokens
        except Paused:
            record.outcome = (self.interruption or Interruption.PAUSE).value
            raise
        except Cancelled:
            # gRPC sometimes reports a worker's death so. A caller that leaves cancels the task.
            record.outcome = "unavailable"
            raise
        except BaseException as error:
            record.outcome = outcome_of(error)
            raise
        finally:
            record.elapsed_seconds = elapsed = monotonic() - self._placed_at
            record.total_seconds = total = monotonic() - self.arrived_at
            record.generated_tokens = self.generated_tokens
            self._attempts.append(
                pb.Attempt(
                    worker=route.worker,
                    outcome=record.outcome,
                    queue_seconds=route.queue_seconds,
                    elapsed_seconds=elapsed,
                    generated_tokens=self.generated_tokens,
                )
            )
        if estimate.measured:
            metrics.PREDICTION_ERROR.observe(abs(estimate.finish - elapsed) / elapsed)
        self._complete_timings(total)
        self._complete_usage()

    async def send(self, worker: WorkerHandle, link: Link) -> pb.Result:
        replica = worker.view.replicas.get(self.model)
        if not replica or not (way := self._written.prepare(replica)):
            raise Unimplemented(f"{worker.name} no longer has a {self.model} that can take it")
        try:
            return await self._generate(worker, link, replica)
        except Unimplemented:
            if way is not Way.IDS:
                raise
        # The two servers hold back different text, so the ids don't spell what was relayed.
        self.resumability.has_ids = False
        return await self.send(worker, link)

    async def _generate(self, worker: WorkerHandle, link: Link, replica: Replica) -> pb.Result:
        message = self.message
        message.model = self.model
        message.expected_tokens = len(message.resume_ids) + self.expected_tokens
        # gRPC serialises a request later, but before any answer to it can change `resume_ids`.
        with link.call(link.worker.Generate, message, self.caller) as call:
            last = await shielded_read(self._relay(call, worker, replica))
        if last.HasField("paused"):
            self._note_kept(worker, last.paused)
            raise Paused
        self.result = last.result
        self.result.worker = worker.name
        self._written.complete(self.result)
        return self.result

    def usage(self) -> pb.Usage:
        """What the caller sent in `resume_ids` counts as prompt, and as computed."""
        if not self.result.HasField("usage"):
            return super().usage()
        usage = deepcopy(self.result.usage)
        usage.prompt_tokens += self._received_before
        usage.completion_tokens = max(0, usage.completion_tokens - self._received_before)
        return usage

    def clear_state(self, clear: pb.ClearStateRequest, model: str) -> None:
        if self.placed_at and model in ("", self.model):
            self.message.leave_no_state |= clear.all or clear.session == self.session_name

    def finished_conversation(self) -> CachedConversation:
        hashes = published(hash_prefixes(self.message, self.caller.tenant, self.result.text))
        usage = self.result.usage
        return CachedConversation(
            hashes, self.session, usage.prompt_tokens + usage.completion_tokens
        )

    async def _relay(
        self, call: Stream, worker: WorkerHandle, replica: Replica
    ) -> pb.GenerateResponse:
        """Returns the last event: the result, or that the reply was paused."""
        between_tokens = metrics.BETWEEN_TOKENS.labels(self.model)
        result: pb.GenerateResponse | None = None
        while isinstance(event := await call.read(), pb.GenerateResponse):
            if event.HasField("paused"):
                return event
            if event.HasField("result"):
                result = event
                continue
            # A replica that was cold reports its prompt format only once it has loaded.
            count = self._written.add(event.token, worker.view.replicas.get(self.model, replica))
            self._emit(event)
            if not count:
                continue
            now = monotonic()
            if self._last_token_at:
                between_tokens.observe((now - self._last_token_at) / count)
            else:
                self._prefill_began_at, self._first_token_at = self._placed_at, now
                metrics.FIRST_TOKEN.labels(self.model).observe(now - self.arrived_at)
                self._traffic.count_first_token(now - self.arrived_at)
            if not self.generated_tokens:
                self.first_token_at = now
                self.timeline.enter(timeline.DECODE, worker.name)
            self._last_token_at = now
            self.generated_tokens += count
            self.timeline.count_tokens(count)
            self._traffic.count_tokens(count)
        if result is None:
            raise Unavailable("the worker ended the reply with no result")
        return result

    def _note_kept(self, worker: WorkerHandle, paused: pb.PausedReply) -> None:
        usage, tokens = paused.usage, paused.kept_tokens
        resumed = len(self.message.resume_ids) - self.generated_tokens
        self.prompt_tokens = usage.prompt_tokens + resumed
        self.message.leave_no_state |= paused.cleared
        if paused.HasField("conversation"):
            self.kept = CacheHit(worker.view, tokens, True, paused.conversation, tokens)
        if usage.steps:
            self._paused_usages.append(usage)

    def _complete_usage(self) -> None:
        """What the reply found of its own KV after a pause doesn't count as reused."""
        usage = self.result.usage
        for earlier in self._paused_usages:
            usage.reused_tokens = min(usage.reused_tokens, earlier.reused_tokens)
            usage.drafted_tokens += earlier.drafted_tokens
            usage.accepted_tokens += earlier.accepted_tokens
            usage.steps += earlier.steps

    def _complete_timings(self, total: float) -> None:
        """The last worker timed only its own part. The caller is told of the whole request."""
        timings = self.result.timings
        timings.attempts.extend(self._attempts)
        if any(attempt.generated_tokens for attempt in self._attempts[:-1]):
            timings.prefill_seconds = self._first_token_at - self._prefill_began_at
            timings.decode_seconds = self._last_token_at - self._first_token_at
        timings.queue_seconds = max(0, total - timings.prefill_seconds - timings.decode_seconds)

    def _reason(self, placement: Placement) -> str:
        reason = placement.reason
        if self.device and len(placement.options) == 1:
            reason = "the request names it"
        elif self.preferred and placement.worker.answers_to(self.preferred):
            reason = self.why_preferred
        elif self.preferred:
            reason = f"{self.preferred} can't take it, and {reason}"
        return f"{reason} ({self.caveat})" if self.caveat else reason
