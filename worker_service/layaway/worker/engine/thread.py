"""The one thread that computes on a device."""

import asyncio
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import TypeVar

from layaway.worker.engine.engine import LlmEngine
from layaway.worker.engine.job import EngineJob

T = TypeVar("T")


class DeviceThread:
    """Runs messages, steps each ACTIVE model in turn, and notifies the event loop.

    Models share the thread because each step uses all of the worker's cores.
    """

    def __init__(self, stream_interval: float, on_change: Callable[[], None]) -> None:
        self.engines: list[LlmEngine] = []
        """Only the device's thread changes this list, through `send` or `call`."""
        self._stream_interval = stream_interval
        self._on_change = on_change
        self._loop = asyncio.get_running_loop()
        self._inbox: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._busy_since: float | None = None
        self._streamed_at = 0.0
        self._thread = threading.Thread(target=self._run, name="device", daemon=True)
        self._thread.start()

    @property
    def cpu_seconds(self) -> float:
        """The processor time that this thread has used. On macOS, that of the whole process."""
        if sys.platform == "darwin":
            return time.process_time()
        return time.clock_gettime(time.pthread_getcpuclockid(self._thread.ident or 0))

    @property
    def step_seconds(self) -> float:
        """How long the current step or message has been running."""
        since = self._busy_since
        return 0.0 if since is None else time.monotonic() - since

    def send(self, message: Callable[[], object] = lambda: None) -> None:
        """Runs `message`, which must not raise, between two steps."""
        self._inbox.put(message)

    async def call(self, function: Callable[[], T]) -> T:
        """Runs `function` between two steps. Cancelling the caller doesn't cancel it."""
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()

        def message() -> None:
            try:
                future.set_result(function())
            except Exception as error:
                future.set_exception(error)

        self.send(message)
        return await asyncio.wrap_future(future)

    def _run(self) -> None:
        worked = False
        while True:
            self._take_messages(wait=not worked)
            self._busy_since = began = time.monotonic()
            worked = any([engine.step(self._streaming()) for engine in self.engines])  # noqa: C419
            self._report(began, idle=not worked)

    def _streaming(self) -> bool:
        return any(engine.streaming for engine in self.engines)

    def _take_messages(self, wait: bool) -> None:
        if wait:
            self._busy_since = None
        while wait or not self._inbox.empty():
            message = self._inbox.get()
            self._busy_since = time.monotonic()
            message()
            wait = False
        self._notify(self._take_urgent(), changed=True)

    def _report(self, began: float, idle: bool) -> None:
        jobs = self._take_urgent()
        changed = bool(jobs)
        # Waking the event loop takes a core from the model, so fast tokens are sent in groups.
        # An idle thread is about to wait, perhaps for a slow grammar, so it keeps none back.
        now = time.monotonic()
        if idle or now + (now - began) - self._streamed_at >= self._stream_interval:
            self._streamed_at = now
            for engine in self.engines:
                jobs += [job for job in engine.admission.running if job.has_output]
        self._notify(jobs, changed)

    def _take_urgent(self) -> list[EngineJob]:
        jobs: list[EngineJob] = []
        for engine in self.engines:
            jobs += engine.urgent
            engine.urgent.clear()
        return jobs

    def _notify(self, jobs: list[EngineJob], changed: bool) -> None:
        def deliver() -> None:
            for job in jobs:
                job.on_update()
            if changed:
                self._on_change()

        if jobs and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(deliver)
