"""Which conversations each worker has cached, known by their prefix hashes. It does no I/O."""

from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from layaway.router.scheduling.cost_model import CacheHit
from layaway.router.scheduling.request import Request
from layaway.router.scheduling.view import STATUS_LAG, WorkerView
from layaway.shared.prefix_hashes import CHARACTERS_PER_TOKEN, published
from layaway.v1 import worker_pb2


@dataclass(frozen=True, slots=True)
class CachedConversation:
    hashes: tuple[int, ...]
    session: int | None = None
    tokens: int = 0
    id: int | None = None
    """Unknown until the worker has reported it."""
    finished: bool = True
    """Its last hash covers a reply."""
    bytes: int = 0

    def continued(self, worker: WorkerView, tokens: int) -> CacheHit:
        return CacheHit(worker, tokens, True, self.id, self.tokens, self.bytes)


class PrefixIndex:
    """What workers report, plus notes of what was sent to them, because their reports lag."""

    def __init__(self) -> None:
        self._by_model: defaultdict[str, dict[WorkerView, _ReplicaIndex]] = defaultdict(dict)
        self._expiring: deque[tuple[float, _ReplicaIndex, Hashable]] = deque()

    def report(
        self, worker: WorkerView, models: Sequence[worker_pb2.ModelStatus], now: float
    ) -> None:
        """Replaces the worker's last report. One with no models is forgotten."""
        self._expire(now)
        for name in self._by_model.keys() - {model.name for model in models}:
            self._by_model[name].pop(worker, None)
        for model in models:
            replica = self._by_model[model.name].setdefault(worker, _ReplicaIndex())
            replica.report(model.conversations)

    def note(
        self, worker: WorkerView, request: Request, finished: CachedConversation | None = None
    ) -> None:
        """The worker is computing this request's prompt, or has `finished` its turn."""
        if request.prefix_hashes and (replica := self._replica(worker, request.model)):
            prompt = CachedConversation(published(request.prefix_hashes), finished=False)
            replica.note((request.id, request.queued_at), finished or prompt)

    def expire_note(self, worker: WorkerView, request: Request, now: float) -> None:
        """The request has ended, so its note is needed only until the next report."""
        if replica := self._replica(worker, request.model):
            self._expiring.append((now + STATUS_LAG, replica, (request.id, request.queued_at)))
            if worker.name in request.lost_on:
                # The worker may be back before the notes expire, with none of what they describe.
                replica.drop_notes()
        self._expire(now)

    def drop_session_notes(self, worker: WorkerView, model: str, session: int) -> None:
        """The worker has cleared the session: of one model, or of all if `model` is empty."""
        for name in [model] if model else self._by_model:
            if replica := self._replica(worker, name):
                replica.drop_notes(session)

    def lookup(self, request: Request) -> dict[WorkerView, CacheHit]:
        replicas = self._by_model.get(request.model, {})
        found = (replica.find(worker, request) for worker, replica in replicas.items())
        hits = list(filter(None, found))
        if (kept := request.kept) and kept.worker in replicas:
            # Prefix hashes cover only the prompt, so no other worker can have more of this reply.
            others = {h.worker: CacheHit(h.worker, min(h.tokens, kept.tokens)) for h in hits}
            return others | {kept.worker: kept}
        # A conversation that has moved leaves older turns behind, which mustn't draw it back.
        latest = max((hit.tokens for hit in hits if hit.continues), default=0)
        return {h.worker: h._replace(continues=False) if h.tokens < latest else h for h in hits}

    def session(self, worker: WorkerView, model: str, session: int) -> CachedConversation | None:
        replica = self._replica(worker, model)
        return replica.session(session) if replica else None

    def has_prefix(self, worker: WorkerView, model: str, prefix_hash: int) -> bool:
        replica = self._replica(worker, model)
        return replica is not None and prefix_hash in replica.hashes

    def _replica(self, worker: WorkerView, model: str) -> "_ReplicaIndex | None":
        return self._by_model.get(model, {}).get(worker)

    def _expire(self, now: float) -> None:
        while self._expiring and self._expiring[0][0] < now:
            _, replica, attempt = self._expiring.popleft()
            replica.drop_note(attempt)


class _ReplicaIndex:
    def __init__(self) -> None:
        self.hashes: Counter[int] = Counter()
        self._reported: dict[Hashable, CachedConversation] = {}
        self._noted: dict[Hashable, CachedConversation] = {}
        # These two are derived on demand: conversations may share a last hash or a session.
        self._by_last_hash: dict[int, CachedConversation] | None = None
        self._by_session: dict[int, CachedConversation] = {}

    def report(self, conversations: Sequence[worker_pb2.Conversation]) -> None:
        """Only conversations that have changed are read."""
        current = {(it.id, it.tokens, it.session, it.bytes): it for it in conversations}
        for key in self._reported.keys() - current.keys():
            self._remove(self._reported.pop(key))
        for key, each in current.items():
            if key not in self._reported:
                session = each.session if each.HasField("session") else None
                found = CachedConversation(
                    tuple(each.marks), session, each.tokens, each.id, bytes=each.bytes
                )
                self._reported[key] = self._add(found)

    def note(self, attempt: Hashable, conversation: CachedConversation) -> None:
        self.drop_note(attempt)
        self._noted[attempt] = self._add(conversation)

    def drop_note(self, attempt: Hashable) -> None:
        if conversation := self._noted.pop(attempt, None):
            self._remove(conversation)

    def drop_notes(self, session: int | None = None) -> None:
        """All of them, or those of one session."""
        for attempt, conversation in list(self._noted.items()):
            if session in (None, conversation.session):
                self.drop_note(attempt)

    def find(self, worker: WorkerView, request: Request) -> CacheHit | None:
        tokens, prefixes = 0, request.prefix_hashes
        if prefixes and prefixes[0].hash in self.hashes:
            ends = self._derive()
            for prefix in reversed(prefixes):
                if not tokens and prefix.hash in self.hashes:
                    tokens = prefix.characters // CHARACTERS_PER_TOKEN
                if earlier := ends.get(prefix.hash):
                    return earlier.continued(worker, tokens)
        if request.session is not None and (earlier := self.session(request.session)):
            # A state that a caller uploaded may come with no hashes.
            unhashed = 0 if earlier.hashes else min(earlier.tokens, request.prompt_tokens)
            return earlier.continued(worker, max(tokens, unhashed))
        if not tokens:
            return None
        return CacheHit(worker, tokens, any(p.keyed and p.hash in self.hashes for p in prefixes))

    def session(self, session: int) -> CachedConversation | None:
        self._derive()
        return self._by_session.get(session)

    def _derive(self) -> dict[int, CachedConversation]:
        if self._by_last_hash is None:
            # Reports come last and so win: only they have the id that a transfer needs.
            known = [*self._noted.values(), *self._reported.values()]
            self._by_last_hash = {c.hashes[-1]: c for c in known if c.hashes and c.finished}
            self._by_session = {c.session: c for c in known if c.session is not None}
        return self._by_last_hash

    def _add(self, conversation: CachedConversation) -> CachedConversation:
        self.hashes.update(conversation.hashes)
        self._by_last_hash = None
        return conversation

    def _remove(self, conversation: CachedConversation) -> None:
        for each in conversation.hashes:
            self.hashes[each] -= 1
            if not self.hashes[each]:
                del self.hashes[each]
        self._by_last_hash = None
