"""The `[mcp]` section, and the `.mcp.json` files that it names."""

from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from quiesce import Config, settings

Seconds = Annotated[float, msgspec.Meta(gt=0)]


class Server(msgspec.Struct, frozen=True):
    command: str | None = None
    args: list[str] = []
    env: dict[str, str] = {}
    cwd: str = "."
    url: str | None = None
    headers: dict[str, str] = {}
    prefix: str | None = None
    tools: list[str] = msgspec.field(default_factory=lambda: ["*"])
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


@settings(top_level=True)
class Settings(msgspec.Struct):
    mcp: Section = msgspec.field(default_factory=Section)


class _File(msgspec.Struct, rename="camel"):
    mcp_servers: dict[str, dict[str, Any]]


def servers(section: Section, config: Config) -> dict[str, Server]:
    found: dict[str, Server] = {}
    for path in section.files:
        try:
            entries = msgspec.json.decode(path.read_text("utf-8-sig"), type=_File).mcp_servers
        except (OSError, UnicodeDecodeError, msgspec.DecodeError) as error:
            raise config.error("mcp", f"cannot read {path.name}: {error}") from None
        for name, entry in entries.items():
            if entry.get("disabled") or name in section.servers:
                continue
            # Other clients give "timeout" in other units, and add keys of their own.
            shared = {key: entry[key] for key in ("command", "args", "env", "cwd", "url", "headers") if key in entry}
            try:
                found[name] = msgspec.convert(shared, Server)
            except msgspec.ValidationError as error:
                raise config.error("mcp", f'the server "{name}" in {path.name}: {error}') from None
    return found | section.servers
