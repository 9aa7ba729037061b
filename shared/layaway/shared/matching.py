"""What a request asks of a worker. Routers and workers both decide by these rules."""

from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING

from layaway.shared.errors import ModelNotFound, Unimplemented
from layaway.shared.text import join_names
from layaway.v1 import generation_pb2 as pb

if TYPE_CHECKING:
    from layaway.v1.router_pb2 import ModelSummary


def device_matches(name: str, device: str) -> bool:
    """Whether `name` means this device. A kind covers its pinned devices: `cpu` covers `cpu@0`."""
    return name in (device, device.partition("@")[0])


def can_name_a_model(name: str) -> bool:
    """In a request, an empty name and `auto` leave the choice to the router."""
    return name not in ("", "auto") and name.isprintable()


def plain_name(model: str) -> str:
    """Without what Ollama's clients add to a model's name: a default tag, and the hub's host."""
    return model.removesuffix(":latest").removeprefix("hf.co/").removeprefix("huggingface.co/")


def find_model(name: str, models: Sequence["ModelSummary"]) -> "ModelSummary":
    """The one in a router's list that a request with this name would get."""
    for wanted in (name, plain_name(name)):
        named = [model for model in models if wanted == model.name]
        if found := named or [model for model in models if wanted in model.aliases]:
            return found[0]
    raise no_such_model(name, (model.name for model in models))


def no_such_model(name: str, models: Iterable[str], worker: str = "") -> ModelNotFound:
    where, known = f" on {worker}" if worker else "", join_names(models) or "none"
    return ModelNotFound(f"there is no model {name!r}{where}; the models are {known}")


def capabilities_needed(request: pb.GenerateRequest) -> frozenset[str]:
    """The lower-case names of the capabilities that a worker needs for this request."""
    may_call = request.tools and request.tool_choice.mode != pb.TOOL_MODE_NONE
    kind = request.constraint.WhichOneof("kind")
    constrained = request.constraint.json_object if kind == "json_object" else kind
    wanted = {
        "streaming": True,
        "raw_completion": not request.messages,
        "vision": any(not image.skippable for each in request.messages for image in each.images),
        "grammar": bool(may_call or constrained),
        "logprobs": bool(request.params.logprobs or request.params.top_logprobs),
    }
    return frozenset(name for name, needed in wanted.items() if needed)


def lacking(model: str, has: Collection[str], needs: Collection[str]) -> Unimplemented:
    """Why a model with the capabilities `has` can't serve a request, and what it is for."""
    missing = sorted({*needs} - {*has})
    advice = ""
    if "reranking" in has and "streaming" not in has:
        advice = ": it only reranks, so use it with Rerank or /v1/rerank"
    elif "embeddings" in has and "streaming" not in has:
        advice = ": it only embeds, so use it with Embed or /v1/embeddings"
    elif "vision" in missing:
        advice = ": it reads only text. Use a model that sees, or set this one's projector"
    return Unimplemented(f"{model} lacks the capability {', '.join(missing)}{advice}")
