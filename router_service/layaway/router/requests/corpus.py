"""Embed and Rerank, whose inputs are cut into parts that are placed and retried one by one."""

import asyncio
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from layaway.router.fleet.registry import Fleet
from layaway.router.requests.client_request import UnaryRequest
from layaway.router.requests.loop import RequestLoop
from layaway.shared import limits
from layaway.shared.errors import TooLong
from layaway.shared.prefix_hashes import CHARACTERS_PER_TOKEN
from layaway.shared.ranking import best_first
from layaway.shared.runtime.auth import Caller
from layaway.v1 import generation_pb2 as pb

_MAX_PART_INPUTS = 512
"""Their vectors fit in one message, even at 4,096 dimensions."""
_MIN_PART_TOKENS = 2048
_PARTS_PER_WORKER = 8
"""Several, so that a faster worker can take more of them."""


class _Kind(NamedTuple):
    rpc: str
    field: str
    capability: str


class _Answer(NamedTuple):
    start: int
    response: Any
    worker: str


_EMBED = _Kind("Embed", "inputs", "embeddings")
_RERANK = _Kind("Rerank", "documents", "reranking")


class CorpusCalls:
    """Each method also returns the names of the workers that took part."""

    def __init__(self, fleet: Fleet, loop: RequestLoop) -> None:
        self._fleet = fleet
        self._loop = loop

    async def embed(
        self, request: pb.EmbedRequest, caller: Caller
    ) -> tuple[pb.EmbedResponse, list[str]]:
        limits.check_embed(request)
        sizes = [estimate_tokens(each) for each in request.inputs]
        answers = await self._spread(_EMBED, request, sizes, caller)
        whole: pb.EmbedResponse = answers[0].response
        for answer in answers[1:]:
            whole.embeddings.extend(answer.response.embeddings)
            whole.prompt_tokens += answer.response.prompt_tokens
        return whole, [answer.worker for answer in answers]

    async def rerank(
        self, request: pb.RerankRequest, caller: Caller
    ) -> tuple[pb.RerankResponse, list[str]]:
        limits.check_rerank(request)
        query = len(request.query)
        sizes = [(query + len(each)) // CHARACTERS_PER_TOKEN for each in request.documents]
        answers = await self._spread(_RERANK, request, sizes, caller)
        results = (
            pb.RankedDocument(index=answer.start + each.index, score=each.score)
            for answer in answers
            for each in answer.response.results
        )
        whole = pb.RerankResponse(
            model=answers[0].response.model,
            results=best_first(results, request.top_n),
            prompt_tokens=sum(answer.response.prompt_tokens for answer in answers),
        )
        return whole, [answer.worker for answer in answers]

    async def _spread(
        self, kind: _Kind, request: Any, sizes: Sequence[int], caller: Caller
    ) -> list[_Answer]:
        """The first part goes alone if it settles the model, which all parts must share."""
        workers = 1 if request.device else max(len(self._fleet.views), 1)
        parts = list(_parts(sizes, workers))
        options = {field.name: value for field, value in request.ListFields()}
        inputs = options.pop(kind.field)
        room, served = asyncio.Semaphore(workers), False

        async def run(part: slice) -> _Answer:
            nonlocal served
            async with room:
                message = type(request)(**options, **{kind.field: inputs[part]})
                tokens = sum(sizes[part])
                answer = await self._run(kind, message, part.start, tokens, caller, served)
                served = True
                return answer

        answers = []
        if request.model in ("", "auto") or len(parts) == 1:
            answers.append(await run(parts.pop(0)))
            options["model"] = answers[0].response.model
        tasks = [asyncio.create_task(run(part)) for part in parts]
        try:
            return answers + await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def _run(
        self, kind: _Kind, message: Any, start: int, tokens: int, caller: Caller, follows: bool
    ) -> _Answer:
        needs, device = frozenset({kind.capability}), message.device
        part = UnaryRequest(
            kind.rpc, message, caller, needs=needs, device=device, prompt_tokens=tokens
        )
        part.follows = follows
        try:
            return _Answer(start, await self._loop.run(part), part.worker_name)
        except TooLong as error:
            # Only a worker's own refusal says which input it was, and it counts from this part.
            for refusal in reversed(part.refusals.values()):
                if isinstance(refusal, TooLong) and refusal.index is not None:
                    index = start + refusal.index
                    raise TooLong(error.tokens, error.context, error.limit, index) from None
            raise


def estimate_tokens(given: pb.Input | pb.EvaluateLogprobsRequest) -> int:
    return len(given.token_ids) + len(given.text) // CHARACTERS_PER_TOKEN


def _parts(sizes: Sequence[int], workers: int) -> Iterator[slice]:
    """Runs of inputs with about equal numbers of tokens."""
    total = sum(sizes)
    most = max(total // (workers * _PARTS_PER_WORKER), _MIN_PART_TOKENS) if workers > 1 else total
    start = tokens = 0
    for at, size in enumerate(sizes):
        if at > start and (tokens + size > most or at - start == _MAX_PART_INPUTS):
            yield slice(start, at)
            start, tokens = at, 0
        tokens += size
    yield slice(start, len(sizes))
