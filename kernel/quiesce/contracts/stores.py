"""Typed, named, durable collections. Their reads and writes are the turn's own, so they commit at its edge."""

import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Generic, Literal, Protocol, TypeVar, cast

import msgspec

from .. import InvalidInput, Turn, json_schema

__all__ = ["Collection", "Filter", "Store", "Stores"]

T = TypeVar("T")


@dataclass(frozen=True)
class Collection(Generic[T]):
    """A name, and the struct, dataclass, TypedDict or Pydantic model that its rows hold.

    `@provide` one to let agents query it.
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
        self._check_type()
        if not isinstance(self.version, int) or self.version < 1:
            raise InvalidInput(f'collection "{self.name}" has version={self.version!r}: versions count from 1')
        for old in self.upgrades:
            if old not in range(1, self.version):
                raise InvalidInput(
                    f'collection "{self.name}" is at version {self.version}, so upgrades[{old!r}] would never run: '
                    "key each upgrade by the version that it starts from"
                )

    def _check_type(self) -> None:
        signs = ("__struct_fields__", "__dataclass_fields__", "__required_keys__", "model_fields")
        if not (isinstance(self.type, type) and any(hasattr(self.type, sign) for sign in signs)):
            kinds = "a msgspec.Struct, a dataclass, a TypedDict or a Pydantic model"
            raise InvalidInput(f'collection "{self.name}" needs {kinds} as its type, not {self.type!r}')
        if problem := _unstorable(cast(Any, self.type)):
            raise InvalidInput(f'collection "{self.name}" cannot hold {self.type.__name__}: {problem}')


@functools.lru_cache(256)
def _unstorable(kind: Any) -> str | None:
    try:
        schema = msgspec.json.encode(json_schema(kind))
    except NameError:  # it names a type that its module has yet to define
        return None
    except (TypeError, RuntimeError) as error:
        return str(error)
    return "a secret would be stored as asterisks" if b'"format":"password"' in schema else None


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
