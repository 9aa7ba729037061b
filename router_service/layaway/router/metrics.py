"""The router's metrics. Every label's values come from the operator's configuration."""

import asyncio
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

from prometheus_client import REGISTRY, Counter, Gauge, Histogram, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from layaway.shared.runtime.http_client import HttpClient, HttpError
from layaway.shared.runtime.service import SECONDS_BUCKETS
from layaway.v1.router_pb2 import KeyUsage

_SCRAPE_TIMEOUT = 2


def _seconds(name: str, description: str, *labels: str) -> Histogram:
    return Histogram(f"layaway_router_{name}_seconds", description, labels, buckets=SECONDS_BUCKETS)


def _counter(name: str, description: str, *labels: str) -> Counter:
    return Counter(f"layaway_router_{name}_total", description, labels)


FIRST_TOKEN = _seconds("time_to_first_token", "From a request to its first token.", "model")
BETWEEN_TOKENS = _seconds("time_between_tokens", "From one token of a reply to the next.", "model")
QUEUEING = _seconds("queue", "Time in the router's queue.", "model")
REQUEST = _seconds("request_duration", "From a request to its result.", "model")
SCORING = _seconds("scoring", "Time spent waiting for the scorer.")
PREDICTION_ERROR = Histogram(
    "layaway_router_prediction_error_ratio",
    "The error of a predicted time to finish, over the true time.",
    buckets=(0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 0.75, 1, 2, 5),
)

REQUESTS = _counter("requests", "Requests for a reply, by how they ended.", "outcome")
TOKENS = _counter(
    "tokens", "Tokens of finished replies: prompt, reused or completion.", "model", "kind"
)
DECISIONS = _counter("decisions", "Requests placed.", "class", "device")
FAILOVERS = _counter("failovers", "Requests sent again because a worker dropped them.", "cause")
INTERRUPTIONS = _counter("interruptions", "Running replies that were paused or moved.", "kind")
WEIGHTS_SENT = _counter("weights_sent_bytes", "Models' files that joined machines fetched here.")
RELOADS = _counter("reloads", "Reloads of the configuration.", "outcome")
MIGRATIONS = _counter("migrations", "Conversations moved between workers.", "cause")
TRANSFER_BYTES = _counter("transfer_bytes", "State moved between workers, by its path.", "path")
RESTARTS = _counter("worker_restarts", "Workers that came back after going down.", "device")

IN_FLIGHT = Gauge("layaway_router_in_flight_requests", "Calls open on workers.")
WAITING = Gauge("layaway_router_waiting_requests", "Requests in the router's queue.", ["model"])
MISMATCHED = Gauge(
    "layaway_router_mismatched_replicas",
    "Workers left out because their model differs from the one that serves under its name.",
    ["model"],
)
WORKERS = Gauge("layaway_router_workers", "Workers, by health.", ["health"])

# A series that first appears at 1 has no rate, and an alert on it would miss that event.
for _series, _values in (
    (REQUESTS, ("ok", "cancelled", "resource_exhausted", "unavailable", "aborted", "internal")),
    (FAILOVERS, ("died", "faulted", "drained")),
    (TRANSFER_BYTES, ("direct", "relayed")),
    (INTERRUPTIONS, ("paused", "moved")),
    (MIGRATIONS, ("faster", "drain", "move")),
):
    for _value in _values:
        _series.labels(_value)


def key_families(keys: Sequence[KeyUsage]) -> list[Metric]:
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


async def exposition(children: Mapping[str, str], keys: Sequence[KeyUsage] = ()) -> bytes:
    """Ours, and those at the children's URLs with each one's name as the label `child`."""
    merged = _Merged()
    merged.add([*REGISTRY.collect(), *key_families(keys)], {})
    if not children:
        return generate_latest(merged)
    scraped = await asyncio.gather(*map(_scrape, children.values()))
    for child, families in zip(children, scraped, strict=True):
        merged.add(families, {"child": child})
    return generate_latest(merged)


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
