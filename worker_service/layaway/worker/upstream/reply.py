"""Turns an upstream's chunks into our tokens and result, and checks what can be checked."""

import json
import secrets

from layaway.shared import limits
from layaway.shared.errors import Aborted, Unavailable
from layaway.v1 import generation_pb2 as pb
from layaway.worker.grammar.constraints import JsonSchema
from layaway.worker.upstream.dialects.base import ReplyChunk, UpstreamRequest

_MAX_BYTES = limits.MESSAGE_BYTES // 2
"""The whole reply has to fit in the message that ends it."""


class UpstreamReply:
    """Tokens carry ids only for as long as none has been missed."""

    def __init__(self, request: UpstreamRequest, upstream: str) -> None:
        self.written = 0
        """Its tokens so far. Where the upstream doesn't count them, each chunk is taken for one."""
        self.prefill_seconds = 0.0
        self.request = request
        self._upstream = upstream
        self._text = [request.resume_text]
        self._reasoning: list[str] = []
        self._calls: list[tuple[pb.ToolCall, list[str]]] = []
        """Each call's first part, and all the parts of its arguments."""
        self._places: dict[int, int] = {}
        """The place in `_calls` of each of the upstream's own indexes."""
        self._unsent_ids: list[int] = []
        self._ids_seen = self._bytes = 0
        self._finish_reason = pb.FINISH_REASON_UNSPECIFIED
        self._usage: pb.Usage | None = None

    def add(self, chunk: ReplyChunk) -> pb.Token | None:
        """Returns what the chunk releases, if anything."""
        token = chunk.token
        self._finish_reason = self._finish_reason or chunk.finish_reason
        self._usage = chunk.usage or self._usage
        self.prefill_seconds = chunk.prefill_seconds or self.prefill_seconds
        has_output = bool(token.text or token.reasoning or token.tool_calls)
        self.written = chunk.written or self.written + (len(token.ids) or has_output)
        self._ids_seen += len(token.ids)
        self._unsent_ids += token.ids
        self._bytes += token.ByteSize() - sum(each.ByteSize() for each in token.logprobs)
        if self._bytes > _MAX_BYTES:
            raise self._failure(f"wrote a reply of over {_MAX_BYTES} bytes")

        calls = [part for part in map(self._add_call, token.tool_calls) if part]
        if not (token.text or token.reasoning or calls or token.logprobs):
            return None
        self._text.append(token.text)
        self._reasoning.append(token.reasoning)
        ids, self._unsent_ids = self._unsent_ids, []
        return pb.Token(
            text=token.text,
            reasoning=token.reasoning,
            tool_calls=calls,
            logprobs=token.logprobs,
            ids=ids if self._ids_seen == self.written else (),
        )

    def result(self, estimated_prompt_tokens: int) -> pb.Result:
        """Without the names and the timings."""
        if not self._finish_reason:
            raise self._failure("ended its stream before the reply's end")
        reply = self.request.reply
        result = pb.Result(
            text="".join(self._text),
            reasoning="".join(self._reasoning),
            finish_reason=self._finish_reason,
            usage=self._whole_usage(estimated_prompt_tokens),
            seed=reply.sampling.seed,
            time=reply.prompt_options.time.isoformat(),
            grammar=pb.GRAMMAR_SOURCE_CALLER if reply.constraint else pb.GRAMMAR_SOURCE_NONE,
        )
        for index, (call, parts) in enumerate(self._calls):
            result.tool_calls.add(id=call.id, name=call.name, arguments="".join(parts), index=index)
        for tool in reply.tools.offered if reply.tools else ():
            if tool.text_grammar:
                result.unenforced.add(tool=tool.name, keyword="text_input")
        if result.finish_reason == pb.FINISH_REASON_STOP:
            if self._calls:
                result.finish_reason = pb.FINISH_REASON_TOOL_CALLS
            elif not reply.stop:
                self._check_honoured(result.text)
        return result

    def _add_call(self, part: pb.ToolCall) -> pb.ToolCall | None:
        """Some servers give every call the index 0, repeat its name, or give it no id."""
        place = self._places.get(part.index)
        if begins := place is None or part.id not in ("", self._calls[place][0].id):
            place = self._places[part.index] = len(self._calls)
        assert place is not None
        tools = self.request.reply.tools
        if place and tools and not tools.parallel:
            del self._places[part.index]
            return None
        sent = pb.ToolCall(index=place, arguments=part.arguments)
        if begins:
            sent.id, sent.name = part.id or f"call_{secrets.token_hex(12)}", part.name
            self._calls.append((sent, []))
        self._calls[place][1].append(part.arguments)
        return sent

    def _whole_usage(self, estimated_prompt_tokens: int) -> pb.Usage:
        """The upstream took the ids that were resumed for a part of the prompt."""
        if not self._usage:
            return pb.Usage(prompt_tokens=estimated_prompt_tokens, completion_tokens=self.written)
        usage, resumed = self._usage, len(self.request.reply.resume_ids)
        usage.prompt_tokens = max(0, usage.prompt_tokens - resumed)
        usage.reused_tokens = min(usage.reused_tokens, usage.prompt_tokens)
        usage.completion_tokens += resumed
        return usage

    def _check_honoured(self, text: str) -> None:
        """A server may ignore a field that it doesn't know."""
        reply = self.request.reply
        if reply.tools and reply.tools.required:
            raise Aborted(f"upstream {self._upstream} made no tool call, though one is required")
        if isinstance(reply.constraint, JsonSchema):
            try:
                json.loads(text)
            except ValueError:
                raise Aborted(
                    f"upstream {self._upstream} was asked for JSON, and wrote none"
                ) from None

    def _failure(self, what: str) -> Unavailable:
        return Unavailable(f"upstream {self._upstream} {what}")
