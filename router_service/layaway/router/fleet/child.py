"""The router's side of the protocol in `layaway.shared.runtime.child`."""

import asyncio
import json
import re
import secrets
import signal
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from typing import Any

import psutil

from layaway.router.fleet.link import Link
from layaway.router.fleet.spawning import SpareProcess, spawn
from layaway.shared.errors import FailedPrecondition, Unavailable
from layaway.shared.runtime.channels import error_from_code
from layaway.shared.settings import Settings
from layaway.shared.settings.models import ModelSettings

_HOST = "127.0.0.1"
_ANSWER = re.compile(rb'\{"(?:grpc_port|error|step|done)": .*\n')
_PRIVATE: dict[str, Any] = {
    "host": _HOST,
    "grpc_port": 0,
    "http_port": 0,
    "api_keys": [],
    "keys": {},
    "operator_key": None,
    "tls_cert": None,
    "tls_key": None,
    "tls_ca": None,
    "drain_delay": 0,
    "reload_interval": 0,
}


class Child:
    """One run of a service, reachable only by this router. `stop` must follow, whatever happens."""

    def __init__(
        self,
        module: str,
        settings: Settings,
        *arguments: str,
        access: Mapping[str, Any] = {},
        spare: SpareProcess | None = None,
    ) -> None:
        """`access` has the settings that open it to another machine instead."""
        self._key = secrets.token_urlsafe(32)
        self.settings = settings.model_copy(update={**_PRIVATE, "service_key": self._key, **access})
        self.metrics_url: str | None = None
        try:
            self._process = (spare and spare.take()) or spawn(module, *arguments)
        except OSError as error:
            raise Unavailable(f"its process can't be created: {error.strerror}") from None

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    async def connect(self) -> Link:
        """Raises FailedPrecondition if the child refuses to start, and Unavailable if it dies."""
        answering = asyncio.ensure_future(asyncio.to_thread(self._exchange, self.settings))
        # There is no time limit, because a worker may have a model to download first.
        frozen = 0
        while not (await asyncio.wait([answering], timeout=1))[0]:
            frozen = frozen + 1 if self._frozen() else 0
            if frozen >= self.settings.stall_timeout:
                raise Unavailable("it was suspended as it started")
        line = answering.result()
        if not line:
            raise Unavailable(f"it {await self.stop(grace=1)} as it started; see the log")
        answer = json.loads(line)
        if "error" in answer:
            raise FailedPrecondition(answer["error"])
        self.metrics_url = f"http://{_HOST}:{answer['http_port']}/metrics"
        return Link(f"{_HOST}:{answer['grpc_port']}", self._key)

    async def set_models(self, models: dict[str, ModelSettings]) -> None:
        """Has a child that is running reload. Calls must not overlap."""
        settings = self.settings.model_copy(update={"models": models})
        await anext(self.answers(settings))
        self.settings = settings

    async def answers(self, settings: Settings | None) -> AsyncIterator[dict[str, Any]]:
        """Sends the settings, and yields what comes back. An error or the child's end is raised."""
        while line := await asyncio.to_thread(self._exchange, settings):
            answer, settings = json.loads(line), None
            if "error" in answer:
                raise error_from_code(answer.get("code", FailedPrecondition.code), answer["error"])
            yield answer
        raise FailedPrecondition(f"its process {await self.stop(grace=1)}; see the server's log")

    async def stop(self, grace: float = 0) -> str:
        """Lets it save its state for up to `grace` seconds, and says how it ended."""
        self.metrics_url = None
        process = self._process
        try:
            if grace:
                process.terminate()
                with suppress(TimeoutError):
                    async with asyncio.timeout(grace):
                        await self._exited()
        finally:
            process.kill()
        code = await self._exited()
        for pipe in (process.stdin, process.stdout):
            if pipe:
                pipe.close()
        if code >= 0:
            return f"exited with status {code}"
        return f"was ended by a signal ({signal.strsignal(-code)})"

    def _exchange(self, settings: Settings | None) -> bytes:
        """Sends the settings, if any, and returns the next answer."""
        assert self._process.stdin and self._process.stdout
        unsent = settings.model_dump_json().encode() + b"\n" if settings else b""
        with suppress(OSError, ValueError):
            while unsent:
                unsent = unsent[self._process.stdin.write(unsent) :]
            # Whatever prints while the child imports its modules comes before the answer.
            for line in self._process.stdout:
                if answer := _ANSWER.search(line):
                    return answer[0]
        return b""

    def _frozen(self) -> bool:
        with suppress(psutil.Error):
            return psutil.Process(self._process.pid).status() == psutil.STATUS_STOPPED
        return False

    async def _exited(self) -> int:
        while (code := self._process.poll()) is None:
            await asyncio.sleep(0.01)
        return code
