"""Settles what scheduling needs to know of a request: its model, class and expected length.

The scorer is asked only where its answer could change something, and no request fails without it.
"""

from collections.abc import Callable, Sequence
from functools import partial
from hashlib import blake2b
from time import monotonic

from cachetools import LRUCache

from layaway.router.fleet.registry import Fleet
from layaway.router.fleet.scorer_client import Classification, ScorerClient
from layaway.router.requests.client_request import AnyRequest
from layaway.router.requests.generation import GenerationRequest
from layaway.router.scheduling.cost_model import CacheHit
from layaway.router.scheduling.filters import (
    check_possible,
    first_capable_model,
    is_wrong_model,
    screen,
)
from layaway.router.scheduling.lengths import Lengths
from layaway.router.scheduling.scheduler import Scheduler
from layaway.shared.questions import MAX_STATE_CHARACTERS, describe_device
from layaway.shared.settings import Settings
from layaway.shared.settings.router import Rule, applicable_rules, first_matching_rule
from layaway.v1 import generation_pb2 as pb

# Below this limit on a reply, in tokens, its class says nothing worth asking for.
_SHORT_ANYWAY = 16
_MAX_DEVICES = 100
_CACHED_ANSWERS = 4096


class RequestClassifier:
    def __init__(
        self, settings: Settings, fleet: Fleet, scheduler: Scheduler, scorer: ScorerClient
    ) -> None:
        self._settings = settings
        self._fleet = fleet
        self._scheduler = scheduler
        self._scorer = scorer
        self._lengths = Lengths()
        # The scorer's answers by a hash of the question, so a conversation is asked about once.
        self._classes = LRUCache[bytes, Classification](_CACHED_ANSWERS)
        self._devices = LRUCache[bytes, str](_CACHED_ANSWERS)

    async def classify(self, request: AnyRequest, explain: bool = False) -> None:
        """With `explain`, the class is found even where it can change nothing."""
        request.model = "" if request.model == "auto" else self._fleet.resolve(request.model)
        if "embeddings" in request.needs:
            request.model = request.model or self._settings.embedding_model or ""
        request.model_is_open = not request.model
        if not isinstance(request, GenerationRequest):
            await self._choose_model(request)
            return

        effort_is_open = bool(request.message.messages) and not request.message.reasoning_effort
        rules = applicable_rules(
            self._fleet.settings.rules, request.model, request.device, effort_is_open
        )
        if asked := any(rule.request_class for rule in rules):
            await self._find_class(request, partial(_rules_differ, rules))
        _apply_first_rule(request, rules)
        await self._choose_model(request)
        self._find_kept_kv(request)
        if self._settings.policy == "laya" and not request.device:
            await self._let_laya_choose(request)
        if not asked and (explain or self._class_may_place(request)):
            asked = True
            await self._find_class(request, partial(self._workers_differ, request), explain)

        request.expected_tokens = self._expected_tokens(request, request.classification.name)
        if asked and not request.classification.name and self._scorer.problem:
            request.caveat = request.caveat or f"no class, as {self._scorer.problem}"

    def reconsider_model(self, request: AnyRequest) -> None:
        """What a model can do is known only once a worker has read it, so a choice may be wrong."""
        workers = self._fleet.views
        if request.model_is_open and not request.begun_on and is_wrong_model(request, workers):
            wrong, request.model = request.model, first_capable_model(request, workers)
            if request.model != wrong:
                request.refusals.clear()

    async def classify_queued(self, request: AnyRequest) -> None:
        """For a request that has to wait, whose class then decides its place in the queue."""
        if not isinstance(request, GenerationRequest) or request.under_way:
            return
        if request.classification.name or not _length_is_open(request.message):
            return
        await self._find_class(request, lambda _: False)
        if request.classification.name:
            request.expected_tokens = self._expected_tokens(request, request.classification.name)
            request.caveat = request.caveat if self._settings.policy == "laya" else ""
            self._scheduler.reorder()

    def learn(self, request: AnyRequest) -> None:
        """Takes a finished reply's length into account for later ones of its class."""
        if isinstance(request, GenerationRequest) and not request.message.params.ignore_eos:
            tokens = request.result.usage.completion_tokens
            ended = request.result.finish_reason != pb.FINISH_REASON_LENGTH
            self._lengths.learn(request.model, request.classification.name, tokens, ended)

    async def _choose_model(self, request: AnyRequest) -> None:
        await self._fleet.wait_for_models()
        named = self._fleet.resolve(request.model) if request.model else ""
        request.model = named or first_capable_model(request, self._fleet.views)
        self.reconsider_model(request)

    def _find_kept_kv(self, request: GenerationRequest) -> None:
        """A client that resumes is quicker than the status that would show its reply's KV."""
        if request.message.resume_ids:
            named = (
                each for each in self._fleet.views if each.name == request.message.resume_worker
            )
            if worker := next(named, None):
                request.kept = CacheHit(worker, request.prompt_tokens, continues=True)

    async def _find_class(
        self,
        request: GenerationRequest,
        doubt_matters: Callable[[Classification], bool],
        wait_for_start: bool = True,
    ) -> None:
        """Asks the first tier, and then Laya if the first tier is unsure and that matters."""
        text, key = _opening(request.message), _cache_key(request)
        if not (found := self._classes.get(key)):
            ask = partial(self._scorer.classify, text, request.caller, wait_for_start)
            found = await ask()
            if found.unsure and doubt_matters(found):
                found = settled if (settled := await ask(ask_laya=True)).name else found
            if found.name:
                self._classes[key] = found
        request.classification = found

    async def _let_laya_choose(self, request: GenerationRequest) -> None:
        check_possible(request, self._fleet.views)
        workers = screen(request, self._fleet.views, monotonic()).eligible[:_MAX_DEVICES]
        devices = {worker.name: describe_device(worker.device) for worker in workers}
        text, key = _opening(request.message), _cache_key(request, *devices)
        if not (devices and text):
            return
        choice = self._devices.get(key)
        if choice := choice or await self._scorer.choose_device(text, devices, request.caller):
            self._devices[key] = request.preferred = choice
            request.why_preferred = "Laya chose it"
        else:
            request.caveat = f"routed by load, as {self._scorer.problem}"

    def _expected_tokens(self, request: GenerationRequest, request_class: str) -> int:
        params = request.message.params
        limit = params.max_tokens if params.max_tokens > 0 else None
        if limit and params.ignore_eos:
            expected = limit
        else:
            least = min(params.min_tokens, limit or params.min_tokens)
            expected = max(least, self._lengths.expected(request.model, request_class, limit))
        return max(1, expected - len(request.message.resume_ids))

    def _class_may_place(self, request: GenerationRequest) -> bool:
        if self._settings.policy != "fastest" or request.device:
            return False
        replicas = sum(request.model in worker.replicas for worker in self._fleet.views)
        return replicas > 1 and _length_is_open(request.message)

    def _workers_differ(self, request: GenerationRequest, found: Classification) -> bool:
        lengths = [self._expected_tokens(request, name) for name in found.plausible]
        return len(lengths) > 1 and self._scheduler.length_matters(request, lengths)


