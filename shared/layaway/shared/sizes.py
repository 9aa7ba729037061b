"""Sizes in bytes, written for people."""

from pydantic import ByteSize


def human_size(size: int) -> str:
    """Such as `512 B` or `1.5 GiB`."""
    return ByteSize(size).human_readable(separator=" ")
