"""Text from outside: files as editors and spreadsheets save them, and strings from a terminal."""

import logging
import re
from collections.abc import Iterable
from pathlib import Path

from layaway.shared.errors import InvalidArgument

log = logging.getLogger(__name__)

_MAX_NAMES = 8


def read_text(path: Path, encoding: str | None = None, remedy: str = "save it as UTF-8") -> str:
    """The file's text, with newlines for line ends. `remedy` ends each message about encodings."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InvalidArgument(f"can't read {path}: {error.strerror}") from None
    name = encoding or _detect_encoding(data)
    if name is None:
        raise InvalidArgument(f"{path} isn't a text file; {remedy}")
    if not encoding and not name.startswith(("utf", "ascii")):
        log.warning("%s is read as %s; if that is wrong, %s", path, name, remedy)
    try:
        text = data.decode(name)
    except LookupError:
        raise InvalidArgument(f"{name!r} is not a known encoding") from None
    except UnicodeError as error:
        raise InvalidArgument(f"{path} isn't {name} ({error}); {remedy}") from None
    # Files that were concatenated have a byte-order mark in the middle.
    return re.sub(r"\r\r\n|\r\n?", "\n", text.replace("\ufeff", ""))


def _detect_encoding(data: bytes) -> str | None:
    # Imported here, because most commands read no file.
    from chardet import EncodingEra, detect

    # The other eras include UTF-7, which an ASCII file with an API key in it can pass for.
    eras = EncodingEra.MODERN_WEB | EncodingEra.LEGACY_MAC
    return detect(data, encoding_era=eras, max_bytes=len(data) + 1, compat_names=False)["encoding"]


def replace_surrogates(text: str) -> str:
    """Protobuf and tokenizers refuse lone surrogates, which arguments and JSON escapes can hold."""
    return re.sub(r"[\ud800-\udfff]", "\ufffd", text)


def join_parts(parts: Iterable[str]) -> str:
    """A message's text from its parts, so that "12" and "3 items" don't read as "123 items"."""
    return "\n".join(filter(None, parts))


def join_names(names: Iterable[str]) -> str:
    """For a message, which stays short however many there are."""
    every = list(names)
    more = f" and {len(every) - _MAX_NAMES} more" if len(every) > _MAX_NAMES else ""
    return ", ".join(every[:_MAX_NAMES]) + more
