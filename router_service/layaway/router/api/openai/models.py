"""GET /v1/models."""

import time
from typing import Any

from starlette.responses import Response

from layaway.router.api.http.protocol import Call, json_response
from layaway.shared.errors import ModelNotFound
from layaway.shared.proto_json import to_plain
from layaway.v1.router_pb2 import ListModelsRequest

_STARTED = int(time.time())


async def list_all(call: Call) -> Response:
    return json_response({"object": "list", "data": await _models(call)})


async def retrieve(call: Call) -> Response:
    models = {model["id"]: model for model in await _models(call)}
    name = call.path["name"]
    aliased = (model for model in models.values() if name in model["aliases"])
    if model := models.get(name) or next(aliased, None):
        return json_response(model)
    raise ModelNotFound(f"there is no model {name!r}; the models are: {', '.join(models)}")


async def _models(call: Call) -> list[dict[str, Any]]:
    answer = await call.gateway.list_models(ListModelsRequest(), call.caller)
    return [
        {
            "id": model["name"],
            "object": "model",
            "created": _STARTED,
            "owned_by": "layaway",
            "aliases": model["aliases"],
            "state": model["state"],
            "max_model_len": model["context"] or None,
            "capabilities": model["capabilities"],
            "workers": model["workers"],
        }
        for model in map(to_plain, answer.models)
    ]
