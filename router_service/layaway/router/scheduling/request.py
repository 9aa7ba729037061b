"""The state of a request, from its arrival to its answer."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum
from typing import TYPE_CHECKING, NamedTuple
from uuid import uuid4

from layaway.router.scheduling.resumption import Resumability
from layaway.router.scheduling.share import Share
from layaway.shared.errors import LayawayError, Overloaded
from layaway.shared.prefix_hashes import PrefixHash

if TYPE_CHECKING:
    from layaway.router.scheduling.cost_model import CacheHit, Placement
    from layaway.router.scheduling.view import Replica

DEFAULT_EXPECTED_TOKENS = 128
MAX_DEATHS = 3
"""A request is given up once this many workers have died or failed under it in a row."""


class Load(NamedTuple):
    """What an unfinished request has left to do, in tokens."""

    prefill: int
    decode: int
    context: int = 0
    """The length of its prompt and of its reply so far."""


class Interruption(Enum):
    """Why the scheduler has a reply stopped. The value is the outcome of that attempt."""

    PAUSE = "paused"
    MOVE = "moved"


@dataclass(eq=False, kw_only=True)
class Request:
    """All that scheduling needs. `ClientRequest` adds the caller and the message to send."""

    id: str = field(default_factory=lambda: uuid4().hex)
    callers_id: str = ""
    """It may repeat, as across a batch. Only workers too old to report `id` are matched by it."""

    share: Share = field(default_factory=Share)
    max_slots: int | None = None
    """The most slots that its key may hold."""

    # What it asks for.
    model: str
    model_is_open: bool = False
    """The caller left the model to the router."""
    needs: frozenset[str] = frozenset()
    """Capabilities, by their lower-case names."""
    needs_slot: bool = True
    """False for calls that never queue, such as Tokenize."""
    device: str = ""
    """The caller's choice, which always holds."""
    preferred: str = ""
    """The choice of a rule or of Laya, which holds while that device can run the request."""
    prompt_tokens: int = 0
    """An estimate: the router has no tokenizer."""
    expected_tokens: int = 0
    max_tokens: int | None = None
    """The most that all its attempts can write, where the caller has set a limit."""
    interruptible: bool = False
    """It is a reply, which can be stopped part of the way and go on from there."""
    replays: bool = False
    """To go on, its sampler needs the logits of every token that it has written."""
    prefix_hashes: tuple[PrefixHash, ...] = ()
    session: int | None = None

    # What its earlier attempts showed.
    min_context: int = 0
    """Set once a worker has found the prompt too long."""
    refusals: dict[str, LayawayError] = field(default_factory=dict)
    """The workers that turned it down, by name, in order."""
    lost_on: set[str] = field(default_factory=set)
    """The workers that died, failed or left under it."""
    begun_on: "Replica | None" = None
    """Where its reply's first tokens were written. Only the same model can continue them."""
    kept: "CacheHit | None" = None
    """Where its KV was left when it was last interrupted."""
    earlier_tokens: int = 0
    """What they wrote of its reply."""
    first_cached_tokens: int = 0
    """How much of its prompt its first worker was thought to have."""
    resumability: Resumability = field(default_factory=Resumability)
    failovers: int = 0
    pauses: int = 0
    moves: int = 0
    abandoned_moves: int = 0
    deaths: int = 0
    """Workers that have died or failed under it since its last token."""

    # Its present attempt.
    queued_at: float = 0
    placed_at: float = 0
    first_token_at: float = 0
    turn: int = 0
    placement: "Placement | None" = None
    error: LayawayError | None = None
    """Set in place of `placement` when no worker could ever run it."""
    awaits_transfer: bool = False
    """Its KV is being copied to its worker, which hasn't been sent the request yet."""
    prefill_tokens: int = 0
    generated_tokens: int = 0
    on_interrupt: Callable[[], None] | None = None
    """Set while it is a reply on a worker that can pause it."""
    interruption: Interruption | None = None
    """Set from when the scheduler asks for it until it queues again, or the worker declines."""

    destination: "Placement | None" = None
    """Where it is moving to."""
    stays_until: float = 0
    """It isn't moved before this time."""

    @property
    def under_way(self) -> bool:
        """A worker has had it, so it is neither classified again nor refused for overload."""
        return bool(self.lost_on or self.pauses or self.moves)

    @property
    def is_new(self) -> bool:
        """No worker has seen it, so a full queue may refuse it."""
        return not (self.under_way or self.refusals)

    @property
    def keeps_slot(self) -> bool:
        """For a request that has been placed: it has a slot, and isn't about to give it up."""
        return self.needs_slot and self.interruption is not Interruption.PAUSE

    @property
    def written_tokens(self) -> int:
        return self.earlier_tokens + self.generated_tokens

    @property
    def pausable(self) -> bool:
        return self.on_interrupt is not None and self.interruption is None

    @property
    def load(self) -> Load:
        prefill, decode = 0 if self.generated_tokens else self.prefill_tokens, self.tokens_left
        if self.placement and self.generated_tokens < self.placement.chosen.leaves_after:
            decode = self.placement.chosen.leaves_after - self.generated_tokens
        return Load(prefill, decode, self.context_tokens)

    @property
    def context_tokens(self) -> int:
        return self.prompt_tokens + self.generated_tokens

    @property
    def tokens_left(self) -> int:
        """A reply that has gone on for long is likely to go on in proportion to its length."""
        left = max(self.expected_tokens - self.generated_tokens, self.written_tokens // 2)
        if self.max_tokens is not None:
            left = min(left, self.max_tokens - self.written_tokens)
        return max(1, left)

    @property
    def on_last_try(self) -> bool:
        return self.deaths == MAX_DEATHS - 1 and not self.generated_tokens

    def pause(self) -> None:
        """Has the reply stopped with its KV kept. It then releases its slot and queues again."""
        self.interrupt(Interruption.PAUSE)

    def interrupt(self, why: Interruption) -> None:
        """It must be `pausable`. This returns at once, and doesn't call the scheduler."""
        assert self.on_interrupt and not self.interruption
        self.interruption = why
        self.on_interrupt()

    def begin_attempt(self, now: float, turn: int) -> None:
        """What the last worker wrote is part of the prompt for the next."""
        if written := self.generated_tokens:
            self.expected_tokens = self.tokens_left
            self.prompt_tokens += written
            self.earlier_tokens += written
        self.queued_at, self.turn, self.generated_tokens = now, turn, 0
        self.interruption = None

    def forget_overloads(self) -> None:
        """A worker that was full may have room later. Other refusals are final."""
        self.refusals = {
            name: why for name, why in self.refusals.items() if not isinstance(why, Overloaded)
        }
