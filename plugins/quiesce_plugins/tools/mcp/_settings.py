"""The `[mcp]` section. What is `AS_WRITTEN` is filled in for each connection."""

from pathlib import Path
from typing import Annotated, Literal

import msgspec

from quiesce import settings
from quiesce.lowlevel import AS_WRITTEN

Seconds = Annotated[float, msgspec.Meta(gt=0)]


class OAuth(msgspec.Struct, frozen=True):
    per_scope: bool = False
    scopes: list[str] | None = None
    redirect_uri: Annotated[str | None, AS_WRITTEN] = None
    client_id: Annotated[str | None, AS_WRITTEN] = None
    client_secret: Annotated[str | None, AS_WRITTEN] = None
    private_key: Annotated[str | None, AS_WRITTEN] = None
    issuer: Annotated[str | None, AS_WRITTEN] = None
    client_metadata_url: str | None = None
    grant: Literal["authorization_code", "client_credentials"] = "authorization_code"

    def __post_init__(self) -> None:
        has_credentials = bool(self.client_secret or self.private_key)
        if has_credentials and not (self.client_id and self.issuer):  # or the server could say where a secret goes
            raise ValueError('a secret or a key needs "client_id", and the "issuer" that it is registered with')
        if self.grant == "client_credentials" and (self.per_scope or not has_credentials):
            raise ValueError('"client_credentials" needs "client_secret" or "private_key", and is not for each scope')


class Server(msgspec.Struct, frozen=True):
    command: Annotated[str | None, AS_WRITTEN] = None
    args: Annotated[list[str], AS_WRITTEN] = []
    env: Annotated[dict[str, str], AS_WRITTEN] = {}
    env_file: Annotated[str | None, AS_WRITTEN] = None
    cwd: Annotated[str, AS_WRITTEN] = "."
    url: Annotated[str | None, AS_WRITTEN] = None
    headers: Annotated[dict[str, str], AS_WRITTEN] = {}
    sse: bool = False
    oauth: OAuth = OAuth()
    prefix: str | None = None
    tools: list[str] = msgspec.field(default_factory=lambda: ["*"])
    exclude: list[str] = []
    effects: dict[str, Literal["none", "idempotent", "once"]] = {}
    start_timeout: Seconds = 10.0
    timeout: Seconds = 60.0
    legacy: bool = False

    def __post_init__(self) -> None:
        if bool(self.command) == bool(self.url):
            raise ValueError('needs either "command" or "url"')
        if self.url and not self.url.startswith(("http://", "https://", "${")):
            raise ValueError('"url" must start with http:// or https://')


class Section(msgspec.Struct):
    servers: dict[str, Server] = {}
    files: list[Path] = []
    key: Annotated[str, AS_WRITTEN] = ""


@settings(top_level=True)
class Settings(msgspec.Struct):
    mcp: Section = msgspec.field(default_factory=Section)
