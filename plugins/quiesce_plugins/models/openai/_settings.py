"""The keys of a `[models.NAME]` whose backend is "openai"."""

from typing import Annotated, Any, Literal

import msgspec


class Settings(msgspec.Struct, frozen=True):
    model: Annotated[str, msgspec.Meta(min_length=1)]
    base_url: str | None = None
    api_key_env: str | None = None
    max_tokens: Annotated[int, msgspec.Meta(ge=1)] | None = None
    effort: str | None = None
    output: Literal["json_schema", "instructions"] = "json_schema"
    extra: dict[str, Any] = {}
    retries: Annotated[int, msgspec.Meta(ge=0)] = 2
    timeout: Annotated[float, msgspec.Meta(gt=0)] = 300.0

    def __post_init__(self) -> None:
        # Neither value is quoted, since either may hold a secret.
        if not self.key_variable.isidentifier():
            raise ValueError('"api_key_env" must be the name of an environment variable, not the key itself')
        if self.base_url is not None and not self.base_url.startswith(("http://", "https://")):
            raise ValueError('"base_url" must be an address that starts with http:// or https://')

    @property
    def key_variable(self) -> str:
        return self.api_key_env or "OPENAI_API_KEY"

    @property
    def provider(self) -> str:
        """Marks the blocks that only this model understands. One protocol serves many providers."""
        return f"openai:{self.model}"
