"""The worker's Prometheus counters and histograms. Only configured model names become labels."""

import logging
from collections.abc import Mapping

from prometheus_client import Counter, Histogram

from layaway.shared.runtime.service import SECONDS_BUCKETS

log = logging.getLogger(__name__)


def _seconds(name: str, meaning: str, *labels: str) -> Histogram:
    return Histogram(
        f"layaway_worker_{name}_seconds", meaning, ["model", *labels], buckets=SECONDS_BUCKETS
    )


LOAD = _seconds("load", "Time to reach WARM or ACTIVE.", "state")
QUEUE = _seconds("queue", "Time that a reply waited for a slot.")
FIRST_TOKEN = _seconds("time_to_first_token", "Time from queueing to a reply's first token.")
BETWEEN_TOKENS = _seconds("time_between_tokens", "Each reply's mean time between tokens.")
REQUEST = _seconds("request", "Time of a request that ran the model, activation included.")

REQUESTS = Counter(
    "layaway_worker_requests",
    "Requests that ran the model, by outcome: ok, or the gRPC status in lower case.",
    ["model", "outcome"],
)
RELOADS = Counter("layaway_worker_reloads", "Reloads of the configuration.", ["outcome"])
RELAXED = Counter(
    "layaway_worker_relaxed_replies",
    "Replies whose schemas had a keyword that couldn't be enforced.",
    ["model"],
)
IMAGES = Counter("layaway_worker_prompt_images", "Images in the prompts of replies.", ["model"])
ENCODED_IMAGES = Counter(
    "layaway_worker_encoded_images", "Images that were encoded, since no cache had them.", ["model"]
)
TOKENS = {
    kind: Counter(f"layaway_worker_{kind}_tokens", meaning, ["model"])
    for kind, meaning in {
        "prompt": "Tokens in the prompts of replies.",
        "reused": "Prompt tokens that came from a cache.",
        "generated": "Tokens in replies.",
        "reasoning": "Tokens of reasoning in replies.",
        "drafted": "Tokens guessed by speculation.",
        "accepted": "Drafted tokens that were kept.",
        "forced": "Tokens that a grammar dictated.",
    }.items()
}


def declare(model: str) -> None:
    """Starts the model's series at 0, so that `rate()` counts their first event."""
    counters = (RELAXED, IMAGES, ENCODED_IMAGES, *TOKENS.values())
    for metric in (QUEUE, FIRST_TOKEN, BETWEEN_TOKENS, REQUEST, *counters):
        metric.labels(model)
    REQUESTS.labels(model, "ok")
    LOAD.labels(model, "active")


def record_reply(
    model: str, tokens: Mapping[str, int], first_token: float | None, decode: float | None
) -> None:
    """`tokens` has keys of `TOKENS`. The times are seconds to the first token, and after it."""
    for kind, count in tokens.items():
        TOKENS[kind].labels(model).inc(count)
    if first_token is not None:
        FIRST_TOKEN.labels(model).observe(first_token)
    if decode is not None and tokens["generated"] > 1:
        BETWEEN_TOKENS.labels(model).observe(decode / (tokens["generated"] - 1))
    log.info("reply ended", extra={"model": model, **tokens})
