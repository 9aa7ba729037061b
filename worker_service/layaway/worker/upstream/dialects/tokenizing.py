"""Servers that lend their tokenizer and take token ids, and so can resume a reply exactly."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace

from layaway.shared.errors import ModelUnavailable, TooLong, Unimplemented
from layaway.v1 import generation_pb2 as pb
from layaway.worker.chat.prompt_format import SAMPLES, prompt_format
from layaway.worker.reply.request import ReplyRequest
from layaway.worker.upstream.connection import Json
from layaway.worker.upstream.dialects.base import UpstreamModel, UpstreamRequest
from layaway.worker.upstream.dialects.openai import OpenAiDialect


class TokenizingDialect(OpenAiDialect):
    answers_while_busy = True

    @abstractmethod
    async def tokenize(
        self, model: UpstreamModel, request: pb.TokenizeRequest
    ) -> pb.TokenizeResponse:
        """Only the ids and the pieces are filled in."""

    @abstractmethod
    async def detokenize(self, model: UpstreamModel, ids: Sequence[int]) -> str: ...

    @abstractmethod
    async def _render(self, model: UpstreamModel, chat: Json) -> Sequence[int]: ...

    async def prompt_ids(
        self, model: UpstreamModel, reply: ReplyRequest, add_generation_prompt: bool = True
    ) -> Sequence[int]:
        if reply.messages:
            opening = {"model": model.id, "add_generation_prompt": add_generation_prompt}
            return await self._render(model, opening | self._chat(reply))
        if reply.token_ids:
            return reply.token_ids
        request = pb.TokenizeRequest(text=reply.prompt, add_special=True, parse_special=True)
        return (await self.tokenize(model, request)).ids

    async def _with_prompt_format(self, model: UpstreamModel) -> UpstreamModel:
        try:
            ids = [await self.prompt_ids(model, ReplyRequest(messages=each)) for each in SAMPLES]
        except (Unimplemented, ModelUnavailable):
            return model
        return replace(model, prompt_format=prompt_format(ids))

    async def _body(self, request: UpstreamRequest) -> tuple[str, Json]:
        """A raw prompt, and a conversation that is resumed, go to the server as token ids."""
        model, reply = request.model, request.reply
        if reply.messages and not reply.resume_ids:
            return await super()._body(request)
        if (
            reply.resume_ids
            and await self.detokenize(model, reply.resume_ids) != request.resume_text
        ):
            raise self.cannot("resume_ids that don't spell resume_text")
        ids = [*await self.prompt_ids(model, reply), *reply.resume_ids]
        body = self._common(request) | self._completion(reply) | {"prompt": ids}
        if model.context:
            if len(ids) >= model.context:
                raise TooLong(len(ids), model.context)
            # With no limit, vLLM's completions end after 16 tokens.
            body["max_tokens"] = min(reply.max_tokens or model.context, model.context - len(ids))
        return "completions", body

    @abstractmethod
    def _completion(self, reply: ReplyRequest) -> Json:
        """What a completion needs beside its prompt."""
