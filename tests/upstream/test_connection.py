"""The adapter's HTTP connections."""

from contextlib import aclosing

from layaway.shared.settings.upstream import UpstreamSettings
from layaway.worker.chat.messages import Message, Role
from layaway.worker.reply.request import ReplyRequest
from layaway.worker.upstream.connection import Connection
from layaway.worker.upstream.dialects.base import GENERATES, UpstreamModel, UpstreamRequest
from layaway.worker.upstream.dialects.llama_server import LlamaServerDialect
from tests.support.stand_in import TEXT, StandIn


async def test_a_stream_from_llama_server_is_the_last_use_of_its_connection():
    reply = ReplyRequest(messages=(Message(Role.USER, "Hi"),))
    request = UpstreamRequest(UpstreamModel("m", GENERATES, 1), reply)
    with StandIn() as stand_in:
        connection = Connection(UpstreamSettings(url=stand_in.url))
        async with aclosing(LlamaServerDialect(connection).generate(request)) as chunks:
            assert "".join([chunk.token.text async for chunk in chunks]) == TEXT
        await connection.close()
    assert stand_in.requests[0].headers["connection"] == "close"
