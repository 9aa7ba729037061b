"""The engine's unit of work."""

from array import array
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import ClassVar

from layaway.shared.errors import LayawayError
from layaway.worker.backends.base import Rows
from layaway.worker.kv_cache.checkpoints import BranchPoints
from layaway.worker.kv_cache.conversation import CacheKey, KvConversation, Snapshot


class EngineJob:
    """Tokens to compute, and something to do with their outputs.

    The engine computes `tokens`, and gives `consume` the outputs from position `outputs_from` on.
    Earlier tokens may come from a cache, so a pre-empted job can continue from any prefix. Once a
    job is submitted, only the device's thread changes it.
    """

    auxiliary: ClassVar[bool] = True
    """An auxiliary job takes no slot. It runs in separate steps, to leave replies' logits alone."""
    embeds: ClassVar[bool] = False
    """Its outputs are hidden states, and not logits."""

    def __init__(
        self, tokens: Iterable[int], outputs_from: int, cache_key: CacheKey | None = None
    ) -> None:
        self.tokens = array("i", tokens)
        self.outputs_from = outputs_from
        self.cache_key = cache_key
        """Without a key, the job neither reuses cached KV nor leaves any."""
        self.cleared = False
        """Its state was cleared while it ran, so it leaves none. The event loop sets this."""
        self.snapshot: Snapshot | None = None
        """State to start from at its next admission."""
        self.fetching: Future[Snapshot | None] | None = None
        self.preparing: Future[None] | None = None
        """Slow work on another thread. The job sits out steps until `go_on` has taken it."""
        self.branch_points = BranchPoints()
        self.stops: list[int] = []
        """The lengths, ascending, at which its steps end so that a checkpoint can be taken."""

        self.sequence: int | None = None
        self.computed = 0
        self.reused: int | None = None
        """How many tokens came from a cache when it was first admitted."""
        self.restored = False
        self.shared_step_tokens: int | None = None
        """How many prompt tokens fit in a shared step, as measured on this job's own steps."""
        self.steps = 0
        self.submitted_at = self.started_at = self.ended_at = 0.0
        self.first_output_at: float | None = None

        self.kept: KvConversation | None = None
        """What it left in the cache when it last gave up its sequence."""
        self.ended = False
        self.error: LayawayError | None = None
        self.on_update: Callable[[], None] = lambda: None
        """Called on the event loop when it has ended or has output."""

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def next_chunk(self) -> int:
        """The most tokens that its next step may compute."""
        return min(self.pending, self.stops[0] - self.computed) if self.stops else self.pending

    @property
    def done(self) -> bool:
        return self.pending == 0

    @property
    def has_output(self) -> bool:
        return False

    def final_cache_key(self) -> CacheKey | None:
        return self.cache_key

    def consume(self, rows: Rows, draft: Sequence[int]) -> int:
        """Takes a step's rows, which end with the draft's. Returns how much of the draft held."""
        return 0

    def go_on(self) -> None:
        """Called once `preparing` is done. It may start another."""
        self.preparing = None
