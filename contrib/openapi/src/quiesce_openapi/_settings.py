"""One entry of `[plugin.openapi.apis]`."""

from pathlib import Path
from typing import Annotated

import msgspec


class Api(msgspec.Struct):
    document: Path
    base_url: str
    token_env: str | None = None
    auth: Annotated[str, msgspec.Meta(pattern=r"^(bearer|basic|(header|query) [\w.-]+)$")] = "bearer"
    headers: dict[str, str] = {}
    idempotency_header: str | None = None
    operations: list[str] = msgspec.field(default_factory=lambda: ["*"])
    timeout: float = 30.0
