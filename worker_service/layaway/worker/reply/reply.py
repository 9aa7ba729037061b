"""One reply in progress: logits in, tokens and output out."""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from enum import Enum, auto
from typing import NamedTuple

from layaway.shared.errors import InvalidArgument
from layaway.worker.backends.base import Vocabulary
from layaway.worker.chat.detokenizer import Detokenizer
from layaway.worker.chat.images import PromptTile
from layaway.worker.chat.layout import GrammarSource
from layaway.worker.chat.messages import ToolCall
from layaway.worker.chat.output_parser import Delta, OutputParser
from layaway.worker.grammar.guide import GrammarGuide
from layaway.worker.reply.reasoning import ReasoningBudget
from layaway.worker.reply.request import ReplyRequest
from layaway.worker.sampling.entropy import Trace
from layaway.worker.sampling.logprobs import Logprob
from layaway.worker.sampling.primitives import Row
from layaway.worker.sampling.sampler import Sampler


class FinishReason(Enum):
    STOP = auto()
    LENGTH = auto()
    TOOL_CALLS = auto()


class TokenLogprob(NamedTuple):
    token: int
    piece: bytes
    logprob: float
    top: tuple["TokenLogprob", ...]

    @classmethod
    def of(cls, logprob: Logprob, vocabulary: Vocabulary) -> "TokenLogprob":
        top = tuple(cls.of(each, vocabulary) for each in logprob.top)
        return cls(logprob.token, vocabulary.piece(logprob.token), logprob.value, top)


class Output(NamedTuple):
    """A token, and the text and tool calls that it made ready to send."""

    token: int
    delta: Delta
    logprob: TokenLogprob | None
    trace: Trace | None


class RunningReply:
    """Its output is a function of the request and the tokens alone, so any worker can resume it.

    Only one thread at a time may use it. With `max_tokens` 0 it is finished from the start.
    """

    def __init__(
        self,
        request: ReplyRequest,
        prompt: list[int],
        limit: int,
        *,
        detokenizer: Detokenizer,
        sampler: Sampler,
        guide: GrammarGuide | None,
        parser: OutputParser,
        reasoning: ReasoningBudget,
        grammar: GrammarSource,
        tiles: Sequence[PromptTile] = (),
    ) -> None:
        self.request = request
        self.prompt = prompt
        self.tiles = tiles
        self.grammar = grammar
        self.tokens: list[int] = []
        self.remaining = limit
        self.finish_reason = None if limit else FinishReason.LENGTH
        self.needs_logits = sampler.needs_logits
        self._detokenizer = detokenizer
        self._end_tokens = detokenizer.vocabulary.end_tokens
        self._sampler = sampler
        self._guide = guide
        self._parser = parser
        self._reasoning = reasoning
        self._deltas: list[Delta] = []
        self._replay = memoryview(array("L", request.resume_ids))  # Slices of it copy nothing.

    @property
    def finished(self) -> bool:
        return self.finish_reason is not None

    @property
    def stop(self) -> str:
        return self._parser.stop

    @property
    def forced_tokens(self) -> int:
        return self._guide.forced_count if self._guide else 0

    @property
    def reasoning_tokens(self) -> int:
        return self._reasoning.used

    @property
    def prepared(self) -> bool:
        """Its grammar has no slow work left to do for the next token."""
        skips_mask = self.finished or (bool(self._replay) and not self.needs_logits)
        return self._guide is None or skips_mask or self._guide.prepared

    def prepare(self) -> None:
        """Does that work now. Otherwise it is done when the next token needs it."""
        if self._guide and not self.prepared:
            self._guide.prepare()

    def whole(self) -> Delta:
        """All the output so far, that of replayed tokens included."""
        return join(self._deltas)

    def known(self) -> Sequence[int]:
        """The tokens that must come next: the rest of a replay, or else the forced ones."""
        if self.finish_reason:
            return ()
        if self._replay:
            return self._replay
        return self._forced()[: self.remaining]

    def guess(self) -> Sequence[int]:
        """Tokens that very likely follow the known ones: a draft that costs nothing to make."""
        if self._guide is None or self._replay or self._reasoning.forced or self.finish_reason:
            return ()
        return self._guide.guess()[: max(0, self.remaining - len(self._guide.forced))]

    def advance(self, logits: Row | None) -> Output | None:
        """Commits the next known token, or else one sampled from `logits`, which it overwrites.

        A known token needs no logits unless `needs_logits`. A replayed one has no output.
        """
        if self.finish_reason:
            raise ValueError("the reply has finished")
        known = self._replay or self._forced()
        sampled = self._sampler.choose(logits, known[0] if known else None)
        self._sampler.commit(sampled)
        self.tokens.append(sampled.token)
        self.remaining -= 1
        delta = self._write(sampled.token)
        self._reasoning.count(sampled.token, delta)

        if self._replay:
            self._replay = self._replay[1:]
            if self._replay and self.finish_reason:
                raise InvalidArgument(
                    f"resume_ids has {len(self.request.resume_ids)} tokens, "
                    f"but the reply ends after {len(self.tokens)}"
                )
            return None
        traced = sampled.controller if self.request.sampling.entropy_trace else None
        vocabulary = self._detokenizer.vocabulary
        logprob = TokenLogprob.of(sampled.logprob, vocabulary) if sampled.logprob else None
        return Output(sampled.token, delta, logprob, traced.trace if traced else None)

    def _forced(self) -> Sequence[int]:
        return self._reasoning.forced or (self._guide.forced if self._guide else ())

    def _write(self, token: int) -> Delta:
        stopped = token in self.request.stop_token_ids and token not in self._end_tokens
        delta = self._parser.feed(b"" if stopped else self._detokenizer[token])
        ended = token in self._end_tokens or (self._guide is not None and self._guide.complete)
        if not (ended or stopped or self._parser.stop or self.remaining == 0):
            self._deltas.append(delta)
            return delta
        delta = join([delta, self._parser.finish()])
        self._deltas.append(delta)
        if stopped or self._parser.stop:
            self.finish_reason = FinishReason.STOP
        elif not ended:
            self.finish_reason = FinishReason.LENGTH
        elif any(each.tool_calls for each in self._deltas):
            self.finish_reason = FinishReason.TOOL_CALLS
        else:
            self.finish_reason = FinishReason.STOP
        return delta


def join(deltas: Sequence[Delta]) -> Delta:
    if len(deltas) == 1:
        return deltas[0]
    return Delta(
        "".join(delta.text for delta in deltas),
        "".join(delta.reasoning for delta in deltas),
        _join_calls(part for delta in deltas for part in delta.tool_calls),
    )


def _join_calls(parts: Iterable[ToolCall]) -> tuple[ToolCall, ...]:
    calls = defaultdict(list)
    for part in parts:
        calls[part.index].append(part)
    return tuple(
        ToolCall(call[0].id, call[0].name, "".join(part.arguments for part in call), index)
        for index, call in calls.items()
    )
