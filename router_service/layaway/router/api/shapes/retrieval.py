"""What the routes that embed and rerank share."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from pydantic_core import to_json
from starlette.responses import Response

from layaway.router.api.http.bodies import Body
from layaway.router.api.http.protocol import Json, worker_header
from layaway.shared.runtime.offload import offload_if_large
from layaway.v1 import generation_pb2 as pb


class RetrievalBody(Body):
    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {"truncate_prompt_tokens": (-1,)}

    model: str = ""
    device: str = ""
    truncate: bool = False
    truncate_prompt_tokens: int | None = None
    """vLLM's way to ask for `truncate`."""

    @property
    def truncates(self) -> bool:
        return self.truncate or self.truncate_prompt_tokens is not None


def usage(prompt_tokens: int) -> Json:
    return {"prompt_tokens": prompt_tokens, "total_tokens": prompt_tokens}


async def vectors_response(
    answer: pb.EmbedResponse,
    workers: Sequence[str],
    fields: Json,
    name: str,
    entry: Callable[[int, Sequence[float]], Any],
) -> Response:
    """`fields`, and a list called `name` with an `entry` for each vector and its index."""

    def encode() -> bytes:
        # Each vector is encoded apart, so that other threads can run between them.
        entries = (entry(index, each.values) for index, each in enumerate(answer.embeddings))
        data = b",".join(to_json(each, inf_nan_mode="null") for each in entries)
        return b"%b,%b:[%b]}" % (to_json(fields).removesuffix(b"}"), to_json(name), data)

    content = await offload_if_large(answer.ByteSize(), encode)
    return Response(content, 200, worker_header(*workers), "application/json")
