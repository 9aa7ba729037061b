"""llama.cpp's server, with one model or as a router of several."""

from collections.abc import Sequence
from dataclasses import replace
from urllib.parse import urlencode

from layaway.shared.errors import ModelUnavailable, TooLong
from layaway.shared.settings.models import DEFAULT_SLOTS
from layaway.v1 import generation_pb2 as pb
from layaway.worker.chat.messages import Message, Role
from layaway.worker.chat.options import PromptOptions
from layaway.worker.grammar.constraints import Choices, Constraint, Gbnf, JsonSchema, literal
from layaway.worker.reply.request import ReplyRequest
from layaway.worker.upstream.connection import Json, Refusal
from layaway.worker.upstream.dialects.base import (
    EMBEDS,
    GENERATES,
    Listing,
    ReplyChunk,
    UpstreamModel,
    UpstreamRequest,
    same_names,
)
from layaway.worker.upstream.dialects.openai import OpenAiDialect, logprobs_in
from layaway.worker.upstream.dialects.tokenizing import TokenizingDialect

# A token's id comes only with its probability, which is cheapest after sampling. The id of a token
# that releases no text is left out, and the count in the timings shows when that has happened.
_WITH_IDS = {"n_probs": 1, "post_sampling_probs": True, "timings_per_token": True}
_UNFINISHED = ReplyRequest(
    messages=(Message(Role.USER, "Count."), Message(Role.ASSISTANT, "One, two, ")),
    prompt_options=PromptOptions(continue_final_message=True),
)


class LlamaServerDialect(TokenizingDialect):
    name = "llama-server"
    # Some versions promise to, and then close it. A request sent in between would be lost.
    keeps_alive = False
    option_names = {
        **OpenAiDialect.option_names,
        **same_names("top_k min_p repeat_penalty repeat_last_n ignore_eos"),
        **same_names("mirostat mirostat_tau mirostat_eta dry_multiplier dry_base"),
        **same_names("dry_allowed_length dry_penalty_last_n dry_sequence_breakers"),
        "reasoning_budget": "reasoning_budget_tokens",
    }

    async def inspect(self, listing: Listing) -> UpstreamModel:
        embeds = listing.details["embeds"]
        if embeds is None:
            embeds = await self._connection.has_route(f"{self._connection.api}/embeddings")
        capabilities = (EMBEDS if embeds else GENERATES) | {"tokenizer"}
        model = UpstreamModel(listing.id, capabilities, DEFAULT_SLOTS, listing.loaded)
        if not listing.loaded:
            return model
        query = urlencode({"model": listing.id, "autoload": "false"})
        props = await self._connection.ask(f"{self._connection.root}/props?{query}")
        meta = listing.details["meta"]
        model = replace(
            model,
            slots=props["total_slots"],
            context=props["default_generation_settings"]["n_ctx"],
            shape=f"{meta.get('n_params')} weights, {meta.get('n_vocab')} tokens",
            parameters=meta.get("n_params", 0),
            quantization=meta.get("ftype", ""),
            chat_template=props.get("chat_template", ""),
            calls_tools=props.get("chat_template_caps", {}).get("supports_tool_calls", True),
        )
        if embeds:
            return model
        model = replace(model, continues_text=await self._continues(model))
        return await self._with_prompt_format(model)

    async def tokenize(
        self, model: UpstreamModel, request: pb.TokenizeRequest
    ) -> pb.TokenizeResponse:
        body = {
            "model": model.id,
            "content": request.text,
            "add_special": request.add_special,
            "parse_special": request.parse_special,
            "with_pieces": request.with_pieces,
        }
        tokens = (await self._connection.ask(f"{self._connection.root}/tokenize", body))["tokens"]
        if not request.with_pieces:
            return pb.TokenizeResponse(ids=tokens)
        pieces = (each["piece"] for each in tokens)
        return pb.TokenizeResponse(
            ids=[each["id"] for each in tokens],
            pieces=[it.encode() if isinstance(it, str) else bytes(list(it)) for it in pieces],
        )

    async def detokenize(self, model: UpstreamModel, ids: Sequence[int]) -> str:
        body = {"model": model.id, "tokens": list(ids)}
        answer = await self._connection.ask(f"{self._connection.root}/detokenize", body)
        return str(answer["content"])

    async def _render(self, model: UpstreamModel, chat: Json) -> Sequence[int]:
        text = await self._apply_template(chat)
        return await self.prompt_ids(model, ReplyRequest(prompt=text))

    async def _apply_template(self, chat: Json) -> str:
        answer = await self._connection.ask(f"{self._connection.root}/apply-template", chat)
        return str(answer["prompt"])

    async def _continues(self, model: UpstreamModel) -> bool:
        """That depends on the server's version and flags, and on the template."""
        try:
            prompt = await self._apply_template({"model": model.id} | self._chat(_UNFINISHED))
        except (Refusal, ModelUnavailable):
            return False
        return prompt.endswith(_UNFINISHED.messages[-1].content)

    def _listing(self, entry: Json) -> Listing:
        """Only a router gives a status, with the arguments that it starts the model with."""
        status = entry.get("status") or {}
        embeds = bool({"--embedding", "--embeddings"} & {*status.get("args", ())})
        details = {"meta": entry.get("meta") or {}, "embeds": embeds if status else None}
        return Listing(entry["id"], status.get("value", "loaded") == "loaded", details=details)

    def _common(self, request: UpstreamRequest) -> Json:
        reply = request.reply
        resumable = not (reply.tools or reply.constraint or reply.sampling.wants_logprobs)
        return super()._common(request) | (_WITH_IDS if resumable else {})

    def _completion(self, reply: ReplyRequest) -> Json:
        return self._logprobs(reply.sampling.top_logprobs) if reply.sampling.wants_logprobs else {}

    def _logprobs(self, alternatives: int) -> Json:
        return {"n_probs": max(1, alternatives), "timings_per_token": True}

    def _constraint(self, constraint: Constraint) -> Json:
        match constraint:
            case JsonSchema(schema):
                return {"json_schema": schema}
            case Gbnf(text):
                return {"grammar": text}
            case Choices(values):
                return {"grammar": f"root ::= {' | '.join(map(literal, values))}"}
        return super()._constraint(constraint)

    def _too_long(self, refusal: Refusal) -> TooLong | None:
        if refusal.error.get("type") != "exceed_context_size_error":
            return None
        return TooLong(int(refusal.error["n_prompt_tokens"]), int(refusal.error["n_ctx"]))

    def _chunk(self, event: Json, reply: ReplyRequest) -> ReplyChunk:
        chunk, timings = super()._chunk(event, reply), event.get("timings") or {}
        chunk.written = timings.get("predicted_n", 0)
        chunk.prefill_seconds = timings.get("prompt_ms", 0) / 1000
        return chunk

    def _ids(self, choice: Json) -> Sequence[int]:
        return [entry["id"] for entry in logprobs_in(choice)]
