"""The console's page and the files that it loads. They hold no data, and so need no key."""

from functools import partial
from pathlib import Path

from starlette.responses import FileResponse, Response

from layaway.router.api.http.protocol import Call, Handler

_FOLDER = Path(__file__).with_name("static")
_PAGE = _FOLDER / "console.html"
_MEDIA_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    # A browser must not mix one release's modules with another's.
    "cache-control": "no-cache",
    # Only these files can run, no script can turn a string into markup, and nothing leaves.
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data: blob:; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "referrer-policy": "same-origin",
    # A browser would otherwise look up the host of each link in a reply.
    "x-dns-prefetch-control": "off",
}


async def _send(file: Path, media_type: str, call: Call) -> Response:
    return FileResponse(file, headers=_HEADERS, media_type=media_type)


FILES: dict[str, Handler] = {"/": partial(_send, _PAGE, "text/html")} | {
    f"/static/{file.relative_to(_FOLDER).as_posix()}": partial(_send, file, media_type)
    for suffix, media_type in _MEDIA_TYPES.items()
    for file in sorted(_FOLDER.rglob(f"*{suffix}"))
}
"""The handler of each path. Every file is a route of its own, so no request names a file."""
