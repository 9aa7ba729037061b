"""What front ends ask about the server and its models: version, tags, ps and show."""

import hashlib
from datetime import UTC, datetime

from pydantic import AliasChoices, Field
from starlette.responses import Response

from layaway.router.api.http.bodies import Body
from layaway.router.api.http.protocol import Call, Json, json_response
from layaway.shared.matching import device_matches, find_model, plain_name
from layaway.v1 import router_pb2, worker_pb2

_API_VERSION = "0.14.0"
"""Front ends compare it with Ollama's versions to decide what they may ask for."""

_LATEST = ":latest"
_STARTED = datetime.now(UTC).isoformat()


class OllamaModelBody(Body):
    model: str = Field(validation_alias=AliasChoices("model", "name"))


async def version(call: Call) -> Response:
    return json_response({"version": _API_VERSION})


async def tags(call: Call) -> Response:
    known: dict[str, worker_pb2.ModelStatus] = {}
    for _, model in await _replicas(call):
        # A worker knows nothing of a model until it has read the file.
        if model.name not in known or not known[model.name].format:
            known[model.name] = model
    entries = [_entry(model) | {"modified_at": _STARTED} for model in known.values()]
    return json_response({"models": entries})


async def running(call: Call) -> Response:
    entries: dict[str, Json] = {}
    for device, model in await _replicas(call):
        if model.state == worker_pb2.MODEL_STATE_ACTIVE:
            nothing = {"size": 0, "size_vram": 0, "context_length": model.context}
            entry = entries.setdefault(model.name, _entry(model) | nothing)
            entry["size"] += model.device_bytes
            entry["size_vram"] += 0 if device_matches("cpu", device) else model.device_bytes
    return json_response({"models": list(entries.values())})


async def show(call: Call) -> Response:
    body = await OllamaModelBody.load(call.body)
    request = worker_pb2.DescribeModelRequest(model=body.model)
    described = await call.gateway.describe_model(request, call.caller)
    model = described.status
    content = {
        "modified_at": _STARTED,
        "template": described.chat_template,
        "details": _details(model),
        "capabilities": _capabilities(described),
        "model_info": {
            "general.architecture": model.architecture,
            "general.basename": model.name,
            "general.parameter_count": model.parameters,
            f"{model.architecture}.context_length": model.context,
        },
    }
    return json_response(content)


async def check_model(call: Call, name: str) -> None:
    """For a request that runs nothing, and so is never looked at by the scheduler."""
    answer = await call.gateway.list_models(router_pb2.ListModelsRequest(), call.caller)
    if plain_name(name) not in ("", "auto"):
        find_model(name, answer.models)


def nanoseconds(seconds: float) -> int:
    """At least 1, because front ends divide by durations."""
    return max(1, round(seconds * 1e9))


async def _replicas(call: Call) -> list[tuple[str, worker_pb2.ModelStatus]]:
    """Each model on each worker, with that worker's device."""
    status = await call.gateway.status(router_pb2.GetStatusRequest(), call.caller)
    return [(worker.device, model) for worker in status.workers for model in worker.models]


def _entry(model: worker_pb2.ModelStatus) -> Json:
    name = model.name if ":" in model.name else model.name + _LATEST
    return {
        "name": name,
        "model": name,
        "size": model.weight_bytes or model.required_bytes,
        "digest": hashlib.sha256((model.fingerprint or name).encode()).hexdigest(),
        "details": _details(model),
    }


def _details(model: worker_pb2.ModelStatus) -> Json:
    millions = model.parameters / 1e6
    size = f"{millions / 1000:.1f}B" if millions >= 1000 else f"{millions:.0f}M"
    return {
        "parent_model": "",
        "format": model.format.lower(),
        "family": model.architecture,
        "families": [model.architecture] if model.architecture else [],
        "parameter_size": size if model.parameters else "",
        "quantization_level": model.quantization,
    }


def _capabilities(described: worker_pb2.DescribeModelResponse) -> list[str]:
    """Front ends hide a model with "embedding" from chats, so only one that can't chat has it."""
    has = described.status.capabilities
    if worker_pb2.CAPABILITY_STREAMING not in has:
        return ["embedding"] if worker_pb2.CAPABILITY_EMBEDDINGS in has else []
    offered = {
        "completion": True,
        "tools": worker_pb2.CAPABILITY_GRAMMAR in has and bool(described.chat_template),
        "vision": worker_pb2.CAPABILITY_VISION in has,
        "thinking": described.thinks,
        "insert": described.infills,
    }
    return [name for name, present in offered.items() if present]
