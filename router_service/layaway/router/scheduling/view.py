"""A worker as scheduling sees it: its last status, and what this router has sent it."""

from collections import defaultdict, deque
from collections.abc import MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from cachetools import TTLCache

from layaway.router.scheduling.request import DEFAULT_EXPECTED_TOKENS, Load, Request
from layaway.router.scheduling.share import Share, read_share
from layaway.shared.matching import device_matches
from layaway.v1.worker_pb2 import Work

STATUS_LAG = 1.0
"""A status may still show a worker as it was this many seconds ago."""
# A link that was too slow to use is never measured again, so its figure is forgotten in time.
_BANDWIDTH_SECONDS = 600
_MAX_PEERS = 256


@dataclass(frozen=True, slots=True)
class StepCosts:
    """In seconds. A step costs `step`, plus so much for each reply and each prompt token in it.

    Both cost more for each token of their context.
    """

    step: float
    sequence: float
    prefill_token: float
    load: float = 0
    state_token_bytes: int = 0
    sequence_context: float = 0
    prefill_context: float = 0

    def step_with(self, replies: int, context: float = 0) -> float:
        return self.step + replies * self.reply(context)

    def reply(self, context: float) -> float:
        """What one reply adds to a step."""
        return self.sequence + context * self.sequence_context

    def prefill(self, tokens: float, context: float) -> float:
        """Computing the last `tokens` of a context."""
        behind = max(0, context - tokens / 2)
        return tokens * (self.prefill_token + behind * self.prefill_context)


@dataclass(frozen=True, slots=True)
class Replica:
    """A model on a worker, as last reported. A field that is zero or empty isn't known yet."""

    slots: int
    active: bool = False
    context: int = 0
    capabilities: frozenset[str] = frozenset()
    pausable: bool = False
    """Its replies can be paused, and it continues those of other workers."""
    fingerprint: str = ""
    shape: str = ""
    missing_bytes: int = 0
    """By how much it exceeds the device's whole memory budget."""
    costs: StepCosts | None = None
    upstream: bool = False
    prompt_format: str = ""
    continues_text: bool = False
    """These three are the fields of `layaway.v1.Resumption`."""
    work: Sequence[Work] = ()
    """Its unfinished requests, from every router."""

    @property
    def saves_state(self) -> bool:
        return not self.capabilities or "kv_cache" in self.capabilities


class ListedWork(NamedTuple):
    """An unfinished request in a worker's status, whose share is known."""

    id: str
    share: Share
    work: Work
    foreign: bool
    """Another router sent it."""
    ended: bool
    """This router sent it, and has seen it end or pause since."""


@dataclass(slots=True)
class ReplicaStats:
    """What this router has worked out about a replica."""

    others: tuple[Load, ...] = ()
    """The work of other routers and callers."""
    listed: tuple[ListedWork, ...] = ()
    avoid_until: float = 0
    """Set after a failed activation."""
    load_failure: str = ""
    """Set from when a worker is lost while it loads this model, until a load succeeds."""
    blocked: bool = False
    """That has happened repeatedly, so it gets no requests for a while."""
    mismatch: str = ""
    """Set if it differs from the model that serves under its name."""


