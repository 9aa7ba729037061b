"""HTTP/1.1 to one server, on the parser that our own HTTP server uses.

httpx isn't used here, because it took a quarter of the time that we add to a first token.
"""

import asyncio
import socket
import ssl
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from string import punctuation
from typing import Self, cast
from urllib.parse import quote, urlsplit

import httptools

_CONNECT_SECONDS = 5
# Servers close an idle connection after 5 s, and a request that races with that would be lost.
_IDLE_SECONDS = 4
_HEADER_BYTES = 64 << 10


class HttpError(Exception):
    """The answer broke off, or isn't HTTP."""


class Unreachable(HttpError):
    """No connection could be made."""


class Response:
    """Iterating gives the body. Nothing slows the sender, so the reader mustn't wait on others.

    The parser calls the methods that begin with `on_`.
    """

    def __init__(self) -> None:
        self.status = 0
        self.headers: dict[bytes, bytes] = {}
        """In lower case, values too."""
        self.leaves_connection_usable = False
        self._parser = httptools.HttpResponseParser(self)
        self._parts: asyncio.Queue[bytes | HttpError | None] = asyncio.Queue()
        """An empty part for the headers, then the body's parts, then None or an error."""
        self._bytes_since_body = 0

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        part = await self._parts.get()
        if part is None:
            raise StopAsyncIteration
        if isinstance(part, HttpError):
            raise part
        return part

    def feed(self, data: bytes) -> None:
        self._bytes_since_body += len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._fail(f"it isn't valid HTTP ({error})")
        if self._bytes_since_body > _HEADER_BYTES:
            self._fail(f"its headers have over {_HEADER_BYTES} bytes")

    def feed_close(self, error: Exception | None) -> None:
        """A body with no length ends when its connection is closed, but not when it is reset."""
        has_length = b"content-length" in self.headers or b"transfer-encoding" in self.headers
        if self.status and not (has_length or error):
            self._parts.put_nowait(None)
        else:
            self._fail(str(error or "the connection was closed"))

    def on_message_begin(self) -> None:
        self.leaves_connection_usable = False

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:
            self.headers[name.lower()] = value.lower()

    def on_headers_complete(self) -> None:
        # An informational answer, such as 100 Continue, comes before the real one.
        if not self.status and (status := self._parser.get_status_code()) >= 200:
            self.status = status
            self._parts.put_nowait(b"")

    def on_body(self, data: bytes) -> None:
        self._bytes_since_body = 0
        self._parts.put_nowait(data)

    def on_message_complete(self) -> None:
        if self.status:
            self.leaves_connection_usable = self._parser.should_keep_alive()
            self._parts.put_nowait(None)

    def _fail(self, why: str) -> None:
        self.leaves_connection_usable = False
        self._parts.put_nowait(HttpError(why))


class _Socket(asyncio.Protocol):
    transport: asyncio.Transport
    response: Response | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if self.response:
            self.response.feed(data)
        else:
            self.transport.abort()

    def connection_lost(self, error: Exception | None) -> None:
        if self.response:
            self.response.feed_close(error)


class HttpClient:
    """Asks for URLs on the server of `url`. It knows no redirects, cookies or proxies."""

    def __init__(
        self, url: str, headers: Mapping[str, str] = {}, tls: ssl.SSLContext | None = None
    ) -> None:
        self._server = urlsplit(url)
        self._tls = (tls or True) if self._server.scheme == "https" else None
        self._headers = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        self._idle: dict[_Socket, asyncio.TimerHandle] = {}

    def close(self) -> None:
        for idle in list(self._idle):
            self._drop(idle)

    @asynccontextmanager
    async def request(
        self, url: str, json: bytes | None = None, keep_alive: bool = True
    ) -> AsyncIterator[Response]:
        """A GET, or with `json` a POST. Leaving before the body's end closes the connection."""
        used = self._take_idle() or await self._connect()
        response = used.response = Response()
        try:
            if used.transport.is_closing():
                raise HttpError("the connection was closed")
            used.transport.write(self._head(url, json, keep_alive) + (json or b""))
            await anext(response)
            yield response
        finally:
            used.response = None
            # A server may answer, with an error, before it has read all of the request.
            is_clean = response.leaves_connection_usable and response.status < 400
            if keep_alive and is_clean:
                loop = asyncio.get_running_loop()
                self._idle[used] = loop.call_later(_IDLE_SECONDS, self._drop, used)
            else:
                used.transport.abort()

    def _head(self, url: str, json: bytes | None, keep_alive: bool) -> bytes:
        target = quote("/" + url.split("/", 3)[3], safe=punctuation)
        host = self._server.netloc.encode("idna").decode()
        head = f"{'GET' if json is None else 'POST'} {target} HTTP/1.1\r\nhost: {host}\r\n"
        if json is not None:
            head += f"content-type: application/json\r\ncontent-length: {len(json)}\r\n"
        if not keep_alive:
            head += "connection: close\r\n"
        return f"{head}{self._headers}\r\n".encode()

    async def _connect(self) -> _Socket:
        """IPv4 comes first, because a name's IPv6 address is the likelier one never to answer."""
        host, port = self._server.hostname or "", self._server.port or (443 if self._tls else 80)
        connect, errors = asyncio.get_running_loop().create_connection, []
        for family in (socket.AF_INET, socket.AF_INET6):
            try:
                async with asyncio.timeout(_CONNECT_SECONDS):
                    return (await connect(_Socket, host, port, family=family, ssl=self._tls))[1]
            except (OSError, UnicodeError) as error:
                errors.append(error)
        # That a host has no address in one family says less than why the other failed.
        cause = min(errors, key=lambda error: isinstance(error, socket.gaierror))
        raise Unreachable(str(cause) or f"no connection in {_CONNECT_SECONDS} s")

    def _take_idle(self) -> _Socket | None:
        while self._idle:
            idle, expiry = self._idle.popitem()
            expiry.cancel()
            if not idle.transport.is_closing():
                return idle
        return None

    def _drop(self, idle: _Socket) -> None:
        self._idle.pop(idle).cancel()
        idle.transport.abort()
