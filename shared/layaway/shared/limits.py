"""The stated limits. They are the same on every hop, and checked before any costly work."""

from collections.abc import Sequence

from layaway.shared.errors import InvalidArgument
from layaway.shared.templates import check_effort, parse_time
from layaway.v1 import generation_pb2 as pb

MESSAGE_BYTES = 16 << 20
MESSAGE_FIELDS = 1 << 18
STATE_CHUNK_BYTES = 1 << 20
STATE_BYTES = 8 << 30
UPLOAD_IDLE_SECONDS = 60
UPLOADS_PER_KEY = 64
MAX_SAVE_WAIT_SECONDS = 60
MAX_TICKET_SECONDS = 10
MAX_PEER_SILENCE_SECONDS = 10
TOKEN_IDS = 2 << 20
MESSAGES = 4096
STOPS = 64
STOP_CHARACTERS = 1024
TOOLS = 1024
TOOLS_BYTES = 2 << 20
TEXT_GRAMMARS_BYTES = 64 << 10
TEMPLATE_KWARGS_BYTES = 256 << 10
UNENFORCED_KEYWORDS = 1024
BATCH_REQUESTS = 128
EMBED_INPUTS = 2048
MAX_QUERY_CHARACTERS = 1 << 14
MAX_IMAGES = 128
MAX_IMAGE_BYTES = 10 << 20
MAX_IMAGE_PIXELS = 52_000_000
MAX_IMAGE_ASPECT = 200
INFILL_FILES = 1024
PROMPT_LOGPROBS = 1 << 18
DRY_BREAKERS = 64
DRY_BREAKER_CHARACTERS = 64
GRAMMAR_BYTES = 256 << 10
TOKENIZE_CHARACTERS = 2 << 20
NAME_CHARACTERS = 256
STATUS_ERROR_CHARACTERS = 500
MAX_SOURCE_CHARACTERS = 4096
MAX_ALIASES = 32
MAX_ADDED_MODELS = 256
MAX_PULLS = 4
MAX_UPSTREAM_MODELS = 256
MAX_UPSTREAM_BODY_BYTES = 128 << 20
MAX_INVITATIONS = 64
MAX_INVITATION_SECONDS = 86_400
MAX_MACHINES = 256
MAX_MACHINE_WORKERS = 64


def check_size(field: str, size: int, limit: int, unit: str) -> None:
    if size > limit:
        raise InvalidArgument(f"{field} has {size} {unit}; the limit is {limit}")


def check_names(**names: str) -> None:
    for field, name in names.items():
        check_size(field, len(name), NAME_CHARACTERS, "characters")


def check_generate(request: pb.GenerateRequest) -> None:
    """Refuses a request that is malformed or over a limit, whatever its model."""
    given = [name for name in ("messages", "prompt", "token_ids") if getattr(request, name)]
    given += ["infill"] if request.HasField("infill") else []
    if len(given) != 1:
        raise InvalidArgument(
            "set exactly one of messages, prompt, token_ids and infill; the request has "
            + (" and ".join(given) or "none")
        )
    check_template_input(request)
    check_size("token_ids", len(request.token_ids), TOKEN_IDS, "entries")
    check_size("resume_ids", len(request.resume_ids), TOKEN_IDS, "entries")
    check_size("infill.files", len(request.infill.files), INFILL_FILES, "entries")
    _check_params(request.params)
    check_size("constraint", request.constraint.ByteSize(), GRAMMAR_BYTES, "bytes")
    check_size("tools", sum(tool.ByteSize() for tool in request.tools), TOOLS_BYTES, "bytes")
    check_images(request.messages)
    for name in ("model", "session", "device", "cache_salt", "prompt_cache_key", "resume_worker"):
        check_size(name, len(getattr(request, name)), NAME_CHARACTERS, "characters")


def check_images(messages: Sequence[pb.Message]) -> None:
    """All that can be checked without opening the files."""
    check_size("messages", sum(len(each.images) for each in messages), MAX_IMAGES, "images")
    for at, message in enumerate(messages):
        if not message.images:
            continue
        if message.role not in ("user", "tool"):
            raise InvalidArgument(f"messages[{at}] has an image; only a user's or a tool's can")
        offsets = [*(image.offset for image in message.images), len(message.content)]
        if offsets != sorted(offsets):
            raise InvalidArgument(
                f"the offsets of messages[{at}].images must be in order, and within its content"
            )
        for number, image in enumerate(message.images):
            if not image.skippable:
                field = f"messages[{at}].images[{number}]"
                check_size(field, len(image.data), MAX_IMAGE_BYTES, "bytes")


def check_embed(request: pb.EmbedRequest) -> None:
    _check_corpus("inputs", len(request.inputs))
    for at, given in enumerate(request.inputs):
        if bool(text := given.text) == bool(given.token_ids):
            raise InvalidArgument(f"inputs[{at}]: set exactly one of text and token_ids")
        check_size(f"inputs[{at}].text", len(text), TOKENIZE_CHARACTERS, "characters")


def check_rerank(request: pb.RerankRequest) -> None:
    _check_corpus("documents", len(request.documents))
    if not request.query:
        raise InvalidArgument("query is empty")
    check_size("query", len(request.query), MAX_QUERY_CHARACTERS, "characters")
    for at, document in enumerate(request.documents):
        check_size(f"documents[{at}]", len(document), TOKENIZE_CHARACTERS, "characters")


def _check_corpus(field: str, count: int) -> None:
    if not count:
        raise InvalidArgument(f"{field} is empty; give at least one")
    check_size(field, count, EMBED_INPUTS, "entries")


def _check_params(params: pb.Params) -> None:
    check_size("allowed_token_ids", len(params.allowed_token_ids), TOKEN_IDS, "entries")
    check_size("stop", len(params.stop), STOPS, "entries")
    for stop in params.stop:
        check_size("a stop string", len(stop), STOP_CHARACTERS, "characters")
    check_size("stop_token_ids", len(params.stop_token_ids), STOPS, "entries")
    check_size("dry_sequence_breakers", len(params.dry_sequence_breakers), DRY_BREAKERS, "entries")
    for breaker in params.dry_sequence_breakers:
        check_size("a sequence breaker", len(breaker), DRY_BREAKER_CHARACTERS, "characters")


def check_template_input(request: pb.GenerateRequest | pb.ApplyTemplateRequest) -> None:
    check_size("messages", len(request.messages), MESSAGES, "entries")
    check_size("tools", len(request.tools), TOOLS, "entries")
    check_template_options(request)


def check_template_options(request: pb.GenerateRequest | pb.ApplyTemplateRequest) -> None:
    size = len(request.template_kwargs.encode())
    check_size("template_kwargs", size, TEMPLATE_KWARGS_BYTES, "bytes")
    if request.reasoning_effort:
        check_effort(request.reasoning_effort)
    if request.time:
        parse_time(request.time)