def _apply_first_rule(request: GenerationRequest, rules: Sequence[Rule]) -> None:
    found = request.classification
    if rule := first_matching_rule(rules, found.name, found.confidence):
        request.model = request.model or rule.model or ""
        # A reply that is being resumed must keep the prompt that it began with.
        is_settled = request.message.reasoning_effort or request.message.resume_ids
        if rule.reasoning_effort and not is_settled:
            request.message.reasoning_effort = rule.reasoning_effort
        if rule.device and not request.device:
            request.preferred = rule.device
            request.why_preferred = (
                f"the rule for {rule.request_class or 'other requests'} picks it"
            )


def _rules_differ(rules: Sequence[Rule], found: Classification) -> bool:
    """Whether another plausible class, or more confidence, would match another rule."""
    rule = first_matching_rule(rules, found.name, found.confidence)
    others = [first_matching_rule(rules, name, 1) for name in found.plausible]
    return not others or any(other != rule for other in others)


def _opening(message: pb.GenerateRequest) -> str:
    """The text that names a conversation's class. It is the same on every turn."""
    asked = (each.content for each in message.messages if each.role == "user")
    return next(asked, message.prompt or message.infill.prefix)[:MAX_STATE_CHARACTERS]


def _cache_key(request: GenerationRequest, *options: str) -> bytes:
    parts = (request.caller.tenant, _opening(request.message), *options)
    return blake2b("\0".join(parts).encode(), digest_size=16).digest()


def _length_is_open(message: pb.GenerateRequest) -> bool:
    fixed = message.params.ignore_eos or 0 < message.params.max_tokens <= _SHORT_ANYWAY
    return not (fixed or message.token_ids)
