"""The keys of a `[models.NAME]` whose backend is "anthropic"."""

from typing import Annotated, Literal
from urllib.parse import urlsplit

import msgspec

PROVIDER = "anthropic"  # marks the blocks that only this API understands


class Settings(msgspec.Struct, frozen=True):
    model: Annotated[str, msgspec.Meta(min_length=1)] = "claude-sonnet-5-6"
    base_url: str | None = None
    api_key_env: str = "ANTHROPIC_API_KEY"
    max_tokens: Annotated[int, msgspec.Meta(ge=1)] = 16384
    thinking: Literal["adaptive", "between_tools", "disabled"] | int | None = None
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    cache: bool | Literal["5m", "1h"] = True
    retries: Annotated[int, msgspec.Meta(ge=0)] = 2
    timeout: Annotated[float, msgspec.Meta(gt=0)] = 300.0

    def __post_init__(self) -> None:
        # Neither value is quoted, since either may hold a secret.
        if not self.api_key_env.isidentifier():
            raise ValueError('"api_key_env" must be the name of an environment variable, not the key itself')
        if self.base_url is not None and not _is_web_address(self.base_url):
            raise ValueError('"base_url" must be an address that starts with http:// or https://')
        if isinstance(self.thinking, int) and not 1024 <= self.thinking < self.max_tokens:
            raise ValueError(f'a "thinking" budget must be at least 1024 and less than max_tokens ({self.max_tokens})')


def _is_web_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
