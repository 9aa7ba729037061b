"""Which web pages may call the server."""

import ipaddress
from collections.abc import Mapping
from functools import lru_cache
from urllib.parse import urlsplit

from layaway.shared.errors import ConfigurationError, PermissionDenied
from layaway.shared.runtime.listeners import is_loopback
from layaway.shared.settings.server import ServerSettings

# Nobody can point these at an address of their choice through public DNS.
_LOCAL_NAMES = ("localhost", "host.docker.internal", "host.containers.internal")


class Origins:
    def __init__(self, settings: ServerSettings) -> None:
        self._allowed = {_normalise(origin) for origin in settings.allowed_origins}
        self._hosts = (*_LOCAL_NAMES, *(urlsplit(origin).hostname for origin in self._allowed))
        self._loopback = is_loopback(settings.host)

    def grants(self, origin: str) -> bool:
        """Whether pages of this other origin may read replies."""
        return "*" in self._allowed or origin.lower() in self._allowed

    def check(self, headers: Mapping[str, str]) -> None:
        if "*" in self._allowed:
            return
        host, origin = headers.get("host", ""), headers.get("origin")
        # After DNS rebinding a stranger's page counts as same-origin; only Host gives it away.
        if self._loopback and host and not _is_ours(host, self._hosts):
            raise PermissionDenied(
                f"this server has no key, and doesn't answer to the name {host!r}; "
                "use localhost, or start it with --api-key or --allow-origin"
            )
        if origin is None or self.grants(origin):
            return
        if origin.lower().partition("://")[2] != host.lower():
            raise PermissionDenied(
                f"pages of {origin!r} may not call this server; start it with --allow-origin"
            )

    def is_own_page(self, headers: Mapping[str, str]) -> bool:
        """Whether it is from no page, or from the server's own. `--allow-origin` plays no part."""
        host, origin = headers.get("host", ""), headers.get("origin")
        same_origin = origin is None or origin.lower().partition("://")[2] == host.lower()
        return same_origin and _is_ours(host, ("localhost",))


@lru_cache(16)
def _is_ours(host: str, names: tuple[str | None, ...]) -> bool:
    try:
        name = (urlsplit(f"//{host}").hostname or "").removesuffix(".")
        if name not in names and not name.endswith(".localhost"):
            ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def _normalise(origin: str) -> str:
    """As a browser writes it: lower case, with no path and no default port."""
    scheme, _, place = origin.lower().removesuffix("/").partition("://")
    if origin == "*":
        return origin
    try:
        valid = urlsplit(origin).hostname and not {"/", "*"} & set(place)
    except ValueError:
        valid = False
    if not valid:
        raise ConfigurationError(f"allow_origin: write {origin!r} as scheme://host[:port], or *")
    default_port = {"http": ":80", "https": ":443"}.get(scheme, "")
    return f"{scheme}://{place.removesuffix(default_port)}"
