"""Typed, named, durable collections, and the tools that let an agent use them."""

from typing import TypeVar

import msgspec

from quiesce import Plugin, Turn, lifespan, provide, settings
from quiesce.contracts.stores import Collection, Store, Stores

T = TypeVar("T")


@settings
class Settings(msgspec.Struct):
    query: bool = False  # agents may read the collections that plugins provide
    define: bool = False  # agents may define collections of their own, and read and write those


class _Stores:
    def open(self, turn: Turn, collection: Collection[T]) -> Store[T]:
        from ._rows import Rows

        return Rows(turn, collection)


@provide
def stores() -> Stores:
    return _Stores()


@lifespan
def mount_tools(plugin: Plugin, own: Settings) -> None:
    if own.query or own.define:
        from ._tools import enabled

        for function in enabled(query=own.query, define=own.define):
            plugin.mount(function)
