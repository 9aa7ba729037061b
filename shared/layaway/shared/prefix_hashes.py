"""Hashes by which a router, which has no tokenizer, recognises what a worker has cached.

A request's text is cut into blocks, and each block's hash covers its owner and all the text up to
there. So the last hash that two requests share tells how long their common prefix is. A worker
publishes these hashes with each cached sequence; the protos call them `marks`. They only steer
placement: a worker decides reuse on the tokens.
"""

import json
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from hashlib import blake2b, sha256

from layaway.shared.images import IMAGE_TOKENS, split_content
from layaway.v1 import generation_pb2 as pb

CHARACTERS_PER_TOKEN = 4
_BLOCK = 512
_MAX_PUBLISHED = 64


@dataclass(frozen=True, slots=True)
class PrefixHash:
    hash: int
    characters: int
    """The length of all the text up to here."""
    keyed: bool = False
    """It names a conversation: it covers a `prompt_cache_key`, and all before the first reply.

    The key alone wouldn't do, because an agent runs several conversations under one.
    """


def scope_of(tenant: str, cache_salt: str) -> bytes:
    """The cache scope. KV is reused only between requests with the same tenant and salt."""
    return blake2b(json.dumps([tenant, cache_salt]).encode(), digest_size=16).digest()


def session_hash(tenant: str, session: str) -> int:
    digest = blake2b(json.dumps([tenant, session]).encode(), digest_size=8, person=b"session")
    return int.from_bytes(digest.digest())


def hash_prefixes(
    request: pb.GenerateRequest, tenant: str, reply: str | None = None
) -> list[PrefixHash]:
    """Shortest first; the last covers the whole request, and the `reply` if one is given."""
    digest = blake2b(scope_of(tenant, request.cache_salt), digest_size=8)
    hashes: list[PrefixHash] = []
    characters = 0
    key = request.prompt_cache_key.encode()
    for block, length in _blocks(request, reply):
        if key and hashes and block.startswith(b"assistant\0"):
            keyed = blake2b(digest.digest() + key, digest_size=8, person=b"key")
            hashes.append(PrefixHash(int.from_bytes(keyed.digest()), characters, keyed=True))
            key = b""
        digest.update(len(block).to_bytes(8) + block)
        characters += length
        hashes.append(PrefixHash(int.from_bytes(digest.digest()), characters))
    return hashes


def published(hashes: Sequence[PrefixHash]) -> tuple[int, ...]:
    """At most 64: the first, which others share; the keyed one; and the last, for a next turn."""
    if len(hashes) > _MAX_PUBLISHED:
        half = _MAX_PUBLISHED // 2
        keyed = [each for each in hashes[half:-half] if each.keyed]
        hashes = [*hashes[: half - len(keyed)], *keyed, *hashes[-half:]]
    return tuple(each.hash for each in hashes)


def _blocks(request: pb.GenerateRequest, reply: str | None) -> Iterator[tuple[bytes, int]]:
    for tool in request.tools:
        yield from _split("tool", tool.name + tool.description + tool.parameters)
    for message in request.messages:
        for part in split_content(message) if message.images else [message.content]:
            if isinstance(part, str):
                yield from _split(message.role, part)
            else:
                yield b"image\0" + sha256(part.data).digest(), IMAGE_TOKENS * CHARACTERS_PER_TOKEN
    if request.messages and reply is not None:
        yield from _split("assistant", reply)
    if request.prompt:
        yield from _split("", request.prompt + (reply or ""))
    for file in request.infill.files:
        yield from _split("file", file.name + file.text)
    if request.HasField("infill"):
        yield from _split("prefix", request.infill.prefix)
        yield from _split("suffix", request.infill.suffix)
    step = _BLOCK // CHARACTERS_PER_TOKEN
    for start in range(0, len(request.token_ids), step):
        ids = array("I", request.token_ids[start : start + step])
        yield ids.tobytes(), len(ids) * CHARACTERS_PER_TOKEN


def _split(role: str, text: str) -> Iterator[tuple[bytes, int]]:
    for start in range(0, max(len(text), 1), _BLOCK):
        block = text[start : start + _BLOCK]
        yield f"{role[:16]}\0{block}".encode(), len(block)
