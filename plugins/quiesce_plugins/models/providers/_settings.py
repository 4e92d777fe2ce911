"""The keys of a `[models.NAME]` whose backend is "pydantic-ai"."""

from typing import Annotated, Any

import msgspec


class Settings(msgspec.Struct, frozen=True):
    model: str
    base_url: str | None = None
    api_key_env: str | None = None
    provider: dict[str, Any] = {}
    max_tokens: Annotated[int, msgspec.Meta(ge=1)] | None = None
    extra: dict[str, Any] = {}
    retries: Annotated[int, msgspec.Meta(ge=0)] | None = None  # unless given, these are the provider's own
    timeout: Annotated[float, msgspec.Meta(gt=0)] | None = None

    def __post_init__(self) -> None:
        provider, _, name = self.model.partition(":")
        if not (provider and name):
            raise ValueError('"model" must be PROVIDER:NAME, such as "google:gemini-3.8-flash"')
        # Neither value is quoted, since either may hold a secret.
        if self.api_key_env is not None and not self.api_key_env.isidentifier():
            raise ValueError('"api_key_env" must be the name of an environment variable, not the key itself')
        if self.base_url is not None and not self.base_url.startswith(("http://", "https://")):
            raise ValueError('"base_url" must be an address that starts with http:// or https://')

    @property
    def mark(self) -> str:
        """Marks the blocks that only this model understands."""
        return f"pydantic-ai:{self.model}"
