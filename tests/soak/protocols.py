"""One greedy request, streamed over each protocol.

Each generator yields the name of the worker that began the reply, and then the pieces of its text.
"""

import json
from urllib.parse import unquote

from tests.support.routing import Streamed, until_token

CHAT = "/v1/chat/completions"


def as_json(request, **fields):
    return {
        "model": request.model,
        "messages": [{"role": m.role, "content": m.content} for m in request.messages],
        "temperature": 0,
        "max_tokens": request.params.max_tokens,
    } | fields


def openai_fields(request):
    """What only OpenAI's two APIs can say."""
    fields = {"device": request.device} if request.device else {}
    fields |= {"service_tier": "flex"} if request.background else {}
    if request.params.HasField("speculation"):
        fields["speculation"] = request.params.speculation
    return fields


def whole(reply):
    """Checks that a gRPC reply's tokens add up to its result."""
    assert (reply.text, reply.ids) == (reply.result.text, list(reply.result.ids))
    return reply


class Protocols:
    ALL = ("grpc", "chat", "responses", "anthropic", "ollama")
    PLACEABLE = ALL[:3]
    """These can name a device, and mark one request as background work."""

    def __init__(self, stub, http, request_id):
        self._stub = stub
        self._http = http
        self._headers = {"x-request-id": request_id}

    def grpc(self, request):
        stream = self._stub.Generate(request, timeout=120, metadata=[*self._headers.items()])
        events = until_token(stream)
        yield events[0].route.worker
        yield whole(Streamed([*events, *stream])).text

    def chat(self, request):
        *chunks, end = yield from self._events(CHAT, as_json(request) | openai_fields(request))
        assert end == "[DONE]", end
        for chunk in chunks:
            yield json.loads(chunk)["choices"][0]["delta"].get("content") or ""

    def responses(self, request):
        body = {"model": request.model, "input": request.messages[0].content, "temperature": 0}
        body |= {"max_output_tokens": request.params.max_tokens, **openai_fields(request)}
        events = list(map(json.loads, (yield from self._events("/v1/responses", body))))
        assert events[-1]["type"] == "response.incomplete", events[-1]
        yield from (it["delta"] for it in events if it["type"] == "response.output_text.delta")

    def anthropic(self, request):
        events = list(map(json.loads, (yield from self._events("/v1/messages", as_json(request)))))
        assert events[-1]["type"] == "message_stop", events[-1]
        yield from (it["delta"]["text"] for it in events if it["type"] == "content_block_delta")

    def ollama(self, request):
        options = {"temperature": 0, "num_predict": request.params.max_tokens}
        body = {"model": request.model, "messages": as_json(request)["messages"]}
        lines = yield from self._events("/api/chat", body | {"options": options}, prefix="")
        chunks = list(map(json.loads, lines))
        assert chunks[-1].get("done"), chunks[-1]
        yield from (chunk["message"]["content"] for chunk in chunks)

    def _events(self, path, body, prefix="data: "):
        """Yields the worker, which is empty if a keep-alive came first, and returns the events."""
        body = body | {"stream": True}
        with self._http.stream("POST", path, json=body, headers=self._headers) as response:
            yield unquote(response.raise_for_status().headers.get("x-layaway-worker", ""))
            lines = response.iter_lines()
            return [line.removeprefix(prefix) for line in lines if line.startswith(prefix)]
