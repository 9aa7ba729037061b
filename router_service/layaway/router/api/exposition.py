"""The page at /metrics: the router's own series, each key's, and its children's."""

import asyncio
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

from prometheus_client import REGISTRY, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from layaway.router import metrics
from layaway.router.fleet.registry import Fleet
from layaway.router.fleet.worker import Health
from layaway.router.scheduling.scheduler import Scheduler
from layaway.shared.runtime.http_client import HttpClient, HttpError
from layaway.v1.router_pb2 import KeyUsage

_SCRAPE_TIMEOUT = 2


def update_gauges(fleet: Fleet, scheduler: Scheduler) -> None:
    metrics.IN_FLIGHT.set(scheduler.in_flight)
    metrics.WAITING.clear()
    metrics.MISMATCHED.clear()
    for model in {model for view in fleet.views for model in view.replicas}:
        metrics.WAITING.labels(model).set(scheduler.waiting_for(model))
        replicas = (worker.view.stats[model] for worker in fleet.offering(model))
        metrics.MISMATCHED.labels(model).set(sum(bool(each.mismatch) for each in replicas))
    counts = Counter(worker.health for worker in fleet.workers)
    for health in Health:
        metrics.WORKERS.labels(health.value).set(counts[health])


async def exposition(children: Mapping[str, str], keys: Sequence[KeyUsage]) -> bytes:
    """Ours, and those at the children's URLs with each one's name as the label `child`."""
    merged = _Merged()
    merged.add([*REGISTRY.collect(), *_key_families(keys)], {})
    if not children:
        return generate_latest(merged)
    scraped = await asyncio.gather(*map(_scrape, children.values()))
    for child, families in zip(children, scraped, strict=True):
        merged.add(families, {"child": child})
    return generate_latest(merged)


def _key_families(keys: Sequence[KeyUsage]) -> list[Metric]:
    """The series for each key. They are made for each scrape, so a removed key leaves none."""
    name = "layaway_router_key_"
    requests = CounterMetricFamily(f"{name}requests", "Requests that have ended.", labels=["key"])
    refused = CounterMetricFamily(f"{name}refusals", "Requests refused with 429.", labels=["key"])
    pauses = CounterMetricFamily(f"{name}pauses", "Replies paused for others.", labels=["key"])
    tokens = CounterMetricFamily(
        f"{name}tokens", "Tokens: prompt, reused or completion.", labels=["key", "kind"]
    )
    unfinished = GaugeMetricFamily(
        f"{name}unfinished_requests", "Requests running or waiting.", labels=["key", "state"]
    )
    for key in keys:
        requests.add_metric([key.name], key.requests)
        refused.add_metric([key.name], key.refused)
        pauses.add_metric([key.name], key.pauses)
        for kind in ("prompt", "reused", "completion"):
            tokens.add_metric([key.name, kind], getattr(key, f"{kind}_tokens"))
        for state in ("running", "waiting"):
            unfinished.add_metric([key.name, state], getattr(key, state))
    return [requests, refused, pauses, tokens, unfinished] if keys else []


class _Merged(Collector):
    """The text format wants all of a family's samples together."""

    def __init__(self) -> None:
        self._families: dict[str, Metric] = {}

    def add(self, families: Iterable[Metric], labels: dict[str, str]) -> None:
        for family in families:
            empty = Metric(family.name, family.documentation, family.type)
            self._families.setdefault(family.name, empty).samples.extend(
                sample._replace(labels=sample.labels | labels) for sample in family.samples
            )

    def collect(self) -> Iterable[Metric]:
        return self._families.values()


async def _scrape(url: str) -> Iterable[Metric]:
    with suppress(HttpError, TimeoutError):
        async with (
            asyncio.timeout(_SCRAPE_TIMEOUT),
            HttpClient(url).request(url, keep_alive=False) as response,
        ):
            body = b"".join([part async for part in response])
        if response.status == 200:
            return list(text_string_to_metric_families(body.decode()))
    return ()
