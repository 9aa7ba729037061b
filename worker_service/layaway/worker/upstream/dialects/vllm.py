"""vLLM's OpenAI-compatible server."""

import re
from collections.abc import Sequence

from layaway.shared.errors import TooLong
from layaway.v1 import generation_pb2 as pb
from layaway.worker.grammar.constraints import Choices, Constraint, Gbnf, Regex
from layaway.worker.reply.request import ReplyRequest
from layaway.worker.upstream.connection import Json, Refusal
from layaway.worker.upstream.dialects.base import (
    EMBEDS,
    GENERATES,
    Listing,
    UpstreamModel,
    UpstreamRequest,
    same_names,
)
from layaway.worker.upstream.dialects.openai import OpenAiDialect
from layaway.worker.upstream.dialects.tokenizing import TokenizingDialect

# vLLM doesn't say how many sequences it runs. It queues any that it has no room for.
_SLOTS = 64
_TOO_LONG = re.compile(
    r"context length is (\d+) tokens. However, your prompt contains (?:\D*(\d+) input)?"
)


class VllmDialect(TokenizingDialect):
    name = "vLLM"
    option_names = {
        **OpenAiDialect.option_names,
        **same_names("top_k min_p ignore_eos min_tokens stop_token_ids allowed_token_ids"),
        "repeat_penalty": "repetition_penalty",
        "reasoning_budget": "thinking_token_budget",
    }

    async def inspect(self, listing: Listing) -> UpstreamModel:
        """It has routes only for the one task that its model was started for."""
        embeds = await self._connection.has_route(f"{self._connection.api}/embeddings")
        model = UpstreamModel(
            listing.id,
            (EMBEDS if embeds else GENERATES) | {"tokenizer"},
            _SLOTS,
            context=listing.context,
            continues_text=not embeds,
        )
        return model if embeds else await self._with_prompt_format(model)

    async def tokenize(
        self, model: UpstreamModel, request: pb.TokenizeRequest
    ) -> pb.TokenizeResponse:
        if request.with_pieces or not request.parse_special:
            raise self.cannot("with_pieces, or tokenizing without parse_special")
        body = {
            "model": model.id,
            "prompt": request.text,
            "add_special_tokens": request.add_special,
        }
        return pb.TokenizeResponse(ids=await self._render(model, body))

    async def detokenize(self, model: UpstreamModel, ids: Sequence[int]) -> str:
        body = {"model": model.id, "tokens": list(ids)}
        answer = await self._connection.ask(f"{self._connection.root}/detokenize", body)
        return str(answer["prompt"])

    async def _render(self, model: UpstreamModel, chat: Json) -> Sequence[int]:
        answer = await self._connection.ask(f"{self._connection.root}/tokenize", chat)
        return list(map(int, answer["tokens"]))

    def _listing(self, entry: Json) -> Listing:
        return Listing(entry["id"], context=entry.get("max_model_len") or 0)

    def _common(self, request: UpstreamRequest) -> Json:
        return super()._common(request) | {"cache_salt": request.salt, "return_token_ids": True}

    def _completion(self, reply: ReplyRequest) -> Json:
        if reply.sampling.wants_logprobs:
            raise self.cannot("logprobs without messages")
        return {}

    def _constraint(self, constraint: Constraint) -> Json:
        match constraint:
            case Regex(pattern):
                return {"structured_outputs": {"regex": pattern}}
            case Choices(values):
                return {"structured_outputs": {"choice": values}}
            case Gbnf(text):
                return {"structured_outputs": {"grammar": text}}
        return super()._constraint(constraint)

    def _too_long(self, refusal: Refusal) -> TooLong | None:
        if not (match := _TOO_LONG.search(str(refusal.error["message"])[:1000])):
            return None
        context = int(match[1])
        return TooLong(max(context, int(match[2] or 0)), context)

    def _ids(self, choice: Json) -> Sequence[int]:
        return choice.get("token_ids") or ()
