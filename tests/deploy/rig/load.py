"""Clients that keep their connections, call through the routers' Service, and never retry."""

import itertools
import json
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import grpc
import httpx2

from layaway.v1.router_pb2 import ListModelsRequest
from layaway.v1.router_pb2_grpc import RouterServiceStub
from tests.support.vocabulary import chat

_MAX_REPLIES = 2000
_MAX_CALLS = 100_000


@dataclass(frozen=True)
class Reply:
    prompt: str
    text: str
    workers: tuple[str, ...]
    """Several, if it moved while it was being written."""


class Client:
    def __init__(self, node, address=None):
        address = address or node.network.service_addresses["layaway"]
        self._name = f"layaway.{node.namespace}.svc"
        authority = node.secret("tls")["ca.crt"]
        key = f"Bearer {node.secret('layaway-keys')['api-keys']}"
        self.metadata = [("authorization", key)]
        options = [
            ("grpc.ssl_target_name_override", self._name),
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.enable_http_proxy", 0),
        ]
        credentials = grpc.ssl_channel_credentials(authority.encode())
        self._channel = grpc.secure_channel(f"{address}:50051", credentials, options)
        self.stub = RouterServiceStub(self._channel)
        self._http = httpx2.Client(
            base_url=f"https://{address}:8080",
            headers=self.metadata,
            verify=ssl.create_default_context(cadata=authority),
            trust_env=False,
            timeout=120,
        )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._channel.close()
        self._http.close()

    def post(self, path, body):
        return self._http.post(path, json=body, extensions={"sni_hostname": self._name})

    def stream(self, prompt, **fields):
        request = chat(prompt, **{"model": "script", "temperature": 0} | fields)
        return self.stub.Generate(request, metadata=self.metadata, timeout=120)

    def over_grpc(self, prompt, max_tokens):
        events = list(self.stream(prompt, max_tokens=max_tokens))
        assert events[-1].HasField("result")
        workers = tuple(event.route.worker for event in events if event.HasField("route"))
        return Reply(prompt, "".join(event.token.text for event in events), workers)

    def over_http(self, prompt, max_tokens):
        body = {"model": "script", "messages": [{"role": "user", "content": prompt}]}
        body |= {"temperature": 0, "max_tokens": max_tokens, "stream": True}
        response = self.post("/v1/chat/completions", body).raise_for_status()
        *chunks, last = (x[6:] for x in response.text.splitlines() if x.startswith("data: "))
        assert last == "[DONE]"
        deltas = (json.loads(chunk)["choices"][0]["delta"] for chunk in chunks)
        text = "".join(delta.get("content") or "" for delta in deltas)
        return Reply(prompt, text, (response.headers["x-layaway-worker"],))


@contextmanager
def load(node, prompts):
    """Each prompt, a text and a length, gets a gRPC and an HTTP client that ask for it over and
    over. Yields the list of replies. Leaving raises the first error that any client met."""
    replies, enough = [], threading.Event()

    def keep_asking(ask, prompt):
        with Client(node) as client:
            for _ in range(_MAX_REPLIES):
                if enough.is_set():
                    return
                replies.append(ask(client, *prompt))

    def keep_calling():
        """With no gap, so that a call is on its way at whatever instant a router stops."""
        with Client(node) as client:
            for _ in range(_MAX_CALLS):
                if enough.is_set():
                    return
                client.stub.ListModels(ListModelsRequest(), metadata=client.metadata, timeout=120)

    work = list(itertools.product((Client.over_grpc, Client.over_http), prompts))
    with ThreadPoolExecutor(len(work) + 1) as pool:
        clients = [pool.submit(keep_asking, *each) for each in work]
        clients.append(pool.submit(keep_calling))
        try:
            yield replies
        finally:
            enough.set()
    for client in clients:
        client.result()
