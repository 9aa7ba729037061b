"""GET /v1/models."""

import time

from starlette.responses import Response

from layaway.router.api.http.protocol import Call, Json, json_response
from layaway.shared.matching import find_model
from layaway.shared.proto_json import to_plain
from layaway.v1.router_pb2 import ListModelsRequest, ModelSummary

_STARTED = int(time.time())


async def list_all(call: Call) -> Response:
    answer = await call.gateway.list_models(ListModelsRequest(), call.caller)
    return json_response({"object": "list", "data": list(map(_entry, answer.models))})


async def retrieve(call: Call) -> Response:
    answer = await call.gateway.list_models(ListModelsRequest(), call.caller)
    return json_response(_entry(find_model(call.path["name"], answer.models)))


def _entry(summary: ModelSummary) -> Json:
    model = to_plain(summary)
    return {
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
