"""What each key has used through this router, and the limits on that."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from copy import deepcopy

from layaway.router.requests.client_request import AnyRequest
from layaway.shared.errors import LayawayError, Overloaded
from layaway.shared.runtime.auth import Caller, PublicGate
from layaway.shared.settings.keys import KeyTerms
from layaway.v1.router_pb2 import KeyUsage

_MAX_SLOT_WAIT = 30


class Accounts:
    def __init__(self, gate: PublicGate, clock: Callable[[], float]) -> None:
        self._gate = gate
        self._clock = clock
        self._by_tenant: defaultdict[str, _Account] = defaultdict(_Account)

    @contextmanager
    def admitted(self, request: AnyRequest) -> Iterator[None]:
        """Surrounds a request's life. Raises Overloaded if its key is at a limit.

        Calls that run no model, such as Tokenize, are neither limited nor counted. A request that
        fails before its first token costs nothing.
        """
        if not request.needs_slot:
            yield
            return
        account = self._by_tenant[request.caller.tenant]
        refused = failed = False
        try:
            account.check(request, self._clock())
            account.unfinished.add(request)
            yield
        except LayawayError as error:
            refused, failed = isinstance(error, Overloaded), not request.written_tokens
            raise
        finally:
            account.unfinished.discard(request)
            account.ended.refused += refused
            account.ended.requests += not refused
            if not failed:
                account.charge(request, self._clock())

    def unfinished(self, caller: Caller) -> Iterable[AnyRequest]:
        return self._by_tenant[caller.tenant].unfinished

    def seen_by(self, caller: Caller) -> list[KeyUsage]:
        keys = (it for it in self._gate.callers if caller.operator or it.tenant == caller.tenant)
        return [self._by_tenant[key.tenant].usage(key) for key in keys]


class _Account:
    def __init__(self) -> None:
        self.unfinished: set[AnyRequest] = set()
        self.ended = KeyUsage()
        # A leaky bucket: each token adds to the debt, which drains at the key's rate.
        self._debt = 0.0
        self._drained_at = 0.0

    def check(self, request: AnyRequest, now: float) -> None:
        """The members of one batch don't count against each other, so a large one can get in."""
        terms = request.caller.terms
        others = (each for each in self.unfinished if not each.came_with(request))
        if (terms.max_slots or terms.tokens_per_minute) and not request.follows:
            self._drain(request.caller, now)
            self._check(terms, list(others))

    def _check(self, terms: KeyTerms, others: list[AnyRequest]) -> None:
        if terms.max_slots and len(others) >= terms.max_slots:
            raise Overloaded(
                f"this key may have {terms.max_slots} unfinished requests (max_slots), "
                f"and has {len(others)}",
                retry_after=min(_MAX_SLOT_WAIT, *map(_seconds_left, others)),
            )
        # A request gets in while any of the minute's tokens are left, and is never cut short.
        limit = terms.tokens_per_minute
        if limit and (excess := self._debt + sum(map(_expected_cost, others)) - limit) >= 0:
            wait = (excess + 1) * 60 / limit
            raise Overloaded(
                f"this key has used its {limit} tokens a minute (tokens_per_minute); "
                f"try again in {math.ceil(wait)} s",
                retry_after=wait,
            )

    def charge(self, request: AnyRequest, now: float) -> None:
        """For a request that has ended. Tokens from a cache are free."""
        usage, ended = request.usage(), self.ended
        written = max(usage.completion_tokens, request.written_tokens)
        self._drain(request.caller, now)
        self._debt += usage.prompt_tokens - usage.reused_tokens + written
        ended.pauses += request.pauses
        ended.prompt_tokens += usage.prompt_tokens
        ended.reused_tokens += usage.reused_tokens
        ended.completion_tokens += written

    def usage(self, key: Caller) -> KeyUsage:
        usage, terms = deepcopy(self.ended), key.terms
        usage.name, usage.weight = key.key_name, terms.weight
        usage.background = terms.priority == "background"
        usage.max_slots = terms.max_slots or 0
        usage.tokens_per_minute = terms.tokens_per_minute or 0
        usage.running = sum(each.placement is not None for each in self.unfinished)
        usage.waiting = len(self.unfinished) - usage.running
        for request in self.unfinished:
            usage.pauses += request.pauses
            usage.completion_tokens += request.written_tokens
        return usage

    def _drain(self, caller: Caller, now: float) -> None:
        limit = caller.terms.tokens_per_minute
        self._debt = max(0, self._debt - (now - self._drained_at) * limit / 60) if limit else 0
        self._drained_at = now


def _expected_cost(request: AnyRequest) -> int:
    """Counted at once, or a burst of requests would all get in before the first had ended."""
    prompt = max(0, request.prompt_tokens - request.first_cached_tokens)
    return prompt + max(request.expected_tokens, request.generated_tokens)


def _seconds_left(request: AnyRequest) -> float:
    replica = request.placement and request.placement.worker.replicas.get(request.model)
    if not (replica and replica.costs):
        return 1
    return max(0.1, request.load.decode * replica.costs.step_with(replica.slots))
