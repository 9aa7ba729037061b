"""HTTP to one upstream. Whatever goes wrong there comes out as one of our errors."""

import json
import os
import ssl
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager
from time import monotonic
from typing import Any

from layaway.shared import limits
from layaway.shared.errors import (
    ConfigurationError,
    LayawayError,
    ModelUnavailable,
    Overloaded,
    Unavailable,
    Unimplemented,
)
from layaway.shared.runtime.http_client import HttpClient, HttpError, Response, Unreachable
from layaway.shared.runtime.offload import offload_if_large
from layaway.shared.settings.upstream import UpstreamSettings

Json = dict[str, Any]

_QUOTED_CHARACTERS = 300
_MALFORMED = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)

_json_text = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode


class Refusal(Unimplemented):
    """The upstream found fault with a request. Another worker may still serve it."""

    def __init__(self, message: str, status: int, error: Json) -> None:
        super().__init__(message)
        self.status = status
        self.error = error


class Connection:
    def __init__(self, settings: UpstreamSettings) -> None:
        self.name = settings.name
        self.api = settings.base_url
        self.root = self.api.removesuffix("/v1")
        """Where a server has its own routes, beside OpenAI's."""
        self.heard_at = 0.0
        """When a reply last sent anything."""
        self._key = _key(settings)
        headers = {"accept-encoding": "identity", "user-agent": "layaway"}
        if self._key:
            headers["authorization"] = f"Bearer {self._key}"
        self._client = HttpClient(self.api, headers, _tls(settings))

    def close(self) -> None:
        self._client.close()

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
        """Server-sent events, after an empty one that says that the request was accepted."""
        async with self._open(url, body, keep_alive) as response:
            if not response.headers.get(b"content-type", b"").startswith(b"text/event-stream"):
                raise self.failure("didn't answer with a stream of events")
            yield {}
            data = bytearray()
            async with aclosing(self._lines(response)) as lines:
                async for line in lines:
                    if line.startswith(b"data:"):
                        data += line.removeprefix(b"data:") + b"\n"
                        self._check_size("an event", data, limits.MESSAGE_BYTES)
                    elif not line:
                        text, data = data.strip().decode(errors="replace"), bytearray()
                        if text not in ("", "[DONE]"):
                            yield self._event(text)

    async def lines(self, url: str, body: Json) -> AsyncGenerator[Json, None]:
        """One JSON object on each line."""
        async with self._open(url, body) as response, aclosing(self._lines(response)) as lines:
            async for line in lines:
                if line.strip():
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
    ) -> AsyncIterator[Response]:
        """Leaving early closes the connection, which is how an upstream learns of a cancel."""
        sent = None if body is None else _json_text(body).encode()
        try:
            async with self._client.request(url, sent, keep_alive) as response:
                if response.status >= 300:
                    data = await self._read(response, limits.MESSAGE_BYTES)
                    raise self._error(response.status, _error_of(data))
                yield response
        except HttpError as error:
            what = "can't be reached" if isinstance(error, Unreachable) else "broke off its answer"
            raise self.failure(f"{what}: {self._quote(error)}") from None

    async def _read(self, response: Response, limit: int) -> bytearray:
        body = bytearray()
        async for data in response:
            body += data
            self._check_size("an answer", body, limit)
        return body

    async def _lines(self, response: Response) -> AsyncGenerator[bytearray, None]:
        unended = bytearray()
        async for data in response:
            unended += data
            if b"\n" in data:
                *lines, unended = unended.split(b"\n")
                for line in lines:
                    yield line.removesuffix(b"\r")
            self._check_size("a line", unended, limits.MESSAGE_BYTES)

    def _check_size(self, what: str, data: bytearray, limit: int) -> None:
        if len(data) > limit:
            raise self.failure(f"sent {what} of over {limit} bytes")

    def _event(self, data: str | bytearray) -> Json:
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


def _error_of(data: str | bytearray) -> Json:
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
