"""Settings of every server."""

from typing import Literal, Self

from pydantic import Field, PositiveInt, model_validator

from layaway.shared.errors import ConfigurationError
from layaway.shared.settings.base import Group, Names, Port, Seconds, UserPath
from layaway.shared.settings.keys import KeyName, KeySettings


class ServerSettings(Group):
    host: str = "127.0.0.1"
    grpc_port: Port = 50051
    http_port: Port = 8080
    max_streams: PositiveInt = 1024
    """Open calls, beyond which new ones are refused."""

    api_keys: Names = Field(default=[], alias="api_key", repr=False)
    keys: dict[KeyName, KeySettings] = {}
    operator_key: str | None = Field(default=None, min_length=1, repr=False)
    service_key: str | None = Field(default=None, min_length=1, repr=False)
    """The key that a router sends to workers and the scorer."""
    allowed_origins: Names = Field(default=[], alias="allow_origin")
    """Web origins, other than the server's own, whose pages may call it."""

    tls_cert: UserPath | None = None
    tls_key: UserPath | None = None
    tls_ca: UserPath | None = None
    """Makes TLS between the services mutual, with this authority."""
    tls_server_name: str | None = None
    """The name that a router expects in workers' certificates, when it dials them by address."""

    keys_dir: UserPath | None = None
    """A folder whose files `api-keys`, `operator-key` and `service-key` hold those settings."""
    reload_interval: Seconds = 0
    """How often to look for a change in the configuration's files, and reload; 0 is never."""

    drain_delay: Seconds = 0
    """How long a server that has turned unready still takes new calls."""
    drain_timeout: Seconds = 60

    log_level: Literal["debug", "info", "warning", "error"] = "info"
    log_format: Literal["text", "json"] = "text"

    @property
    def user_keys(self) -> list[str]:
        """Every key but the operator's, named or not."""
        return list(dict.fromkeys([*self.api_keys, *(each.key for each in self.keys.values())]))

    @property
    def credential(self) -> str | None:
        """The one key that workers and the scorer accept."""
        if key := self.service_key or self.operator_key:
            return key
        if len(self.user_keys) > 1:
            raise ConfigurationError(
                "with several API keys, set service_key for the router to show to its workers"
            )
        return next(iter(self.user_keys), None)

    @model_validator(mode="after")
    def _check_server(self) -> Self:
        if self.grpc_port == self.http_port != 0:
            raise ValueError(f"--grpc-port and --http-port are both {self.grpc_port}")
        if (self.tls_cert is None) != (self.tls_key is None):
            raise ValueError("--tls-cert and --tls-key go together")
        if self.tls_ca and not self.tls_cert:
            raise ValueError("--tls-ca needs --tls-cert and --tls-key")
        return self

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        if self.operator_key in self.api_keys:
            raise ValueError("--operator-key must differ from every --api-key")
        owners = {self.operator_key: "operator_key"}
        for name, table in self.keys.items():
            if table.key in owners:
                raise ValueError(f"keys.{name} has the same key as {owners[table.key]}")
            owners[table.key] = f"keys.{name}"
        for key in (*self.user_keys, self.operator_key or "", self.service_key or ""):
            if not (key.isascii() and key.isprintable()) or key != key.strip():
                raise ValueError(
                    "a key must be printable ASCII, with no space or newline around it"
                )
        return self
