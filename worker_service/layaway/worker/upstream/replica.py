"""One model of an upstream: its requests, what it has cached, and how fast it has been."""

import secrets
from dataclasses import dataclass, field
from time import monotonic

from layaway.shared.matching import lacking
from layaway.shared.settings.models import ModelSettings
from layaway.v1 import generation_pb2, worker_pb2
from layaway.worker import metrics
from layaway.worker.api.reporting import MAX_CONVERSATIONS, write_speed
from layaway.worker.engine.speed import SpeedModel, StepShape
from layaway.worker.kv_cache.conversation import CacheKey
from layaway.worker.upstream.dialects.base import UpstreamModel

# An upstream doesn't say what it has cached. Most keep a few conversations beyond their slots.
_CONVERSATIONS_PER_SLOT = 4
_MIN_TIMED_TOKENS = 4
_FIRST_SEQUENCE_SHARE = 0.5
"""The part of a lone reply's step that is put down to the reply, until steps have been shared."""


@dataclass(eq=False)
class UpstreamCall:
    """A request, from its arrival to its end."""

    work: worker_pb2.Work
    was_loaded: bool
    prompt_tokens: int
    """An estimate."""
    began_at: float = field(default_factory=monotonic)
    first_token_at: float = 0
    last_token_at: float = 0
    chunks: int = 0
    neighbours: int = 0
    """The replies that were being written, itself included, summed over its chunks."""


class UpstreamReplica:
    def __init__(self, name: str, model: UpstreamModel, settings: ModelSettings) -> None:
        self.name = name
        self.model = model
        self.settings = settings
        """Those of our own model of this name, if there is one. Its defaults hold here too."""
        self.calls: list[UpstreamCall] = []
        self._conversations: list[worker_pb2.Conversation] = []
        self._speed: SpeedModel | None = None
        metrics.declare(name)

    def update(self, model: UpstreamModel) -> None:
        self.model = model
        if not model.loaded:
            self.forget_conversations()

    def require(self, needed: frozenset[str]) -> None:
        if not needed <= self.model.capabilities:
            raise lacking(f"model {self.name}", self.model.capabilities, needed)

    def note_progress(self, call: UpstreamCall, written: int, counted: bool) -> None:
        """If the upstream has `counted` the tokens, each of its steps can be timed."""
        now, writing = monotonic(), [each for each in self.calls if each.chunks or each is call]
        # Replies share their steps, so one of them times those in which no prompt is computed.
        times_step = call.chunks and call is writing[0] and len(writing) == len(self.calls)
        if self._speed and counted and times_step:
            seconds = (now - call.last_token_at) / (written - call.work.generated_tokens)
            context = sum(each.prompt_tokens + each.work.generated_tokens for each in writing)
            self._speed.observe(StepShape(len(writing), row_context=context), seconds)
        call.first_token_at, call.last_token_at = call.first_token_at or now, now
        call.work.prefill_tokens, call.work.generated_tokens = 0, written
        call.chunks += 1
        call.neighbours += len(writing)

    def learn_speed(self, call: UpstreamCall, usage: generation_pb2.Usage, prefill: float) -> None:
        """`prefill` is the upstream's own figure, or 0."""
        tokens = call.work.generated_tokens
        if call.chunks < _MIN_TIMED_TOKENS:
            return
        step = max(1e-6, (call.last_token_at - call.first_token_at) / max(1, tokens - 1))
        rows = round(call.neighbours / call.chunks)
        waited = call.first_token_at - call.began_at
        if not 0 < prefill <= waited:
            prefill = waited if call.was_loaded else step
        computed = max(1, usage.prompt_tokens - usage.reused_tokens)
        if not self._speed:
            row = step * _FIRST_SEQUENCE_SHARE / rows
            self._speed = SpeedModel(step - rows * row, row, prefill / computed)
        context = rows * (usage.prompt_tokens + tokens / 2)
        self._speed.observe(StepShape(rows, row_context=context), step)
        context = computed * (usage.reused_tokens + computed / 2)
        self._speed.observe(StepShape(1, computed, prefill_context=context), prefill)
        if not call.was_loaded:
            self._speed.load = max(0, waited - prefill)

    def remember(self, key: CacheKey, tokens: int) -> None:
        """A conversation's new turn replaces its last."""
        hashes, session = key.prefix_hashes, key.session
        latest = worker_pb2.Conversation(
            id=secrets.randbits(64), marks=hashes, session=session, tokens=tokens
        )
        others = [
            each
            for each in self._conversations
            if each.marks[-1] not in hashes and (session is None or each.session != session)
        ]
        room = min(_CONVERSATIONS_PER_SLOT * self.model.slots, MAX_CONVERSATIONS)
        self._conversations = [latest, *others][:room]

    def forget_conversations(self) -> None:
        self._conversations = []

    def status(self, backend: str) -> worker_pb2.ModelStatus:
        model = self.model
        state = worker_pb2.MODEL_STATE_ACTIVE if model.loaded else worker_pb2.MODEL_STATE_COLD
        capabilities = (f"CAPABILITY_{each.upper()}" for each in model.capabilities)
        status = worker_pb2.ModelStatus(
            name=self.name,
            state=state,
            backend=backend,
            architecture=model.architecture,
            parameters=model.parameters,
            quantization=model.quantization,
            context=model.context,
            slots=model.slots,
            capabilities=sorted(map(worker_pb2.Capability.Value, capabilities)),
            shape=model.shape,
            work=[call.work for call in self.calls],
            conversations=self._conversations,
            resumption=worker_pb2.Resumption(
                upstream=True,
                prompt_format=model.prompt_format,
                continues_text=model.continues_text,
            ),
        )
        if self._speed:
            status.speed.CopyFrom(write_speed(self._speed))
        return status
