"""The mount table."""

from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType
from typing import Any, TypeVar

import msgspec

from .._values._trigger import Trigger
from ._tool import Handler, Tool

T = TypeVar("T")


class Mount(msgspec.Struct, frozen=True):
    """A named service with a contract. Tools, handlers and triggers are mounts too.

    A `fallback` gives way to any other plugin's mount of the same name.
    """

    name: str
    contract: str
    plugin: str
    service: Any
    fallback: bool = False


def contract_of(kind: Any) -> str:
    """Contracts match by name, so that one outlives a reload of the module that defines it."""
    if isinstance(kind, type):
        return f"{kind.__module__}.{kind.__qualname__}"
    return repr(kind)


class Generation:
    """One immutable version of the mount table and the hooks."""

    def __init__(self, number: int, mounts: Iterable[Mount], hooked: Iterable[str]) -> None:
        self.number = number
        chosen: dict[tuple[str, str], Mount] = {}
        for mount in mounts:
            if not mount.fallback or (mount.contract, mount.name) not in chosen:
                chosen[mount.contract, mount.name] = mount
        self.all = tuple(chosen.values())
        self._hooked = sorted(set(hooked))
        self._services: dict[str, dict[str, Any]] = {}
        for mount in self.all:
            self._services.setdefault(mount.contract, {})[mount.name] = mount.service
        self.tools = self.services(Tool)
        self.handlers = self.services(Handler)
        self.triggers = self.services(Trigger)

    @property
    def hooked(self) -> list[str]:
        """The plugins whose hooks a call passes."""
        return list(self._hooked)

    def services(self, contract: Callable[..., T]) -> Mapping[str, T]:
        """The services that are mounted under a contract, by name. It is a class, typed so that a Protocol fits too."""
        return MappingProxyType(self._services.get(contract_of(contract), {}))
