"""The engine's unit of work."""

from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import ClassVar

from layaway.shared.errors import LayawayError
from layaway.worker.backends.base import Rows
from layaway.worker.chat.images import PromptTile
from layaway.worker.kv_cache.checkpoints import BranchPoints
from layaway.worker.kv_cache.conversation import CacheKey, KvConversation, Snapshot
from layaway.worker.tokens import first_image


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
        self.share = ""
        """The label of the share that a router sent it for."""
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

        self.tiles: Sequence[PromptTile] = ()
        """The tiles of the images among its tokens, in order."""
        self.tile_rows: dict[int, Rows] = {}
        """The tiles that are encoded and not yet computed, by their start."""
        self.encoded_images = 0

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
    def tile(self) -> PromptTile | None:
        """The tile that its next token belongs to, if that isn't text."""
        tile = self._next_tile()
        return tile if tile and tile.start <= self.computed else None

    @property
    def awaits_tile(self) -> bool:
        tile = self.tile
        return tile is not None and tile.start not in self.tile_rows

    @property
    def next_chunk(self) -> int:
        """The most tokens that its next step may compute. A step has text or a tile, not both."""
        ends = [len(self.tokens), *self.stops[:1]]
        if tile := self._next_tile():
            ends.append(tile.end if tile.start <= self.computed else tile.start)
        return min(ends) - self.computed

    @property
    def done(self) -> bool:
        return self.pending == 0

    @property
    def has_output(self) -> bool:
        return False

    def on_admission(self) -> None:
        """Called once `computed` says how much a cache has given it."""

    def final_cache_key(self) -> CacheKey | None:
        return self.cache_key

    def consume(self, rows: Rows, draft: Sequence[int]) -> int:
        """Takes a step's rows, which end with the draft's. Returns how much of the draft held."""
        return 0

    def go_on(self) -> None:
        """Called once `preparing` is done. It may start another."""
        self.preparing = None

    def _next_tile(self) -> PromptTile | None:
        if not self.tiles or self.tiles[-1].end <= self.computed:
            return None
        return self.tiles[bisect_right(self.tiles, self.computed, key=lambda tile: tile.end)]


class RestoreJob(EngineJob):
    """Loads a saved state, or computes it again from its tokens."""

    def __init__(self, tokens: Sequence[int], cache_key: CacheKey) -> None:
        super().__init__(tokens, len(tokens), cache_key)

    def on_admission(self) -> None:
        """A state has no pixels, so it ends before the first image that would be computed."""
        if (end := first_image(self.tokens, self.computed)) is not None:
            del self.tokens[end:]
