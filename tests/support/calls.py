"""Short ways to call a worker or a router through a blocking stub."""

from contextlib import contextmanager

import grpc
import pytest

from layaway.v1 import generation_pb2 as pb
from layaway.v1 import worker_pb2
from tests.support.vocabulary import chat


def greedy(content="Hi", **fields):
    return chat(content, **{"temperature": 0, "max_tokens": 12, "activate": True} | fields)


def reply(stub, content="Hi", **fields):
    return stub.GenerateOnce(greedy(content, **fields), timeout=120).result


def together(stub, requests):
    """The results of requests sent all at once."""
    calls = [stub.GenerateOnce.future(request, timeout=120) for request in requests]
    return [call.result().result for call in calls]


def first_token(stream):
    return next(event.token for event in stream if event.HasField("token"))


def model_status(stub, model):
    return stub.GetInfo(worker_pb2.GetInfoRequest(model=model)).models[0]


def named(model):
    return worker_pb2.ModelRequest(model=model)


def save(stub, model, session):
    chunks = stub.SaveState(pb.SaveStateRequest(model=model, session=session))
    return b"".join(chunk.data for chunk in chunks)


def restore(stub, model, data, **fields):
    size = 1 << 20
    first = pb.RestoreStateRequest(model=model, data=data[:size], activate=True, **fields)
    rest = (
        pb.RestoreStateRequest(data=data[at : at + size]) for at in range(size, len(data), size)
    )
    return stub.RestoreState(part for parts in ([first], rest) for part in parts)


@contextmanager
def refused(code, *words):
    """The call fails with this status, and its message has all these words."""
    with pytest.raises(grpc.RpcError) as caught:
        yield
    details = caught.value.details()
    assert caught.value.code().name == code, details
    assert all(str(word) in details for word in words), details
