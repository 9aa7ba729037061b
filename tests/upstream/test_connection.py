"""The adapter's HTTP connections."""

import asyncio
import re
import socket
import ssl
import struct
from contextlib import aclosing, asynccontextmanager, closing, suppress
from types import SimpleNamespace

import pytest
import trustme

from layaway.shared import limits
from layaway.shared.errors import Unavailable
from layaway.shared.runtime import http_client
from layaway.shared.runtime.listeners import join_address
from layaway.shared.settings.upstream import UpstreamSettings
from layaway.worker.chat.messages import Message, Role
from layaway.worker.reply.request import ReplyRequest
from layaway.worker.upstream.connection import Connection
from layaway.worker.upstream.dialects.base import GENERATES, UpstreamModel, UpstreamRequest
from layaway.worker.upstream.dialects.llama_server import LlamaServerDialect
from tests.support.stack import free_ports
from tests.support.stand_in import TEXT, StandIn

OK = b"HTTP/1.1 200 OK\r\n"
WHOLE = OK + b'Content-Length: 7\r\n\r\n{"a":1}'
EVENTS = OK + b"Content-Type: Text/Event-Stream; charset=utf-8\r\n"
CHUNKED = EVENTS + b"Transfer-Encoding: chunked\r\n\r\n"
CLOSE = None


def chunks(*parts):
    return b"".join(b"%x\r\n%b\r\n" % (len(part), part) for part in parts)


@asynccontextmanager
async def answering(*parts, host="127.0.0.1"):
    """A server that sends these for each request. A connection's event is set at its end."""
    seen = SimpleNamespace(requests=[], connections=[])

    async def serve(reader, writer):
        seen.connections.append(ended := asyncio.Event())
        with closing(writer), suppress(OSError, asyncio.IncompleteReadError):
            while not writer.is_closing():
                head = await reader.readuntil(b"\r\n\r\n")
                length = re.search(rb"content-length: (\d+)|$", head)[1] or 0
                seen.requests.append(head + await reader.readexactly(int(length)))
                for part in parts:
                    writer.close() if part is CLOSE else writer.write(part)
        ended.set()

    async with await asyncio.start_server(serve, host, 0) as server:
        seen.address = join_address(host, server.sockets[0].getsockname()[1])
        with closing(Connection(UpstreamSettings(url=f"http://{seen.address}"))) as connection:
            yield connection, seen
        await asyncio.gather(*(ended.wait() for ended in seen.connections))


async def events(connection):
    return [each async for each in connection.events(connection.api, {}, keep_alive=True)]


async def test_a_request_is_valid_http_whatever_its_text():
    async with answering(WHOLE) as (connection, seen):
        assert await connection.ask(f"{connection.api}/é?q=a%20b", {"é": "\r\n"}) == {"a": 1}
    head, _, body = seen.requests[0].decode().partition("\r\n\r\n")
    assert head.splitlines()[:2] == ["POST /v1/%C3%A9?q=a%20b HTTP/1.1", f"host: {seen.address}"]
    assert body == '{"é":"\\r\\n"}'


@pytest.mark.parametrize(
    ("answer", "connections"),
    [
        ([WHOLE], 1),
        ([b"HTTP/1.1 100 Continue\r\n\r\n", WHOLE], 1),
        ([CHUNKED, chunks(b'{"a"', b":1}", b"")], 1),
        ([WHOLE.replace(OK, OK + b"Connection: close\r\n")], 2),
        ([OK + b'\r\n{"a":1}', CLOSE], 2),
        ([WHOLE + b"and more"], 2),
    ],
)
async def test_a_connection_is_used_again_only_after_a_clean_end(answer, connections):
    async with answering(*answer) as (connection, seen):
        assert [await connection.ask(connection.api) for _ in range(2)] == [{"a": 1}] * 2
    assert len(seen.connections) == connections


async def test_an_idle_connection_is_closed(monkeypatch):
    monkeypatch.setattr(http_client, "_IDLE_SECONDS", 0)
    async with answering(WHOLE) as (connection, seen):
        await connection.ask(connection.api)
        await seen.connections[0].wait()
        assert await connection.ask(connection.api) == {"a": 1}


