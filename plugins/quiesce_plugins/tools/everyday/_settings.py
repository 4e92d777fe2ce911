"""The sections under `[tools]`."""

from ipaddress import ip_network
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from quiesce.lowlevel import AS_WRITTEN

Seconds = Annotated[float, msgspec.Meta(gt=0)]


class Files(msgspec.Struct):
    root: Path
    write: bool = True


class Shell(msgspec.Struct):
    root: Path | None = None
    timeout: Seconds = 120.0
    env: Annotated[dict[str, str], AS_WRITTEN] = {}


class Fetch(msgspec.Struct):
    allow: list[str] = msgspec.field(default_factory=lambda: ["*"])
    allow_private: list[str] = []
    timeout: Seconds = 30.0
    max_bytes: Annotated[int, msgspec.Meta(ge=1)] = 5_000_000

    def __post_init__(self) -> None:
        for network in self.allow_private:
            ip_network(network)


class Search(msgspec.Struct):
    provider: Literal["brave", "searxng", "tavily"]
    url: Annotated[str | None, AS_WRITTEN] = None
    key: Annotated[str | None, AS_WRITTEN] = None
    timeout: Seconds = 30.0

    def __post_init__(self) -> None:
        if self.provider == "searxng" and not self.url:
            raise ValueError('needs the "url" of your SearXNG, ending in /search')
        if self.provider != "searxng" and not (self.key or "").startswith("${"):
            raise ValueError('needs a "key" that refers to a secret, as in "${SEARCH_KEY}"')


class Section(msgspec.Struct):
    files: Files | None = None
    shell: Shell | None = None
    fetch: Fetch | None = None
    search: Search | None = None
