"""Tokenize, Detokenize, ApplyTemplate and DescribeModel: the calls that need only a vocabulary."""

from layaway.shared import limits
from layaway.shared.errors import FailedPrecondition, InvalidArgument
from layaway.shared.images import text_bytes
from layaway.shared.prefix_hashes import CHARACTERS_PER_TOKEN
from layaway.shared.runtime.offload import extend, offload, slices
from layaway.shared.settings.models import DEFAULT_CONTEXT
from layaway.v1 import generation_pb2 as pb
from layaway.v1.worker_pb2 import DescribeModelResponse
from layaway.worker.api import wire
from layaway.worker.api.images import with_images
from layaway.worker.backends.base import Capability, infill_tokens
from layaway.worker.chat.prompts import spelling_of
from layaway.worker.residency.model import Model, TextProcessor
from layaway.worker.worker import Worker


async def tokenize(worker: Worker, request: pb.TokenizeRequest) -> pb.TokenizeResponse:
    model = worker.model(request.model)
    limits.check_size("text", len(request.text), limits.TOKENIZE_CHARACTERS, "characters")
    if not (model.processor or request.load):
        context = model.facts.context if model.facts else model.settings.ctx or DEFAULT_CONTEXT
        count = len(request.text) // CHARACTERS_PER_TOKEN
        return pb.TokenizeResponse(count=count, estimated=True, context=context)
    vocabulary = (await worker.residency.processor(model)).vocabulary
    facts = await worker.require(model, Capability.TOKENIZER)

    def answer() -> pb.TokenizeResponse:
        ids = vocabulary.tokenize(
            request.text, parse_special=request.parse_special, add_special=request.add_special
        )
        response = pb.TokenizeResponse(count=len(ids), context=facts.context)
        for part in slices(ids):
            response.ids.extend(part)
            response.pieces.extend(map(vocabulary.piece, part) if request.with_pieces else ())
        return response

    return await offload(answer)


async def detokenize(worker: Worker, request: pb.DetokenizeRequest) -> pb.DetokenizeResponse:
    limits.check_size("ids", len(request.ids), limits.TOKENIZE_CHARACTERS, "entries")
    vocabulary = (await _processor(worker, worker.model(request.model), request.load)).vocabulary

    def answer() -> pb.DetokenizeResponse:
        ids: list[int] = []
        extend(ids, request.ids)
        return pb.DetokenizeResponse(text=vocabulary.detokenize(ids))

    return await offload(answer)


async def apply_template(
    worker: Worker, request: pb.ApplyTemplateRequest
) -> pb.ApplyTemplateResponse:
    model = worker.model(request.model)
    if not request.messages:
        raise InvalidArgument("messages is empty")
    images = [image for each in request.messages for image in each.images]
    limits.check_size("the request", text_bytes(request), limits.TOKENIZE_CHARACTERS, "bytes")
    messages = wire.read_messages(request.messages)
    if images:
        limits.check_images(request.messages)
        needs = [] if all(image.skippable for image in images) else [Capability.VISION]
        facts = await worker.require(model, *needs)
        messages = await with_images(messages, request.messages, facts.sees)
    tools = await offload(lambda: wire.read_tools(request.tools))
    options = wire.read_prompt_options(request)
    opening = request.add_generation_prompt or not request.HasField("add_generation_prompt")
    replies = (await _processor(worker, model, request.load)).replies
    prompt = await offload(lambda: replies.render(messages, tools, opening, options=options))
    return pb.ApplyTemplateResponse(prompt=prompt.text, ids=prompt.tokens)


async def describe(worker: Worker, model: Model, load: bool) -> DescribeModelResponse:
    processor = await _processor(worker, model, load)
    vocabulary = processor.vocabulary
    return DescribeModelResponse(
        chat_template=model.settings.chat_template or vocabulary.chat_template or "",
        bos_token=spelling_of(vocabulary.bos, vocabulary),
        eos_token=spelling_of(vocabulary.eos, vocabulary),
        thinks=processor.replies.format.thinks,
        infills=infill_tokens(vocabulary) is not None,
    )


async def _processor(worker: Worker, model: Model, load: bool) -> TextProcessor:
    if not (model.processor or load):
        raise FailedPrecondition(f"model {model.name} is COLD; call Load first")
    return await worker.residency.processor(model)
