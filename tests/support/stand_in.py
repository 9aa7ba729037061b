"""A local stand-in for vLLM, or for a plain OpenAI-compatible server, with faults on demand.

As vLLM it follows the source of vLLM 0.35: its routes, fields, stream and errors. Its tokens are
characters, its template is ChatML, and it always writes `text`, or what is left of it.
"""

import json
import select
import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from tests.support.stack import free_ports

TEXT = "The quick brown fox jumps over the lazy dog."
OPENING = "<|im_start|>assistant\n"


class StandIn:
    """Each of `faults` takes over one request for a reply. It is given the handler."""

    def __init__(self, vllm=True, models=("m",), key=None, tls=None):
        self.vllm, self.key, self._tls = vllm, key, tls
        (self.port,) = free_ports(1)  # The kernel could give a port of its own away while stopped.
        self._models = list(models)
        self.reset()

    def reset(self):
        self.models = list(self._models)
        self.text, self.system, self.context = TEXT, "", 1000
        self.deltas = None
        self.faults, self.requests = [], []
        self.hung_up = threading.Event()
        self.thawed = threading.Event()
        self.thawed.set()

    def start(self):
        self._server = ThreadingHTTPServer(("127.0.0.1", self.port), _Handler)
        self._server.stand_in = self
        if self._tls:
            self._server.socket = self._tls.wrap_socket(self._server.socket, server_side=True)
        self.url = f"http{'s' if self._tls else ''}://127.0.0.1:{self.port}"
        self.running = True
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def stop(self):
        self.running = False
        self._server.shutdown()
        self._server.server_close()

    __enter__ = start

    def __exit__(self, *error):
        self.thawed.set()
        self.stop()

    def render(self, body):
        turns = [f"<|im_start|>{it['role']}\n{it['content']}" for it in body["messages"]]
        text = self.system + "<|im_end|>\n".join(turns)
        return text if body.get("continue_final_message") else f"{text}<|im_end|>\n{OPENING}"


def after(tokens, then=lambda handler: None):
    """A fault: that many tokens, then `then`, and then the connection closes."""

    def fault(handler):
        handler.stream(tokens)
        then(handler)

    return fault


def answer(status, message="no", **headers):
    return lambda handler: handler.send(status, {"error": {"message": message}}, headers)


def hang(handler):
    """Sends nothing more, until the client hangs up."""
    hung_up = handler.stand_in.hung_up
    select.select([handler.connection], [], [], 30)
    with suppress(OSError):
        handler.connection.recv(1, socket.MSG_DONTWAIT)
        hung_up.set()


class _Handler(BaseHTTPRequestHandler):
    @property
    def stand_in(self):
        return self.server.stand_in

    def log_message(self, *arguments):
        pass

    def handle(self):
        with suppress(OSError):
            super().handle()

    def do_GET(self):
        self.stand_in.thawed.wait()
        if not self._authorised():
            return
        if self.path != "/v1/models":
            self.send(404, {"detail": "Not Found"})
            return
        own = {"owned_by": "vllm", "max_model_len": self.stand_in.context}
        cards = [{"id": it} | (own if self.stand_in.vllm else {}) for it in self.stand_in.models]
        self.send(200, {"object": "list", "data": cards})

    def do_POST(self):
        stand_in = self.stand_in
        self.body = body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        routes = {"/v1/chat/completions": self._reply, "/v1/completions": self._reply}
        if stand_in.vllm:
            routes |= {"/tokenize": self._tokenize, "/detokenize": self._detokenize}
        else:
            routes |= {"/v1/embeddings": self._embed}
        if not self._authorised():
            return
        if self.path not in routes:
            self.send(404, {"detail": "Not Found"})
        elif not body:
            self.send(400, {"error": {"message": "Field required"}})
        else:
            routes[self.path]()

    def send(self, status, body, headers=None):
        data = json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"content-length": len(data), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    def event(self, data):
        self.wfile.write(
            f"data: {data if isinstance(data, str) else json.dumps(data)}\n\n".encode()
        )

    def stream(self, stop_after=None):
        """The whole reply, or only its first tokens."""
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        chat, body, stand_in = "messages" in self.body, self.body, self.stand_in
        rest = stand_in.text.removeprefix(self.prompt.rpartition(OPENING)[2])
        limit = body.get("max_tokens") or (len(rest) if chat else 16)
        deltas = stand_in.deltas or [{"content": each} for each in rest[:limit]]
        if chat:
            self.event({"choices": [{"delta": {"role": "assistant", "content": ""}}]})
        for delta in deltas[:stop_after]:
            choice = {"delta": delta} if chat else {"text": delta["content"]}
            if body.get("return_token_ids"):
                choice["token_ids"] = [ord(delta.get("content", "?"))]
            self.event({"choices": [choice]})
        if stop_after is None:
            self.event({"choices": [{"finish_reason": "length" if limit < len(rest) else "stop"}]})
            usage = {"prompt_tokens": len(self.prompt), "completion_tokens": len(deltas)}
            usage["prompt_tokens_details"] = {"cached_tokens": 7}
            self.event({"choices": [], "usage": usage})
            self.event("[DONE]")

    def _authorised(self):
        key = self.stand_in.key
        if key and self.headers["authorization"] != f"Bearer {key}":
            self.send(401, {"error": f"{self.headers['authorization']} is wrong"})
            return False
        return True

    def _reply(self):
        stand_in, body = self.stand_in, self.body
        stand_in.requests.append(SimpleNamespace(path=self.path, body=body, headers=self.headers))
        prompt = stand_in.render(body) if "messages" in body else body["prompt"]
        self.prompt = prompt if isinstance(prompt, str) else "".join(map(chr, prompt))
        if len(prompt) > stand_in.context:
            message = (
                f"This model's maximum context length is {stand_in.context} tokens. "
                f"However, your prompt contains {len(prompt)} input tokens"
            )
            self.send(400, {"error": {"message": message, "param": "input_tokens", "code": 400}})
        elif stand_in.faults:
            stand_in.faults.pop(0)(self)
        else:
            self.stream()

    def _tokenize(self):
        text = self.stand_in.render(self.body) if "messages" in self.body else self.body["prompt"]
        self.send(200, {"count": len(text), "tokens": list(map(ord, text))})

    def _detokenize(self):
        self.send(200, {"prompt": "".join(map(chr, self.body["tokens"]))})

    def _embed(self):
        entries = enumerate(self.body["input"])
        data = [{"index": at, "embedding": [3, len(text), 0]} for at, text in entries]
        self.send(200, {"data": data[::-1], "usage": {"prompt_tokens": 5}})
