"""What the adapter needs of any kind of upstream."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar

from pydantic import Field
from pydantic.dataclasses import dataclass as checked_dataclass

from layaway.shared.errors import Unimplemented
from layaway.v1 import generation_pb2 as pb
from layaway.worker.reply.request import ReplyRequest
from layaway.worker.sampling.params import SamplingParams
from layaway.worker.upstream.connection import Connection, Json

_DEFAULTS = SamplingParams()
# Seeds of 32 bits suit every server, and llama.cpp takes the largest to mean a random one.
_SEEDS = (1 << 32) - 1
_STRONGEST_BIAS = 100

_Count = Annotated[int, Field(ge=0, lt=1 << 32)]
_Label = Annotated[str, Field(pattern=r"^[ -~]{0,200}$")]

GENERATES = frozenset({"streaming", "raw_completion", "grammar", "logprobs", "prompt_caching"})
EMBEDS = frozenset({"embeddings"})


@dataclass(frozen=True)
class Listing:
    """What the list of models says of one. The model is inspected again when this changes."""

    id: str
    loaded: bool = True
    context: int = 0
    details: Json = field(default_factory=dict)


@checked_dataclass(frozen=True)
class UpstreamModel:
    """The fields mean what their namesakes in `layaway.v1.ModelStatus` do; 0 is unknown.

    They come from the upstream, so they are checked before any status has to hold them.
    """

    id: str
    capabilities: frozenset[str]
    slots: _Count
    loaded: bool = True
    context: _Count = 0
    shape: _Label = ""
    architecture: _Label = ""
    parameters: Annotated[int, Field(ge=0, lt=1 << 63)] = 0
    quantization: _Label = ""
    chat_template: str = ""
    calls_tools: bool = True
    thinks: bool = False
    prompt_format: str = ""
    continues_text: bool = False


@dataclass(frozen=True)
class UpstreamRequest:
    model: UpstreamModel
    reply: ReplyRequest
    salt: str = ""
    """Equal for the requests that may share a cache."""
    resume_text: str = ""


@dataclass
class ReplyChunk:
    """One event of an upstream's stream."""

    token: pb.Token = field(default_factory=pb.Token)
    written: int = 0
    """The tokens written so far, from a server that may leave some ids out."""
    finish_reason: pb.FinishReason.ValueType = pb.FINISH_REASON_UNSPECIFIED
    usage: pb.Usage | None = None
    prefill_seconds: float = 0
    """By the server's own clock, which leaves out queueing and loading."""


class Dialect(ABC):
    """Its methods raise Unimplemented for what the upstream can't honour."""

    name: ClassVar[str]
    answers_while_busy: ClassVar[bool] = True
    """It lists its models while it computes, so silence means that it is lost."""
    option_names: ClassVar[Mapping[str, str]]
    """The parameters that it takes: its own name for each, by ours."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    @abstractmethod
    async def list_models(self) -> list[Listing]: ...

    @abstractmethod
    async def inspect(self, listing: Listing) -> UpstreamModel:
        """It never makes the upstream load the model."""

    @abstractmethod
    def generate(self, request: UpstreamRequest) -> AsyncGenerator[ReplyChunk, None]: ...

    @abstractmethod
    async def embed(
        self, model: UpstreamModel, texts: Sequence[str], truncate: bool
    ) -> tuple[list[list[float]], int]:
        """The vectors, and the tokens read."""

    def cannot(self, what: str) -> Unimplemented:
        return Unimplemented(f"upstream {self._connection.name} ({self.name}) can't honour {what}")

    def _options(self, reply: ReplyRequest) -> Json:
        """Those that the caller chose. The upstream's own defaults fill in the rest."""
        chosen: dict[str, Any] = {
            name: getattr(reply.sampling, name) for name in reply.sampling_set
        }
        chosen |= {
            "seed": reply.sampling.seed % _SEEDS,
            "max_tokens": reply.max_tokens,
            "reasoning_budget": reply.reasoning_budget,
            "stop": list(reply.stop) or None,
            "stop_token_ids": sorted(reply.stop_token_ids) or None,
            "allowed_token_ids": sorted(reply.sampling.allowed_token_ids) or None,
            "logit_bias": _biases(reply.sampling.logit_bias) or None,
            "logprobs": None,
            "top_logprobs": None,
        }
        options = {}
        for name, value in chosen.items():
            if value is None:
                continue
            if name in self.option_names:
                options[self.option_names[name]] = value
            elif name == "reasoning_budget" or (value and value != getattr(_DEFAULTS, name, None)):
                raise self.cannot(name)
        return options


def same_names(names: str) -> dict[str, str]:
    return {name: name for name in names.split()}


def read_logprob(entry: Json, alternatives: int) -> pb.TokenLogprob:
    piece = bytes(list(entry["bytes"])) if entry.get("bytes") else entry["token"].encode()
    top = [read_logprob(each, 0) for each in (entry.get("top_logprobs") or [])[:alternatives]]
    return pb.TokenLogprob(id=entry.get("id", 0), piece=piece, logprob=entry["logprob"], top=top)


def _biases(biases: Mapping[int, float]) -> dict[str, float]:
    limit = _STRONGEST_BIAS
    return {str(token): max(-limit, min(bias, limit)) for token, bias in biases.items()}
