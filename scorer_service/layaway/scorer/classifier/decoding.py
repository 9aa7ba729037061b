"""A text file's characters, whichever program saved it."""

import codecs
import logging
from pathlib import Path

from charset_normalizer import from_bytes

from layaway.shared.errors import InvalidArgument

log = logging.getLogger(__name__)

# UTF-32 comes first, because its little-endian mark starts with UTF-16's.
_MARKS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
    ((codecs.BOM_UTF8,), "utf-8"),
)
_NOT_TEXT = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"PAR1")

# What spreadsheets write. Western text fits other code pages as well, so its own comes first.
_CODE_PAGES = ["cp1252", "cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "mac_roman"]
# Not cp949, in which almost any Japanese or Chinese text decodes as rare Korean syllables.
_CODE_PAGES += ["cp932", "gb18030", "euc_kr", "cp950"]


def read_text(path: Path, encoding: str | None = None) -> str:
    """With every line end as a newline, and no byte-order marks."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InvalidArgument(f"can't read {path}: {error.strerror}") from None
    if data.startswith(_NOT_TEXT):
        raise InvalidArgument(f"{path} is a workbook or an archive; save it as CSV or JSON Lines")
    encoding = encoding or _detect(data, path)
    try:
        text = data.decode(encoding)
    except LookupError:
        raise InvalidArgument(f"--encoding {encoding!r} is not a known encoding") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InvalidArgument(f"{path}, line {line}, isn't {encoding}; save it as UTF-8") from None
    # Files that were joined have a mark in the middle, and DOS ends a file with Ctrl-Z.
    text = text.replace("\ufeff", "").rstrip("\x1a\0")
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


def _detect(data: bytes, path: Path) -> str:
    for marks, encoding in _MARKS:
        if data.startswith(marks):
            return encoding
    # Both formats start with ASCII, half of whose bytes are zero in UTF-16.
    if b"\0" in data[:2]:
        return "utf-16-be" if data[0] == 0 else "utf-16-le"
    as_utf8 = data.decode(errors="replace")
    broken = as_utf8.count("\ufffd") - data.count("\ufffd".encode())
    # UTF-8 with a few bad bytes should be reported, not read as something else.
    if 2 * broken <= sum(not character.isascii() for character in as_utf8):
        return "utf-8"
    guess = _guess_code_page(data)
    if guess is None:
        raise InvalidArgument(f"{path} isn't UTF-8; save it as UTF-8, or give --encoding")
    log.warning("%s isn't UTF-8, so it is read as %s; --encoding names another", path, guess)
    return guess


def _guess_code_page(data: bytes) -> str | None:
    telling = b"\n".join(line for line in data.splitlines() if not line.isascii())
    matches = from_bytes(telling, cp_isolation=_CODE_PAGES, threshold=0.5)
    best = matches.best()
    if best is None:
        return None
    for match in matches:
        if "cp1252" in match.could_be_from_charset and match.chaos <= best.chaos:
            return "cp1252"
    return best.encoding