@dataclass(eq=False, slots=True, weakref_slot=True)
class WorkerView:
    """Scheduling writes the requests, KV transfers `bandwidth_from`, and the fleet the rest."""

    name: str
    device: str = ""
    replicas: dict[str, Replica] = field(default_factory=dict)
    stats: defaultdict[str, ReplicaStats] = field(default_factory=lambda: defaultdict(ReplicaStats))
    unavailable: str = ""
    """Why it takes no requests for now."""
    finishing: bool = False
    """This router drains it, but it still serves. So a paused reply can end there."""
    leaving: bool = False
    """DNS or the settings no longer name it."""
    reachable: bool = True
    """It can hand out state now, as a draining worker can."""
    probation: bool = False
    """It has failed, and takes one request at a time until one makes progress."""
    start_seconds: float = 0
    """What starting its process would take; 0 while it runs."""
    bandwidth_from: MutableMapping[str, float] = field(
        default_factory=lambda: TTLCache(_MAX_PEERS, _BANDWIDTH_SECONDS)
    )
    """The bytes a second that a recent KV transfer reached, by the name of its source."""
    requests: list[Request] = field(default_factory=list)
    """This router's requests in flight there."""
    arriving: list[Request] = field(default_factory=list)
    """This router's replies that are moving there. Each has a slot reserved."""
    _ended: deque[tuple[float, tuple[str, str]]] = field(default_factory=deque)
    """The ids of those that a lagging status may still list, each with the time that it ended."""

    def answers_to(self, name: str) -> bool:
        return name == self.name or device_matches(name, self.device)

    def report(self, replicas: dict[str, Replica], now: float) -> None:
        """Takes a new status, and sorts the work in it into this router's and others'."""
        self.replicas = replicas
        self._expire(now)
        own = self.requests + self.arriving
        running = {key: it for it in own for key in (it.id, it.callers_id) if key}
        ended = {key for _, keys in self._ended for key in keys if key}
        for model in self.stats.keys() - replicas.keys():
            del self.stats[model]
        for model, replica in replicas.items():
            others, listed = [], []
            for work in replica.work:
                if request := running.get(key := work.call_id or work.request_id):
                    request.prefill_tokens = min(request.prefill_tokens, work.prefill_tokens)
                elif key not in ended:
                    expected = work.expected_tokens or DEFAULT_EXPECTED_TOKENS
                    left = _foreign_tokens_left(expected, work.generated_tokens)
                    others.append(Load(work.prefill_tokens, left, work.context_tokens))
                if share := request.share if request else read_share(work.share):
                    gone = not request and key in ended
                    listed.append(ListedWork(key, share, work, not (request or gone), gone))
            self.stats[model].others, self.stats[model].listed = tuple(others), tuple(listed)

    def loads(self, model: str, without: Request | None = None) -> list[Load]:
        own = (each.load for each in self._in_slots(model) if each is not without)
        return [*self.stats[model].others, *own]

    def waiting_shares(self, model: str) -> set[Share]:
        """Those in the worker's own queue, which forms when several routers fill its slots."""
        listed = self.stats[model].listed
        if sum(each.work.running for each in listed) < self.replicas[model].slots:
            return set()
        return {each.share for each in listed if not (each.work.running or each.ended)}

    @property
    def in_flight(self) -> int:
        """From every router."""
        return len(self.requests) + sum(len(each.others) for each in self.stats.values())

    def has_room(self, request: Request) -> bool:
        """Whether to send the request now, rather than keep it where a shorter one can overtake it.

        Only this router's requests count. Another router refills its slots before any status
        shows them free, so waiting for a status could last for ever.
        """
        if not request.needs_slot:
            return True
        own = self._in_slots(request.model)
        if self.probation and own and not any(each.generated_tokens for each in own):
            return False
        # At most one last-try request runs on a worker, so that one which causes crashes can't
        # use up the tries of another.
        if request.on_last_try and any(each.on_last_try for each in self.requests):
            return False
        return len(own) < self.replicas[request.model].slots

    def remove(self, request: Request, now: float) -> None:
        self.requests.remove(request)
        self._ended.append((now, (request.id, request.callers_id)))
        self._expire(now)

    def _in_slots(self, model: str) -> list[Request]:
        own = self.requests + self.arriving
        return [each for each in own if each.needs_slot and each.model == model]

    def _expire(self, now: float) -> None:
        while self._ended and self._ended[0][0] < now - STATUS_LAG:
            self._ended.popleft()


def _foreign_tokens_left(expected: int, generated: int) -> int:
    """For another router's reply, whose limit isn't known. Its estimate may be that limit."""
    return max(1, expected - generated) if generated <= expected else max(1, generated // 2)
