"""The soak's clients. Each method that `ERRANDS` names makes a few calls and checks the answers."""

import json
import time
import uuid
import zlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext, suppress
from itertools import cycle, islice, pairwise
from random import Random

import grpc
import httpx2

from layaway.v1 import generation_pb2 as pb
from layaway.v1 import router_pb2
from tests.soak.faults import SURVIVOR
from tests.soak.protocols import CHAT, Protocols, as_json, openai_fields, whole
from tests.support.calls import greedy
from tests.support.routing import PINNED, streamed, until_token
from tests.support.vocabulary import ToyVocabulary

ERRANDS = {
    "stream": 16,
    "give_way": 1,
    "leave_a_crowd": 1,
    "speak_to_a_stop": 2,
    "json_http": 2,
    "real_model": 3,
    "converse": 2,
    "swap_models": 2,
    "cancel": 2,
    "hang_up_http": 2,
    "run_out_of_time": 1,
    "read_slowly": 1,
}
"""With their weights."""
SLOTS = 4

_VOCABULARY = ToyVocabulary()
_WORDS = ("Grüße", "世界", "🙂", "one", "the", "name", "quite", "ST", "of", "a", "longer")
_OPENINGS = ("", "Be brief. " * 8, "Answer as a ship's pilot would. " * 10)
_SCHEMA = {
    "type": "object",
    "properties": {"name": {"enum": ["north", "south"]}, "size": {"enum": [1, 22, 333]}},
    "required": ["name", "size"],
    "additionalProperties": False,
}


def expected(request):
    """The scripted model's greedy reply, worked out with no engine and no cache."""
    turns = "".join(f"<|im_start|>{m.role}\n{m.content}<|im_end|>\n" for m in request.messages)
    digest, text = 0, ""
    for token in _VOCABULARY.tokenize(f"{turns}<|im_start|>assistant\n", parse_special=True):
        digest = zlib.crc32(token.to_bytes(4), digest)
    while len(text) < request.params.max_tokens:
        text += chr(ord("a") + digest % 26)
        digest = zlib.crc32(ord(text[-1]).to_bytes(4), digest)
    return text


def interruptions(spans):
    """A move counts only if the reply went on at its destination, since one can be abandoned."""
    for span, following in pairwise(spans):
        lost = following.stage == router_pb2.REQUEST_STAGE_FAILOVER
        arrived = following.worker == span.worker and not lost
        if span.stage == router_pb2.REQUEST_STAGE_PAUSED:
            yield "paused"
        elif span.stage == router_pb2.REQUEST_STAGE_FAILOVER:
            yield "failovers"
        elif span.stage == router_pb2.REQUEST_STAGE_MOVE and arrived:
            yield "moved"


