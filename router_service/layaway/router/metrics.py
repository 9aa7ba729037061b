"""The router's metrics. Every label's values come from the operator's configuration."""

from prometheus_client import Counter, Gauge, Histogram

from layaway.shared.runtime.service import SECONDS_BUCKETS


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
