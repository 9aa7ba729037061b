"""The thread that owns Laya: it loads the model when first asked to, then answers in batches."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from enum import StrEnum, auto

from layaway.scorer import metrics
from layaway.scorer.backlog import Backlog, Job
from layaway.scorer.laya.answers import Answer
from layaway.scorer.laya.model import Laya
from layaway.scorer.laya.questions import Inquiry
from layaway.scorer.laya.source import DownloadFailed
from layaway.scorer.loading import LAYA_IS_OFF
from layaway.shared.errors import FailedPrecondition, LayawayError

log = logging.getLogger(__name__)

_LONGEST_RETRY_SECONDS = 3600


class LayaState(StrEnum):
    OFF = auto()
    IDLE = auto()
    LOADING = auto()
    READY = auto()
    UNAVAILABLE = auto()


class Runner:
    """Make it, and call it, on the event loop. `load` is None when Laya is turned off."""

    def __init__(self, load: Callable[[], Laya] | None, retry_seconds: float = 60) -> None:
        self._load = load
        self._retry_seconds = retry_seconds
        self._laya: Laya | None = None
        self._problem = LAYA_IS_OFF
        self._backlog = Backlog()
        self._loop = asyncio.get_running_loop()
        self._settled = asyncio.Event()  # Set once the first attempt to load has ended.
        self._closing = threading.Event()
        # A daemon, so that a download doesn't keep the process from ending.
        self._thread = threading.Thread(target=self._run, name="laya", daemon=True)
        self._enter(LayaState.IDLE if load else LayaState.OFF)
        metrics.WAITING.set_function(self._backlog.__len__)

    def start(self) -> None:
        """Start loading, unless that has been done."""
        if self.state is LayaState.IDLE:
            self._enter(LayaState.LOADING)
            self._thread.start()

    async def loaded(self) -> Laya:
        """Wait for Laya to load. Raises FailedPrecondition, at once if it is known not to."""
        self.start()
        if self.state is LayaState.LOADING:
            await self._settled.wait()
        if self._laya is None:
            raise FailedPrecondition(self._problem)
        return self._laya

    async def submit(self, inquiry: Inquiry) -> list[Future[Answer]]:
        """Queue the questions. Cancel their futures to withdraw them."""
        laya = await self.loaded()
        return self._backlog.add(await asyncio.to_thread(laya.prompts, inquiry))

    async def ask(self, inquiry: Inquiry) -> list[Answer]:
        futures = await self.submit(inquiry)
        try:
            return [await asyncio.wrap_future(future) for future in futures]
        finally:
            for future in futures:
                future.cancel()

    async def close(self) -> None:
        self._closing.set()
        self._backlog.close()
        if self.state is LayaState.READY:
            # The runtime aborts the process if the interpreter ends during a pass.
            await asyncio.to_thread(self._thread.join)

    def _enter(self, state: LayaState) -> None:
        self.state = state
        metrics.LAYA_STATE.state(state)

    def _run(self) -> None:
        if laya := self._obtain():
            while batch := self._backlog.take():
                _answer(laya, batch)

    def _obtain(self) -> Laya | None:
        assert self._load is not None
        delay = self._retry_seconds
        while True:
            started = time.monotonic()
            try:
                self._laya = laya = self._load()
            except Exception as error:
                self._report(error)
                if not isinstance(error, DownloadFailed) or self._closing.wait(delay):
                    return None
                delay = min(2 * delay, _LONGEST_RETRY_SECONDS)
            else:
                metrics.LOAD_SECONDS.set(time.monotonic() - started)
                log.info("Laya is ready: %s on %s", laya.name, laya.engine.description)
                self._settle(LayaState.READY)
                return laya

    def _report(self, error: Exception) -> None:
        self._problem = f"Laya is unavailable: {error}"
        if self.state is LayaState.LOADING:
            unforeseen = not isinstance(error, LayawayError)
            log.warning("%s; going on without it", self._problem, exc_info=unforeseen)
            self._settle(LayaState.UNAVAILABLE)

    def _settle(self, state: LayaState) -> None:
        self._enter(state)
        if not self._closing.is_set():
            self._loop.call_soon_threadsafe(self._settled.set)


def _answer(laya: Laya, batch: list[Job]) -> None:
    metrics.BATCHES.inc()
    try:
        answers = laya.answer([job.prompt for job in batch])
    except Exception as error:
        metrics.QUESTIONS.labels("failed").inc(len(batch))
        for job in batch:
            job.answer.set_exception(error)
        return
    metrics.QUESTIONS.labels("answered").inc(len(batch))
    metrics.TOKENS.inc(sum(len(job.prompt.ids) for job in batch))
    for job, answer in zip(batch, answers, strict=True):
        job.answer.set_result(answer)
