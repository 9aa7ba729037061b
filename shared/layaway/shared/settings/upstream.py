"""Settings of one upstream, which is another server that acts as a worker: `[[upstream]]`."""

from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field, PositiveFloat, model_validator

from layaway.shared.settings.base import Group, UserPath, split_commas
from layaway.shared.settings.models import ContextSize

UpstreamCapability = Literal["streaming", "raw_completion", "grammar", "logprobs", "embeddings"]


class UpstreamSettings(Group):
    url: str
    """What an OpenAI client takes as its base URL. One with no path gets `/v1`."""
    given_name: str | None = Field(default=None, alias="name", min_length=1)
    api_key: str | None = Field(default=None, pattern=r"^[!-~]+$", repr=False)
    api_key_variable: str | None = Field(default=None, min_length=1)
    """The environment variable that holds the key."""
    tls_ca: UserPath | None = None
    tls_cert: UserPath | None = None
    tls_key: UserPath | None = None
    """With `tls_cert`, the client certificate that the upstream is shown."""
    aliases: dict[str, Annotated[str, Field(min_length=1)]] = {}
    """The name that each of its models is served under, by the upstream's own name for it."""
    slots: int | None = Field(default=None, ge=1, le=1024)
    ctx: ContextSize | None = None
    capabilities: list[UpstreamCapability] | None = Field(default=None, min_length=1)
    """These three replace what the upstream says of itself."""
    timeout: PositiveFloat = 600
    """The longest wait for a reply's next token, in seconds. Loading and prefill count."""

    @property
    def name(self) -> str:
        return self.given_name or urlsplit(self.url).netloc

    @property
    def base_url(self) -> str:
        url = self.url.rstrip("/")
        return url if urlsplit(url).path else f"{url}/v1"

    @model_validator(mode="after")
    def _check_upstream(self) -> Self:
        url = urlsplit(self.url)
        if "@" in url.netloc or url.query or url.fragment:
            raise ValueError("a URL can't hold a password or a query; set the upstream's api_key")
        if url.scheme not in ("http", "https") or not url.hostname or url.port == 0:
            raise ValueError("write the URL as http://HOST:PORT or https://HOST:PORT")
        if not (self.url + self.name).isprintable() or " " in self.url:
            raise ValueError("the URL or the name has a space or a control character")
        if (self.tls_cert is None) != (self.tls_key is None):
            raise ValueError("tls_cert and tls_key go together")
        if (self.tls_ca or self.tls_cert) and url.scheme != "https":
            raise ValueError("tls_ca and tls_cert need an https:// URL")
        if self.api_key and self.api_key_variable:
            raise ValueError("api_key and api_key_variable both give the key; keep one")
        return self


def _as_tables(value: Any) -> Any:
    """A flag or a variable gives bare URLs, and `[upstream]` a single table."""
    entries = [value] if isinstance(value, dict) else split_commas(value)
    if not isinstance(entries, list):
        return value
    return [{"url": each.strip()} if isinstance(each, str) else each for each in entries]


Upstreams = Annotated[list[UpstreamSettings], BeforeValidator(_as_tables)]