class Client:
    def __init__(self, server, seed):
        self.counts = Counter()
        self.failures = []
        self._server = server
        self._random = Random(seed)
        self._crowded_protocols = cycle(self._random.sample(Protocols.ALL, len(Protocols.ALL)))
        self._http = httpx2.Client(base_url=server.url, timeout=120, trust_env=False)

    def run(self, over):
        with self._http:
            while not over.wait(self._random.uniform(0, 0.8)):
                (errand,) = self._random.choices(list(ERRANDS), list(ERRANDS.values()))
                try:
                    getattr(self, errand)()
                except (AssertionError, grpc.RpcError, httpx2.HTTPError) as error:
                    self.failures.append(f"{time.strftime('%X')} {errand}: {error!r}")
                    print(self.failures[-1])
                self.counts[errand] += 1

    def stream(self):
        protocol = self._random.choice(Protocols.ALL)
        fields = {} if protocol in Protocols.PLACEABLE else {"device": ""}
        self.counts += self._check(protocol, self._request(**fields))

    def give_way(self):
        """Background work takes every slot of a worker, so an interactive reply pauses some."""
        device = self._random.choice([SURVIVOR, PINNED])
        with self._running(SLOTS, device=device, background=True, max_tokens=150):
            time.sleep(0.3)
            self.counts += self._check("grpc", self._request(device=device))

    def leave_a_crowd(self):
        """Replies that can't move join one that can, and slow it down."""
        fields = {"content": self._prose(2), "model": "crowded"}
        self.counts += self._check(
            next(self._crowded_protocols),
            self._request(**fields, device="", max_tokens=300),
            lambda worker: self._running(SLOTS - 1, **fields, device=worker, max_tokens=100),
        )

    def speak_to_a_stop(self):
        speech = self._prose(12) + " "
        request = self._request(f"say({speech}STOP unsaid)", max_tokens=200, stop=["STOP"])
        assert self._read(request).text == speech

    def json_http(self):
        request = self._request(model=self._random.choice(["main", "tiny"]), max_tokens=200)
        body = as_json(request, json_schema=_SCHEMA, **openai_fields(request))
        response = self._http.post(CHAT, json=body)
        answer = json.loads(response.raise_for_status().json()["choices"][0]["message"]["content"])
        assert answer.keys() == _SCHEMA["properties"].keys(), answer
        assert all(answer[key] in _SCHEMA["properties"][key]["enum"] for key in answer), answer

    def real_model(self):
        """Its arithmetic depends on what shares the batch, so only the reply's form is known."""
        request = self._request(self._prose(8), model="tiny", ignore_eos=True)
        assert len(self._read(request).ids) == request.params.max_tokens

    def converse(self):
        request = self._request(session=self._name(), device="", max_tokens=16)
        for _ in range(3):
            text = self._read(request).text
            assert text == expected(request)
            request.messages.add(role="assistant", content=text)
            request.messages.add(role="user", content=self._prose(5))
            if self._random.random() < 0.4:
                request.session = self._copy_session(request.session)
        if self._random.random() < 0.5:
            self._clear(request.session)

    def swap_models(self):
        device = self._random.choice([SURVIVOR, PINNED])
        for model in self._random.sample(["left", "right"], 2):
            request = self._request(model=model, device=device, max_tokens=8)
            reply = self._server.stub.GenerateOnce(request, timeout=120)
            assert (reply.result.model, reply.result.text) == (model, expected(request))

    def cancel(self):
        stream = self._server.stub.Generate(self._request(max_tokens=1000), timeout=120)
        self._random.choice([id, next, until_token])(stream)
        stream.cancel()

    def hang_up_http(self):
        request = self._request(max_tokens=1000)
        body = as_json(request, stream=self._random.random() < 0.5, **openai_fields(request))
        with (
            suppress(httpx2.TimeoutException),
            self._http.stream("POST", CHAT, json=body, timeout=0.2) as response,
        ):
            list(islice(response.raise_for_status().iter_lines(), 3))

    def run_out_of_time(self):
        request = self._request(max_tokens=1000)
        call = self._server.stub.GenerateOnce.future(request, timeout=self._random.uniform(0, 0.2))
        assert call.code() == grpc.StatusCode.DEADLINE_EXCEEDED, call.details()

    def read_slowly(self):
        request = self._request(max_tokens=200, logprobs=True, top_logprobs=20)
        # With a window this small, the reader holds the router up after a few tokens.
        options = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
        with grpc.insecure_channel(self._server.address, options) as channel:
            stream = type(self._server.stub)(channel).Generate(request, timeout=120)
            events = until_token(stream)
            time.sleep(self._random.uniform(1, 8))
            events += stream
        assert "".join(event.token.text for event in events) == expected(request)

    def _check(self, protocol, request, beside=nullcontext):
        """Streams a reply while `beside(worker)` runs, and counts what it met."""
        request_id = uuid.uuid4().hex
        stream = getattr(Protocols(self._server.stub, self._http, request_id), protocol)(request)
        with closing(stream), beside(next(stream)):
            assert "".join(stream) == expected(request)
        found = self._server.stub.GetStatus(router_pb2.GetStatusRequest(search=request_id))
        spans = [span for timeline in found.timelines for span in timeline.spans]
        return Counter(f"{kind} over {protocol}" for kind in {"replies", *interruptions(spans)})

    @contextmanager
    def _running(self, count, **fields):
        """Starts replies, and checks them on the way out."""
        requests = [self._request(**fields, speculation=False) for _ in range(count)]
        with ThreadPoolExecutor(count) as pool:
            protocols = self._random.choices(Protocols.PLACEABLE, k=count)
            checks = pool.map(self._check, protocols, requests)
            yield
            self.counts += sum(checks, Counter())

    def _read(self, request):
        return whole(streamed(self._server, request))

    def _copy_session(self, session):
        """State is a cache, so it may go with its worker or to a full disk."""
        stub, copy = self._server.stub, self._name()
        try:
            chunks = stub.SaveState(pb.SaveStateRequest(model="main", session=session), timeout=120)
            parts = [
                pb.RestoreStateRequest(model="main", session=copy, data=c.data) for c in chunks
            ]
            assert stub.RestoreState(iter(parts), timeout=120).tokens
        except grpc.RpcError as error:
            if error.code() not in (grpc.StatusCode.NOT_FOUND, grpc.StatusCode.UNAVAILABLE):
                raise
            self.counts["states gone"] += 1
            return session
        self.counts["states restored"] += 1
        return copy

    def _clear(self, session):
        """A clearing that loses a worker says so, and the next one succeeds."""
        request = pb.ClearStateRequest(model="main", session=session)
        first = self._server.stub.ClearState.future(request, timeout=120)
        if first.code() == grpc.StatusCode.UNAVAILABLE:
            self.counts["clearings repeated"] += 1
            self._server.stub.ClearState(request, timeout=120)
        else:
            first.result()

    def _request(self, content=None, **fields):
        defaults = {
            "model": "main",
            "max_tokens": self._random.randint(1, 80),
            "device": self._random.choice(["", "", PINNED]),
        }
        content = content or self._random.choice(_OPENINGS) + self._prose(20)
        return greedy(content, **defaults | fields)

    def _prose(self, words):
        return " ".join(self._random.choices(_WORDS, k=words))

    def _name(self):
        return self._random.randbytes(8).hex()
