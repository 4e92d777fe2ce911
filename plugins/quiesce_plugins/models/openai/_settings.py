"""The keys of a `[models.NAME]` whose backend is "openai"."""

import os
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

import msgspec

from quiesce.contracts.model import Request

_AZURE = (".openai.azure.com", ".cognitiveservices.azure.com", ".services.ai.azure.com")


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
    api: Literal["responses", "chat"] | None = None

    def __post_init__(self) -> None:
        # Neither value is quoted, since either may hold a secret.
        if not self.key_variable.isidentifier():
            raise ValueError('"api_key_env" must be the name of an environment variable, not the key itself')
        if self.base_url is not None and not self.base_url.startswith(("http://", "https://")):
            raise ValueError('"base_url" must be an address that starts with http:// or https://')

    @property
    def key_variable(self) -> str:
        return self.api_key_env or "OPENAI_API_KEY"

    def address(self) -> str:
        return self.base_url or os.environ.get("OPENAI_BASE_URL") or "https://api.openai.com/v1"

    def _host(self) -> str:
        return f".{urlsplit(self.address()).hostname}"

    def _is_openai(self) -> bool:
        """Its regional hosts too."""
        return self._host().endswith(".api.openai.com")

    def is_openai_or_azure(self) -> bool:
        return self._is_openai() or self._host().endswith(_AZURE)

    def needs_key(self) -> bool:
        return bool(self.api_key_env) or self._is_openai()

    def spoken_api(self) -> str:
        return self.api or ("responses" if self._is_openai() else "chat")

    def provider(self) -> str:
        """Marks the blocks that only this model understands. One protocol serves many providers."""
        return f"openai:{self.model}" if self.spoken_api() == "chat" else f"openai-responses:{self.model}"

    def enforced_schema(self, request: Request) -> dict[str, Any] | None:
        """Ollama and vLLM hold every token to a schema that they are given, and so could make no call."""
        schema = request.output_schema or {}
        if self.output != "json_schema" or schema.get("type") != "object":
            return None
        return schema if not request.tools or self.is_openai_or_azure() else None
