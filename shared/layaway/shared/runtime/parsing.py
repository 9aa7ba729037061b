"""Parses a request, after checking that it doesn't have too many fields or ids.

An empty entry takes two bytes on the wire and over a hundred in memory, so the limit on a
message's bytes doesn't bound what parsing it costs. And no other thread runs while protobuf parses.
"""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import TypeVar, cast

from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import DecodeError, Message

from layaway.shared.errors import InvalidArgument
from layaway.shared.limits import MESSAGE_FIELDS, TOKEN_IDS, check_size

M = TypeVar("M", bound=Message)

_SLICE_BYTES = 64 << 10
_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_LONGEST_VARINT = 10
_CONTINUATION_BYTES = bytes(range(0x80, 0x100))


def parse(data: bytes, deserialize: Callable[[bytes], Message]) -> Message:
    try:
        if len(data) > MESSAGE_FIELDS:
            fields = _fields(memoryview(data), cast(Descriptor, deserialize(b"").DESCRIPTOR))
            if next(islice(fields, MESSAGE_FIELDS, None), None) is not None:
                raise InvalidArgument(
                    f"the request has too many fields and entries; the limit is {MESSAGE_FIELDS}"
                )
        return deserialize(data)
    except DecodeError:
        raise InvalidArgument("the request isn't a valid message for this call") from None


def parse_in_slices(data: bytes, kind: type[M]) -> M:
    """Lets other threads run, for a trusted message that may have millions of fields."""
    message, start, at = kind(), 0, 0
    while len(data) - start > _SLICE_BYTES and at < len(data):
        tag, at = _varint(data, at)
        if (wire_type := tag & 7) in _FIXED_BYTES:
            at += _FIXED_BYTES[wire_type]
        else:
            value, at = _varint(data, at)
            at += value if wire_type == _DELIMITED else 0
        if at - start >= _SLICE_BYTES:
            message.MergeFromString(data[start:at])
            start = at
    message.MergeFromString(data[start:])
    return message


def _fields(whole: memoryview, root: Descriptor) -> Iterator[int]:
    """The number of each field, at any depth. A packed list of numbers is one field."""
    pending = [(whole, root)]
    while pending:
        data, descriptor = pending.pop()
        at = 0
        while at < len(data):
            tag, at = _varint(data, at)
            number, kind = divmod(tag, 8)
            yield number
            if kind == _VARINT:
                _, at = _varint(data, at)
            elif kind == _DELIMITED:
                size, at = _varint(data, at)
                field = descriptor.fields_by_number.get(number) if size else None
                inner = field.message_type if field else None
                if inner and not inner.GetOptions().map_entry:
                    pending.append((data[at : at + size], inner))
                elif size > TOKEN_IDS and field and field.type == FieldDescriptor.TYPE_UINT32:
                    _check_ids(field.name, data[at : at + size])
                at += size
            else:
                at += _FIXED_BYTES.get(kind, 0)


def _check_ids(field: str, packed: memoryview) -> None:
    """Each varint has one byte that ends it."""
    count = len(packed.tobytes().translate(None, _CONTINUATION_BYTES))
    check_size(field, count, TOKEN_IDS, "entries")


def _varint(data: bytes | memoryview, at: int) -> tuple[int, int]:
    """The value, and where it ends."""
    if at < len(data) and (first := data[at]) < 0x80:
        return first, at + 1
    value = 0
    for index, byte in enumerate(data[at : at + _LONGEST_VARINT]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, at + index + 1
    raise DecodeError
