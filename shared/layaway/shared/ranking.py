"""Orders a reranker's scores. A worker does so for its documents, and a router for all."""

from collections.abc import Iterable

from layaway.v1 import generation_pb2 as pb


def best_first(results: Iterable[pb.RankedDocument], top_n: int) -> list[pb.RankedDocument]:
    """Equal scores keep the documents' order. A `top_n` of 0 keeps all."""
    return sorted(results, key=lambda each: (-each.score, each.index))[: top_n or None]
