"""OpenAI's options for sampling and structured output, with llama-server's and vLLM's extras."""

import math
import uuid
from copy import deepcopy
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field, Json

from layaway.router.api.http.bodies import Body, Count, Int32, Texts, TokenIds, json_text
from layaway.router.api.http.errors import BadRequest
from layaway.router.api.shapes.samplers import keep_only_stages
from layaway.shared import limits
from layaway.v1 import generation_pb2 as pb

_SAME_IN_PARAMS = (
    *("max_tokens", "min_tokens", "ignore_eos", "allowed_token_ids", "stop_token_ids"),
    *("dry_multiplier", "dry_base", "dry_allowed_length", "dry_penalty_last_n"),
    *("entropy_control", "speculation", "reasoning_budget"),
)
_RANDOM_SEED = -1
_MAX_BIASES = Field(max_length=1 << 18, fail_fast=True)

Schema = dict[str, Any]
Bias = Annotated[Literal[False] | float, Field(union_mode="smart")]
"""False bans the token."""


def check_copies(size: int) -> None:
    """Each choice is a copy of the request, and the size limit applies to their sum."""
    limits.check_size("the request, times its choices,", size, limits.MESSAGE_BYTES, "bytes")


def stop_strings(field: str, given: str | list[str]) -> list[str]:
    stops = [given] if isinstance(given, str) else given
    limits.check_size(field, len(stops), limits.STOPS, "entries")
    return list(filter(None, stops))


class NamedSchema(Body):
    value: Schema | None = Field(None, alias="schema")
    strict: bool = False


class ResponseFormat(NamedSchema):
    type: Literal["text", "json_object", "json_schema"] | None = None
    json_schema: NamedSchema = NamedSchema()

    def to_constraint(self) -> pb.Constraint | None:
        schema = self.value if self.json_schema.value is None else self.json_schema.value
        if self.type == "text" or (self.type is None and schema is None):
            return None
        if self.type == "json_object" and not schema:
            return pb.Constraint(json_object=True)
        if schema is not None:
            strict = self.strict or self.json_schema.strict
            return pb.Constraint(json_schema=json_text(schema), strict=strict)
        raise BadRequest("response_format.json_schema.schema is required", "response_format")


class StreamOptions(Body):
    include_usage: bool = False


class SamplingBody(Body):
    """The samplers that OpenAI's routes and Ollama's name as `Params` does."""

    temperature: float | None = None
    top_k: Int32 | None = None
    top_p: float | None = None
    min_p: float | None = None
    repeat_penalty: float | None = None
    repeat_last_n: Int32 | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    mirostat: Count | None = None
    mirostat_tau: float | None = None
    mirostat_eta: float | None = None


