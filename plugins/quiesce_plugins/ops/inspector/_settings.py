"""The keys of `[plugin.inspector]`."""

from typing import Annotated, Literal

import msgspec

from quiesce.console import Role

_Header = Annotated[str, msgspec.Meta(pattern=r"^[A-Za-z0-9-]+$")]


class Group(msgspec.Struct, forbid_unknown_fields=True):
    name: Annotated[str, msgspec.Meta(min_length=1)]
    role: Role
    scopes: list[Annotated[str, msgspec.Meta(min_length=1)]] | Literal["all"]
    agents: list[Annotated[str, msgspec.Meta(min_length=1)]] = []


class Proxy(msgspec.Struct, forbid_unknown_fields=True):
    secret_env: str
    groups: Annotated[list[Group], msgspec.Meta(min_length=1)]
    user_header: _Header = "X-Forwarded-User"
    groups_header: _Header = "X-Forwarded-Groups"
    path: Annotated[str, msgspec.Meta(pattern=r"^(/[\w.~-]+)*/?$")] = ""


class Section(msgspec.Struct):
    record: bool = False
    proxy: Proxy | None = None