async def test_events_are_read_however_their_bytes_are_split():
    stream = (
        ': hi\r\n\r\nid: 1\r\ndata: {"a":\r\ndata:"é"}\r\n\r\ndata: {"b":2}\n\ndata: [DONE]\n\n'
    )
    for parts in ([stream.encode()], [bytes([each]) for each in stream.encode()]):
        async with answering(CHUNKED, chunks(*parts, b"")) as (connection, _):
            assert await events(connection) == [{}, {"a": "é"}, {"b": 2}]


async def test_lines_are_read_however_their_bytes_are_split():
    parts = chunks(b'{"a"', b':1}\n\n{"b":2}\r', b"\n", b"")
    async with answering(CHUNKED, parts) as (connection, _):
        assert [each async for each in connection.lines(connection.api, {})] == [{"a": 1}, {"b": 2}]


async def test_leaving_a_stream_closes_its_connection():
    async with answering(CHUNKED) as (connection, seen):
        async with aclosing(connection.events(connection.api, {}, keep_alive=True)) as stream:
            assert await anext(stream) == {}
        await seen.connections[0].wait()


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        ([CLOSE], "broke off its answer"),
        ([CHUNKED, chunks(b"data: {}\n\n"), CLOSE], "broke off its answer"),
        ([EVENTS + b"Content-Length: 9\r\n\r\n", CLOSE], "broke off its answer"),
        ([b"SSH-2.0\r\n"], "isn't valid HTTP"),
        ([CHUNKED, b"no size\r\n"], "isn't valid HTTP"),
        ([OK, b"x: " + b"x" * 70_000], "headers have over 65536 bytes"),
        ([WHOLE], "didn't answer with a stream"),
        ([CHUNKED, chunks(b"x" * 101)], "a line of over 100 bytes"),
        ([CHUNKED, chunks(b"data: 1\n" * 50)], "an event of over 100 bytes"),
    ],
)
async def test_a_broken_answer_is_named(monkeypatch, answer, words):
    monkeypatch.setattr(limits, "MESSAGE_BYTES", 100)
    async with answering(*answer) as (connection, _):
        with pytest.raises(Unavailable, match=words):
            await events(connection)


async def test_a_reset_does_not_end_a_body_that_has_no_length():
    writers = []

    async def serve(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(OK + b"\r\nhalf")
        writers.append(writer)

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/"
        async with http_client.HttpClient(url).request(url) as response:
            assert await anext(response) == b"half"
            reset_on_close = socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
            writers[0].get_extra_info("socket").setsockopt(*reset_on_close)
            writers[0].transport.abort()
            with pytest.raises(http_client.HttpError, match="reset"):
                await anext(response)


async def test_a_server_on_ipv6_is_reached():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6")
    async with answering(WHOLE, host="::1") as (connection, _):
        assert await connection.ask(connection.api) == {"a": 1}


async def test_a_server_that_is_down_or_untrusted_cant_be_reached():
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    trustme.CA().issue_cert("127.0.0.1").configure_cert(tls)
    with StandIn(tls=tls) as untrusted:
        causes = {f"http://127.0.0.1:{free_ports(1)[0]}": "Errno", untrusted.url: "CERTIFICATE"}
        for url, cause in causes.items():
            connection = Connection(UpstreamSettings(url=url))
            with pytest.raises(Unavailable, match=f"can't be reached: .*{cause}"):
                await connection.ask(connection.api)


async def test_a_stream_from_llama_server_is_the_last_use_of_its_connection():
    reply = ReplyRequest(messages=(Message(Role.USER, "Hi"),))
    request = UpstreamRequest(UpstreamModel("m", GENERATES, 1), reply)
    with StandIn() as stand_in:
        connection = Connection(UpstreamSettings(url=stand_in.url))
        async with aclosing(LlamaServerDialect(connection).generate(request)) as stream:
            assert "".join([chunk.token.text async for chunk in stream]) == TEXT
        connection.close()
    assert stand_in.requests[0].headers["connection"] == "close"
