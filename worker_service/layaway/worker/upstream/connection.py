"""HTTP to one upstream. Whatever goes wrong there comes out as one of our errors."""

import json
import os
import ssl
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager
from functools import lru_cache
from time import monotonic
from typing import Any

import httpx2

from layaway.shared import limits
from layaway.shared.errors import (
    ConfigurationError,
    LayawayError,
    ModelUnavailable,
    Overloaded,
    Unavailable,
    Unimplemented,
)
from layaway.shared.runtime.offload import offload_if_large
from layaway.shared.settings.upstream import UpstreamSettings

Json = dict[str, Any]

_TIMEOUT = {"connect": 5}
# Servers close an idle connection after 5 s, and a request that races with that would be lost.
_IDLE_SECONDS = 4
_QUOTED_CHARACTERS = 300
_MALFORMED = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)

_parsed_url = lru_cache(64)(httpx2.URL)


class Refusal(Unimplemented):
    """The upstream found fault with a request. Another worker may still serve it."""

    def __init__(self, message: str, status: int, error: Json) -> None:
        super().__init__(message)
        self.status = status
        self.error = error


class Connection:
    """A bare transport, so it knows no redirects, cookies or proxies, and is quicker for it."""

    def __init__(self, settings: UpstreamSettings) -> None:
        self.name = settings.name
        self.api = settings.base_url
        self.root = self.api.removesuffix("/v1")
        """Where a server has its own routes, beside OpenAI's."""
        self.heard_at = 0.0
        """When a reply last sent anything."""
        self._key = _key(settings)
        self._headers = {"accept-encoding": "identity", "user-agent": "layaway"}
        if self._key:
            self._headers["authorization"] = f"Bearer {self._key}"
        pool = httpx2.Limits(max_connections=None, keepalive_expiry=_IDLE_SECONDS)
        self._transport = httpx2.AsyncHTTPTransport(verify=_tls(settings), limits=pool)

    async def close(self) -> None:
        await self._transport.aclose()

    async def ask(self, url: str, body: Json | None = None) -> Json:
        """A GET, or with a body a POST."""
        async with self._open(url, body) as response:
            data = await self._read(response, limits.MAX_UPSTREAM_BODY_BYTES)
        answer: Json = await offload_if_large(len(data), lambda: json.loads(data))
        return answer

    async def has_route(self, url: str) -> bool:
        """A route that exists calls an empty request invalid, and computes nothing."""
        try:
            await self.ask(url, {})
        except Refusal as refusal:
            return refusal.status not in (404, 405, 501)
        except ModelUnavailable:
            pass
        return True

    async def events(self, url: str, body: Json, keep_alive: bool) -> AsyncGenerator[Json, None]:
        """Server-sent events."""
        async with self._open(url, body, keep_alive) as response:
            async for event in httpx2.EventSource(response, limits.MESSAGE_BYTES):
                if event.data and event.data != "[DONE]":
                    yield self._event(event.data)

    async def lines(self, url: str, body: Json) -> AsyncGenerator[Json, None]:
        """One JSON object on each line."""
        async with self._open(url, body) as response:
            unended = b""
            async for data in response.aiter_raw():
                *lines, unended = (unended + data).split(b"\n")
                if len(unended) > limits.MESSAGE_BYTES:
                    raise self.failure(f"sent a line of over {limits.MESSAGE_BYTES} bytes")
                for line in filter(bytes.strip, lines):
                    yield self._event(line)

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Surrounds code that takes an answer apart, which may then trust it to be well formed."""
        try:
            yield
        except _MALFORMED as error:
            raise self.failure(f"sent a malformed answer ({type(error).__name__})") from None

    def failure(self, what: str) -> Unavailable:
        return Unavailable(f"upstream {self.name} {what}")

    @asynccontextmanager
    async def _open(
        self, url: str, body: Json | None, keep_alive: bool = True
    ) -> AsyncIterator[httpx2.Response]:
        """Leaving early closes the connection, which is how an upstream learns of a cancel."""
        try:
            method = "GET" if body is None else "POST"
            headers = self._headers if keep_alive else self._headers | {"connection": "close"}
            request = httpx2.Request(
                method,
                _parsed_url(url),
                headers=headers,
                json=body,
                extensions={"timeout": _TIMEOUT},
            )
            async with aclosing(await self._transport.handle_async_request(request)) as response:
                response.request = request
                if not response.is_success:
                    data = await self._read(response, limits.MESSAGE_BYTES)
                    raise self._error(response.status_code, _error_of(data))
                yield response
        except (httpx2.HTTPError, httpx2.InvalidURL, ssl.SSLError) as error:
            cause = self._quote(str(error) or type(error).__name__)
            connected = not isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout)
            what = "broke off its answer" if connected else "can't be reached"
            raise self.failure(f"{what}: {cause}") from None

    async def _read(self, response: httpx2.Response, limit: int) -> bytearray:
        body = bytearray()
        async for data in response.aiter_raw():
            body += data
            if len(body) > limit:
                raise self.failure(f"sent an answer of over {limit} bytes")
        return body

    def _event(self, data: str | bytes) -> Json:
        event: Json = json.loads(data)
        if event.get("error"):
            raise self.failure(f"failed: {self._quote(_error_of(data)['message'])}")
        self.heard_at = monotonic()
        return event

    def _error(self, status: int, error: Json) -> LayawayError:
        said = f"upstream {self.name} answered {status}: {self._quote(error['message'])}"
        if status < 400:
            return self.failure(f"answered {status}, and redirects aren't followed; check its url")
        if status in (401, 403):
            return self.failure(f"answered {status}; check its api_key")
        if status == 429:
            return Overloaded(said)
        if status == 500:
            # Servers also answer so to a conversation that their template rejects. That mustn't
            # take the upstream away from other callers.
            return ModelUnavailable(said)
        return Refusal(said, status, error) if status <= 501 else Unavailable(said)

    def _quote(self, text: object) -> str:
        hidden = str(text).replace(self._key, "***") if self._key else str(text)
        return "".join(each if each.isprintable() else " " for each in hidden[:_QUOTED_CHARACTERS])


def _error_of(data: str | bytes | bytearray) -> Json:
    """OpenAI's error object. Ollama gives only the message, and a proxy may give a web page."""
    try:
        error = json.loads(data)["error"]
    except _MALFORMED:
        error = data if isinstance(data, str) else data.decode(errors="replace")
    return {"message": ""} | error if isinstance(error, dict) else {"message": error}


def _key(settings: UpstreamSettings) -> str | None:
    if not (variable := settings.api_key_variable):
        return settings.api_key
    key = os.environ.get(variable, "").strip()
    if not (key and key.isascii() and key.isprintable()):
        raise ConfigurationError(f"upstream {settings.name}: the variable {variable} holds no key")
    return key


def _tls(settings: UpstreamSettings) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=settings.tls_ca)
        if settings.tls_cert:
            context.load_cert_chain(settings.tls_cert, settings.tls_key)
    except OSError as error:
        raise ConfigurationError(
            f"upstream {settings.name}: tls_ca, tls_cert or tls_key can't be read: {error}"
        ) from None
    return context
