"""Typed, named, durable collections, and the tools that let an agent use them."""

from collections.abc import Awaitable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec

from quiesce import Kernel, Plugin, Turn, hookimpl, lifespan, provide, settings
from quiesce.contracts.stores import Collection, Store, Stores

if TYPE_CHECKING:
    from ._index import Keeper

T = TypeVar("T")


@settings
class Settings(msgspec.Struct):
    query: bool = False  # agents may read the collections that plugins provide
    define: bool = False  # agents may define collections of their own, and read and write those


class _Stores:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._opened: dict[str, Collection[Any]] = {}  # by name, as this process last saw each

    def open(self, turn: Turn, collection: Collection[T]) -> Store[T]:
        from ._rows import Rows

        self._opened[collection.name] = collection
        return Rows(turn, collection, keeper=self.keeper)

    @cached_property
    def keeper(self) -> "Keeper":
        from ._index import Keeper

        return Keeper(self._kernel, self._opened)


@provide
def stores(kernel: Kernel) -> Stores:
    return _Stores(kernel)


@hookimpl
def before_edge(turn: Turn, keys: Sequence[str], stores: Stores) -> Awaitable[None] | None:
    if isinstance(stores, _Stores) and any("stores/" in key for key in keys):
        return stores.keeper.before_edge(turn, keys)
    return None


@lifespan
def mount_tools(plugin: Plugin, own: Settings, stores: Stores) -> None:
    if own.query or own.define:
        from ._tools import enabled

        for function in enabled(stores, query=own.query, define=own.define):
            plugin.mount(function)
