"""How models are identified. Saved states hold these values, so no definition may ever change.

Each is an XXH3-128 hash with seed 0, as 32 hexadecimal digits. They guard against mix-ups and
damage, not against forgery.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

from xxhash import xxh3_128

from layaway.worker.models.conversion.checkpoint import Tensor
from layaway.worker.models.progress import progress

# The GGUF metadata key under which a conversion carries its checkpoint's fingerprint.
SOURCE_KEY = "layaway.source_fingerprint"

_CHUNK_BYTES = 1 << 22


def of_files(paths: Sequence[Path]) -> str:
    """The hash of the files' bytes, one file after another."""
    digest = xxh3_128()
    total = sum(path.stat().st_size for path in paths)
    with progress(f"Checking {paths[0].name}", total) as advance:
        for path in paths:
            with path.open("rb") as file:
                while chunk := file.read(_CHUNK_BYTES):
                    digest.update(chunk)
                    advance(len(chunk))
    return digest.hexdigest()


def of_checkpoint(tensors: Mapping[str, Tensor]) -> str:
    """The hash of each tensor in order of name: a line such as `a.weight BF16 8x4`, then its bytes.

    Sharding, file names and the configuration play no part.
    """
    digest = xxh3_128()
    for name, tensor in sorted(tensors.items()):
        shape = "x".join(map(str, tensor.shape))
        digest.update(f"{name} {tensor.dtype} {shape}\n".encode())
        digest.update(tensor.stored().data)
    return digest.hexdigest()


def of_hub_gguf(repository: str, model_name: str) -> str:
    """The hash of `hub owner/repo name`, in lower case.

    Nothing in a published GGUF ties it to its other quantizations, but its repository does.
    """
    return xxh3_128(f"hub {repository} {model_name}".lower().encode()).hexdigest()
