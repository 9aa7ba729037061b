"""Keys that contend: a question beside another key's batch job, and three busy keys' shares."""

import asyncio
import itertools
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager
from random import Random

from benchmarks.harness import machine, model_path, print_table
from benchmarks.servers import Layaway
from layaway.client import AsyncClient, Overloaded
from tests.support.routing import worker
from tests.support.scripted import scripted
from tests.support.stack import Process

WEIGHTS = {"one": 1, "two": 2, "four": 4}
_SLOTS, _MAX_QUEUE = 4, 16
_SETTINGS = {
    "keys": {
        name: {"key": name, "weight": weight}
        for name, weight in (WEIGHTS | {"batch": 1, "person": 1}).items()
    },
    "service_key": "service",
    "max_queue": _MAX_QUEUE,
    "log_level": "warning",
}
_QUESTION = (
    "Question {}: my train leaves at a quarter past nine and takes two hours and fifty minutes, "
    "and then I have to walk for twenty minutes to the office. When do I get there?"
)
_TURN_SECONDS = 6
_numbers = itertools.count()


class Load:
    """Counts the tokens that each key receives."""

    def __init__(self) -> None:
        self.tokens: Counter[str] = Counter()
        self._random = Random(0)

    async def ask(self, client: AsyncClient, key: str, prompt: str, tokens: int) -> float:
        """The seconds to the first token."""
        began, first = time.perf_counter(), None
        options = {"max_tokens": tokens, "ignore_eos": True, "speculation": False}
        async with client.stream(prompt.format(next(_numbers)), **options) as stream:
            async for token in stream:
                first = first or time.perf_counter()
                self.tokens[key] += len(token.ids)
        return first - began

    @asynccontextmanager
    async def busy(
        self, key: str, routers: Sequence[Process], requests: int, lengths: tuple[int, int]
    ) -> AsyncIterator[None]:
        """Keeps so many of the key's requests at each router."""

        async def keep_asking(client: AsyncClient) -> None:
            while True:
                try:
                    await self.ask(client, key, "Tell story {}.", self._random.randint(*lengths))
                except Overloaded:
                    await asyncio.sleep(0.5)

        clients = [AsyncClient(router.address, api_key=key) for router in routers]
        tasks = [asyncio.create_task(keep_asking(it)) for it in clients for _ in range(requests)]
        try:
            yield
        finally:
            for task in tasks:
                assert task.cancel(), task.exception()
            await asyncio.wait(tasks)
            for client in clients:
                await client.close()

    async def rate(self, work) -> float:
        """Everyone's tokens a second while `work` runs."""
        before, began = self.tokens.total(), time.perf_counter()
        await work
        return (self.tokens.total() - before) / (time.perf_counter() - began)


async def beside_a_batch(routers: Sequence[Process], rounds: int = 4) -> tuple:
    """The batch takes every slot and fills every router's queue. A question comes each second."""
    load, idle, beside, alone_rates, beside_rates = Load(), [], [], [], []

    async def questions(firsts: list[float], count: int, gap: float) -> None:
        for _ in range(count):
            pace = asyncio.create_task(asyncio.sleep(gap))
            firsts.append(await load.ask(person, "person", _QUESTION, 16))
            await pace

    async with AsyncClient(routers[0].address, api_key="person") as person:
        await questions([], 2, 0)
        for _ in range(rounds):
            await questions(idle, 4, 0.3)
            async with load.busy("batch", routers, _SLOTS + _MAX_QUEUE + 1, (300, 600)):
                await asyncio.sleep(1)
                assert (await person.status()).waiting == _MAX_QUEUE
                alone_rates.append(await load.rate(asyncio.sleep(_TURN_SECONDS / 2)))
                beside_rates.append(await load.rate(questions(beside, _TURN_SECONDS, 1)))
                alone_rates.append(await load.rate(asyncio.sleep(_TURN_SECONDS / 2)))
            await asyncio.sleep(0.5)
    quiet, loaded = statistics.median(idle), statistics.median(beside)
    throughput = statistics.fmean(beside_rates) / statistics.fmean(alone_rates)
    return quiet, loaded, loaded / quiet, max(beside), f"{throughput:.0%}"


async def by_weight(routers_of: dict[str, Sequence[Process]], seconds: float = 40) -> list[str]:
    """Each key's tokens, as a part of what its weight entitles it to."""
    load = Load()
    async with (
        load.busy("one", routers_of["one"], 5, (200, 400)),
        load.busy("two", routers_of["two"], 5, (10, 40)),
        load.busy("four", routers_of["four"], 5, (40, 200)),
    ):
        await asyncio.sleep(3)
        load.tokens.clear()
        await asyncio.sleep(seconds)
    per_weight = load.tokens.total() / sum(WEIGHTS.values())
    return [f"{load.tokens[key] / per_weight / weight:.0%}" for key, weight in WEIGHTS.items()]


@contextmanager
def two_routers() -> Iterator[list[Process]]:
    """In front of one scripted worker, which writes 50 tokens a second in each slot."""
    models = {"m": scripted(step_seconds=0.02, slots=_SLOTS)}
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        one = stack.enter_context(worker(folder, "w", models, service_key="service", preload=True))
        routers = (Process(folder, "router", worker=[one.address], **_SETTINGS) for _ in range(2))
        yield list(map(stack.enter_context, routers))


def _print_first_tokens(rows: dict[str, tuple]) -> None:
    print_table(
        f"A question's first token beside another key's batch ({machine()})",
        ("", "idle (s)", "beside it (s)", "times idle", "worst (s)", "throughput"),
        [(name, *row) for name, row in rows.items()],
    )


async def _on_scripted_workers(a: Process, b: Process) -> None:
    _print_first_tokens(
        {
            "scripted, one router": await beside_a_batch([a], rounds=2),
            "scripted, two routers": await beside_a_batch([a, b], rounds=2),
        }
    )
    layouts = {
        "one router": dict.fromkeys(WEIGHTS, (a,)),
        "two routers, every key at both": dict.fromkeys(WEIGHTS, (a, b)),
        "two routers, the heaviest key alone at one": {"one": [a], "two": [a], "four": [b]},
        "two routers, the lightest key alone at one": {"one": [a], "two": [b], "four": [b]},
    }
    print_table(
        "Three busy keys' tokens, against what their weights entitle them to",
        ("", *(f"weight {weight}" for weight in WEIGHTS.values())),
        [(name, *await by_weight(layout)) for name, layout in layouts.items()],
    )


def on_scripted_workers() -> None:
    with two_routers() as routers:
        asyncio.run(_on_scripted_workers(*routers))


def on_a_real_model() -> None:
    with Layaway(model_path(), _SLOTS, **_SETTINGS) as server:
        _print_first_tokens({"SmolLM2-135M": asyncio.run(beside_a_batch([server]))})


def main() -> None:
    on_scripted_workers()
    on_a_real_model()


if __name__ == "__main__":
    main()
