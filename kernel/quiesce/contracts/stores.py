"""Typed, named, durable collections. Their reads and writes are the turn's own, so they commit at its edge."""

import re
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Generic, Literal, Protocol, TypeVar

import msgspec

from .. import InvalidInput, Turn

__all__ = ["Collection", "Filter", "Store", "Stores"]

T = TypeVar("T")


@dataclass(frozen=True)
class Collection(Generic[T]):
    """A name, and the struct that its rows hold. `@provide` one to let agents query it.

    A `scoped` collection has separate rows for each `turn.scope`. `upgrades[n]` turns the JSON form of a version n row
    into that of version n + 1.
    """

    name: str
    type: type[T]
    _: KW_ONLY
    version: int = 1
    scoped: bool = False
    upgrades: Mapping[int, Callable[[Any], Any]] = field(default_factory=dict, hash=False)
    description: str = ""

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not re.fullmatch(r"[A-Za-z0-9_.-]{1,64}", self.name):
            raise InvalidInput(f'a collection\'s name is 1 to 64 letters, digits, "_", "." or "-": {self.name!r:.80}')
        if not (isinstance(self.type, type) and issubclass(self.type, msgspec.Struct)):
            raise InvalidInput(f'collection "{self.name}" needs a msgspec.Struct as its type, not {self.type!r}')
        if not isinstance(self.version, int) or self.version < 1:
            raise InvalidInput(f'collection "{self.name}" has version={self.version!r}: versions count from 1')
        for old in self.upgrades:
            if old not in range(1, self.version):
                raise InvalidInput(
                    f'collection "{self.name}" is at version {self.version}, so upgrades[{old!r}] would never run: '
                    "key each upgrade by the version that it starts from"
                )


class Filter(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A condition on a field, or on a path such as "author.name". "contains" looks in a text or a list."""

    field: str
    op: Literal["==", "!=", "<", "<=", ">", ">=", "in", "contains"]
    value: Any


class Store(Protocol[T]):
    """A collection as one turn or call sees it. A key is any text."""

    async def get(self, key: str) -> T | None: ...

    def put(self, key: str, value: T) -> None: ...

    def delete(self, key: str) -> None: ...

    async def scan(self) -> dict[str, T]:
        """Every row, in the order of the keys."""

    async def query(
        self,
        *where: Filter | Callable[[T], bool],
        order_by: str | None = None,
        descending: bool = False,
        limit: int | None = None,
    ) -> dict[str, T]:
        """The rows that meet every condition, in the order of a field or else of the keys."""


class Stores(Protocol):
    def open(self, turn: Turn, collection: Collection[T]) -> Store[T]:
        """Costs nothing. Open a collection with the `turn` that your own function was given."""
