"""POST /v1/completions."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from pydantic import AliasChoices, Field
from starlette.types import ASGIApp

from layaway.router.api.http.bodies import Count, Inputs, split_inputs
from layaway.router.api.http.errors import BadRequest
from layaway.router.api.http.protocol import Call, Json
from layaway.router.api.openai.replies import CompletionEncoder
from layaway.router.api.shapes.logprobs import finite_logprob, spelling
from layaway.router.api.shapes.options import check_copies
from layaway.router.api.shapes.prompts import PromptBody, RawPrompt
from layaway.shared import limits
from layaway.v1 import generation_pb2 as pb


class CompletionBody(PromptBody):
    unsupported = {name: off for name, off in PromptBody.unsupported.items() if name != "suffix"}

    prompt: Inputs
    suffix: str = ""
    echo: bool = False
    logprobs: bool | Count = Field(False, validation_alias=AliasChoices("logprobs", "n_probs"))

    def prompts(self) -> Sequence[RawPrompt]:
        if not self.suffix:
            return split_inputs(self.prompt, "prompt")
        # At the start of a file, the prefix is empty.
        given = [""] if self.prompt == "" else split_inputs(self.prompt, "prompt")
        texts = [each for each in given if isinstance(each, str)]
        if self.echo or len(texts) < len(given):
            raise BadRequest("suffix can't go with echo, or with a prompt of token ids", "suffix")
        check_copies(len(self.suffix) * len(texts))
        return [pb.Infill(prefix=text, suffix=self.suffix) for text in texts]


@dataclass(frozen=True)
class Echo:
    """What a choice repeats of its prompt."""

    text: str = ""
    tokens: Sequence[pb.TokenLogprob] = ()


async def create(call: Call) -> ASGIApp:
    body = await CompletionBody.load(call.body)
    top_logprobs = None if body.logprobs is False else int(body.logprobs)
    requests = await call.convert(lambda: body.to_requests(body.prompts(), top_logprobs))
    echoes = await _echoes(call, requests, body.n) if body.echo else [Echo()] * len(requests)
    return await TextEncoder(body, echoes).respond(call, requests)


async def _echoes(call: Call, requests: Sequence[pb.GenerateRequest], n: int) -> list[Echo]:
    """One for each request. The `n` choices of a prompt share its evaluation."""
    echoes: list[Echo] = []
    entries = 0
    for start in range(0, len(requests), n):
        request = requests[start]
        tokens: Sequence[pb.TokenLogprob] = ()
        if request.params.logprobs:
            evaluation = await call.gateway.evaluate_logprobs(_evaluation(request), call.caller)
            tokens = evaluation.tokens
            # A rule might otherwise give the rest of the text to another model.
            for choice in requests[start : start + n]:
                choice.model = evaluation.model
        entries += n * len(tokens) * (1 + request.params.top_logprobs)
        limits.check_size("the echo", entries, limits.PROMPT_LOGPROBS, "log probabilities")
        echoes += [Echo(await _text_of(call, request), tokens)] * n
    return echoes


def _evaluation(request: pb.GenerateRequest) -> pb.EvaluateLogprobsRequest:
    return pb.EvaluateLogprobsRequest(
        model=request.model,
        device=request.device,
        prompt=request.prompt,
        token_ids=request.token_ids,
        top_logprobs=request.params.top_logprobs,
    )


async def _text_of(call: Call, request: pb.GenerateRequest) -> str:
    if request.prompt:
        return request.prompt
    tokens = pb.DetokenizeRequest(model=request.model, ids=request.token_ids)
    return (await call.gateway.detokenize(tokens, call.caller)).text


class TextEncoder(CompletionEncoder):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"
    closing = {"text": "", "logprobs": None}

    def __init__(self, body: CompletionBody, echoes: list[Echo]) -> None:
        super().__init__(body)
        self._echoes = echoes
        self._offsets = [len(echo.text) for echo in echoes]

    def whole(self, index: int, reply: pb.GenerateOnceResponse) -> Json:
        echo = self._echoes[index]
        before, after = _echo_logprobs(echo), self._logprobs(index, reply.logprobs)
        if before and after:
            after = {name: before[name] + after[name] for name in before}
        return {"text": echo.text + reply.result.text, "logprobs": after or before}

    def opening(self, index: int) -> Json | None:
        echo = self._echoes[index]
        return {"text": echo.text, "logprobs": _echo_logprobs(echo)} if echo.text else None

    def delta(self, index: int, token: pb.Token) -> Json:
        return {"text": token.text, "logprobs": self._logprobs(index, token.logprobs)}

    def _logprobs(self, index: int, tokens: Sequence[pb.TokenLogprob]) -> Json | None:
        start = self._offsets[index]
        self._offsets[index] += sum(map(_characters, tokens))
        return _columns(tokens, start) if tokens else None


def _echo_logprobs(echo: Echo) -> Json | None:
    if not echo.tokens:
        return None
    # Counted back from the end, because the tokens may open with a BOS that the text lacks.
    columns = _columns(echo.tokens, len(echo.text) - sum(map(_characters, echo.tokens)))
    columns["token_logprobs"][0] = columns["top_logprobs"][0] = None  # Nothing predicts the first.
    return columns


def _columns(tokens: Sequence[pb.TokenLogprob], start: int) -> Json:
    offsets = accumulate(map(_characters, tokens[:-1]), initial=start)
    top = [{spelling(t): finite_logprob(t) for t in (*each.top, each)} for each in tokens]
    return {
        "tokens": list(map(spelling, tokens)),
        "token_logprobs": list(map(finite_logprob, tokens)),
        "top_logprobs": top,
        "text_offset": [max(offset, 0) for offset in offsets],
    }


def _characters(token: pb.TokenLogprob) -> int:
    """Every byte but UTF-8's continuation bytes begins one."""
    return sum(byte & 0xC0 != 0x80 for byte in token.piece)
