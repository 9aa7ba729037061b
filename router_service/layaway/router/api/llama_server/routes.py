"""llama-server's routes, and the handlers of those that generate nothing."""

from collections.abc import Iterable, Sequence

from pydantic import AliasChoices, Field
from pydantic_core import to_json
from starlette.responses import Response

from layaway.router.api.http.bodies import Body, TokenIds
from layaway.router.api.http.protocol import Call, HttpProtocol, Json, json_response
from layaway.router.api.llama_server import completion
from layaway.router.api.llama_server.errors import llama_server_error
from layaway.router.api.llama_server.rerank import rerank
from layaway.router.api.shapes.messages import ChatInput
from layaway.shared.runtime.offload import extend, slices
from layaway.v1 import generation_pb2 as pb
from layaway.v1.worker_pb2 import CAPABILITY_VISION, DescribeModelRequest


class TokenizeBody(Body):
    model: str = ""
    content: str = Field(validation_alias=AliasChoices("content", "prompt"))
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class DetokenizeBody(Body):
    model: str = ""
    tokens: TokenIds

    def to_request(self) -> pb.DetokenizeRequest:
        request = pb.DetokenizeRequest(model=self.model)
        extend(request.ids, self.tokens)
        return request


class TemplateBody(ChatInput):
    unsupported = {"chat_template": ("",)}

    model: str = ""

    def to_request(self) -> pb.ApplyTemplateRequest:
        return pb.ApplyTemplateRequest(
            model=self.model,
            messages=self.to_messages(),
            tools=self.to_tools(),
            add_generation_prompt=self.add_generation_prompt,
            **self.to_template_options(),
        )


async def tokenize(call: Call) -> Response:
    body = await TokenizeBody.load(call.body)
    request = pb.TokenizeRequest(text=body.content, **body.model_dump(exclude={"content"}))
    answer = await call.gateway.tokenize(request, call.caller)
    content = await call.convert(lambda: _tokens_json(answer))
    return Response(content, media_type="application/json")


async def detokenize(call: Call) -> Response:
    body = await DetokenizeBody.load(call.body)
    request = await call.convert(body.to_request)
    return json_response({"content": (await call.gateway.detokenize(request, call.caller)).text})


async def apply_template(call: Call) -> Response:
    body = await TemplateBody.load(call.body)
    answer = await call.gateway.apply_template(await call.convert(body.to_request), call.caller)
    return json_response({"prompt": answer.prompt})


def _tokens_json(answer: pb.TokenizeResponse) -> bytes:
    """Encoded in slices, since millions of tokens as Python objects would take a gigabyte."""
    parts: Iterable[Sequence[object]] = slices(answer.ids)
    if answer.pieces:
        parts = map(_with_pieces, slices(answer.ids), slices(answer.pieces))
    items = [each for part in parts for each in (b",", to_json(part)[1:-1])]
    # Unlike formatting, one `join` lets other threads run while it copies.
    return b"".join([b'{"tokens":[', *items[1:], b"]}"])


def _with_pieces(ids: Sequence[int], pieces: Sequence[bytes]) -> list[Json]:
    return [{"id": id_, "piece": _piece(data)} for id_, data in zip(ids, pieces, strict=True)]


async def props(call: Call) -> Response:
    request = DescribeModelRequest(model=call.query.get("model", ""))
    described = await call.gateway.describe_model(request, call.caller)
    model = described.status
    content = {
        "default_generation_settings": {"n_ctx": model.context, "params": {}},
        "total_slots": model.slots,
        "model_alias": model.name,
        "model_path": model.name,  # Callers know models by name, and never see their files.
        "modalities": {"vision": CAPABILITY_VISION in model.capabilities, "audio": False},
        "chat_template": described.chat_template,
        "bos_token": described.bos_token,
        "eos_token": described.eos_token,
    }
    return json_response(content)


def _piece(data: bytes) -> str | list[int]:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return list(data)


LLAMA_SERVER = HttpProtocol(
    routes=[
        ("POST", "/completion", completion.complete),
        ("POST", "/completions", completion.complete),
        ("POST", "/infill", completion.infill),
        ("POST", "/rerank", rerank),
        ("POST", "/v1/rerank", rerank),
        ("GET", "/props", props),
        ("POST", "/tokenize", tokenize),
        ("POST", "/detokenize", detokenize),
        ("POST", "/apply-template", apply_template),
    ],
    encode_error=llama_server_error,
)