class GenerationBody(SamplingBody):
    unsupported = {
        "audio": (),
        "modalities": ([], ["text"]),
        "web_search_options": (),
        "functions": ([],),
        "function_call": ("none", "auto"),
        "suffix": ("",),
        "chat_template": ("",),
        "typical_p": (1,),
        "tfs_z": (1,),
        "top_a": (0,),
        "top_n_sigma": (-1, 0),
        "dynatemp_range": (0,),
        "xtc_probability": (0,),
        "grammar_lazy": (False,),
        "lora": ([],),
        "use_beam_search": (False,),
        "bad_words": ([],),
        "include_stop_str_in_output": (False,),
        "truncate_prompt_tokens": (),
        "prompt_logprobs": (),
        "guided_grammar": ("",),
        "structured_outputs": ({},),
    }

    model: str = ""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=limits.BATCH_REQUESTS)
    best_of: int | None = None

    max_tokens: Int32 | None = Field(
        None, validation_alias=AliasChoices("max_completion_tokens", "max_tokens", "n_predict")
    )
    min_tokens: Count | None = None
    reasoning_budget: Count | None = None
    stop: str | Texts = []
    stop_token_ids: TokenIds | None = None
    ignore_eos: bool | None = None

    seed: int = Field(_RANDOM_SEED, ge=-(1 << 63), lt=1 << 64)
    repeat_penalty: float | None = Field(
        None, validation_alias=AliasChoices("repeat_penalty", "repetition_penalty")
    )
    dry_multiplier: float | None = None
    dry_base: float | None = None
    dry_allowed_length: Count | None = None
    dry_penalty_last_n: Int32 | None = None
    dry_sequence_breakers: Literal[""] | Texts | Json[Texts] | None = None
    samplers: str | Texts = []
    logit_bias: (
        Annotated[dict[Count, Bias], _MAX_BIASES] | Annotated[list[tuple[Count, Bias]], _MAX_BIASES]
    ) = {}
    allowed_token_ids: TokenIds | None = None
    entropy_control: bool | None = None
    speculation: bool | None = None

    response_format: ResponseFormat = ResponseFormat()
    grammar: str = ""
    json_schema: Schema | None = Field(
        None, validation_alias=AliasChoices("json_schema", "guided_json")
    )
    guided_regex: str | None = None
    guided_choice: Texts | None = None

    session: str = ""
    device: str = ""
    prompt_cache_key: str = ""
    cache_salt: str = ""
    cache_prompt: bool = True
    service_tier: Any = None
    """Only "flex" means anything here."""

    def to_request(self, top_logprobs: int | None) -> pb.GenerateRequest:
        """The request without its prompt. `top_logprobs` is None for no logprobs at all."""
        if self.best_of not in (None, 1, self.n):
            raise BadRequest("best_of isn't supported here; leave it out", "best_of")
        params = self._params()
        if top_logprobs is not None:
            params.logprobs = True
            params.top_logprobs = top_logprobs
        return pb.GenerateRequest(
            model=self.model,
            params=params,
            constraint=self._constraint(),
            session=self.session,
            device=self.device,
            background=self.service_tier == "flex",
            prompt_cache_key=self.prompt_cache_key,
            cache_salt=self.cache_salt if self.cache_prompt else uuid.uuid4().hex,
        )

    def choices(self, request: pb.GenerateRequest) -> list[pb.GenerateRequest]:
        """`n` copies of the request. Each has its own seed, or their replies would be equal."""
        check_copies(request.ByteSize() * self.n)
        copies = [request, *(deepcopy(request) for _ in range(self.n - 1))]
        if self.seed != _RANDOM_SEED:
            for index, copy in enumerate(copies):
                copy.params.seed = (self.seed + index) % (1 << 64)
        return copies

    def _params(self) -> pb.Params:
        same = (*SamplingBody.model_fields, *_SAME_IN_PARAMS)
        params = pb.Params(**{name: getattr(self, name) for name in same})
        params.stop.extend(stop_strings("stop", self.stop))
        for token, bias in dict(self.logit_bias).items():
            params.logit_bias[token] = -math.inf if bias is False else bias
        if self.dry_sequence_breakers is not None:
            params.dry_sequence_breakers.extend(self.dry_sequence_breakers or [""])
        if names := self.samplers:
            keep_only_stages(params, names.split(";") if isinstance(names, str) else names)
        return params

    def _constraint(self) -> pb.Constraint | None:
        given = {}
        if constraint := self.response_format.to_constraint():
            given["response_format"] = constraint
        if self.json_schema is not None:
            given["json_schema"] = pb.Constraint(
                json_schema=json_text(self.json_schema), strict=False
            )
        if self.grammar:
            given["grammar"] = pb.Constraint(gbnf=self.grammar)
        if self.guided_regex is not None:
            given["guided_regex"] = pb.Constraint(regex=self.guided_regex)
        if self.guided_choice is not None:
            given["guided_choice"] = pb.Constraint(choices=pb.Choices(values=self.guided_choice))
        if len(given) > 1:
            raise BadRequest(f"set only one of {' and '.join(given)}", next(iter(given)))
        return next(iter(given.values()), None)
