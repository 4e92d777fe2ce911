"""Typed, named, durable collections. Their reads and writes are the turn's own, so they commit at its edge."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Generic, Literal, Protocol, TypeVar, cast

import msgspec

from quiesce import InvalidInput, Turn, json_schema

__all__ = ["Collection", "Filter", "Store", "Stores"]

T = TypeVar("T")


@dataclass(frozen=True)
class Collection(Generic[T]):
    """A name, and the struct, dataclass, TypedDict or Pydantic model that its rows hold.

    `@provide` one to let agents query it.
    A `scoped` collection has separate rows for each `turn.scope`. `upgrades[n]` turns the JSON form of a version n row
    into that of version n + 1. A query on one of the fields or paths in `indexes` reads only the rows that it needs.
    """

    name: str
    type: type[T]
    _: KW_ONLY
    version: int = 1
    scoped: bool = False
    upgrades: Mapping[int, Callable[[Any], Any]] = field(default_factory=dict, hash=False)
    description: str = ""
    indexes: Sequence[str] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not re.fullmatch(r"[A-Za-z0-9_.-]{1,64}", self.name):
            raise InvalidInput(f'a collection\'s name is 1 to 64 letters, digits, "_", "." or "-": {self.name!r:.80}')
        self._check_type()
        self._check_indexes()
        if not isinstance(self.version, int) or self.version < 1:
            raise InvalidInput(f'collection "{self.name}" has version={self.version!r}: versions count from 1')
        for old in self.upgrades:
            if old not in range(1, self.version):
                raise InvalidInput(
                    f'collection "{self.name}" is at version {self.version}, so upgrades[{old!r}] would never run: '
                    "key each upgrade by the version that it starts from"
                )

    def _check_indexes(self) -> None:
        if isinstance(self.indexes, str) or not all(isinstance(path, str) for path in self.indexes):
            raise InvalidInput(f'collection "{self.name}" needs a list of fields, as in indexes=["id"]')
        object.__setattr__(self, "indexes", tuple(dict.fromkeys(self.indexes)))
        for path in self.indexes:
            attribute_of(cast(Any, self.type), path.partition(".")[0])

    def _check_type(self) -> None:
        signs = ("__struct_fields__", "__dataclass_fields__", "__required_keys__", "model_fields")
        if not (isinstance(self.type, type) and any(hasattr(self.type, sign) for sign in signs)):
            kinds = "a msgspec.Struct, a dataclass, a TypedDict or a Pydantic model"
            raise InvalidInput(f'collection "{self.name}" needs {kinds} as its type, not {self.type!r}')
        problem = _unstorable(cast(Any, self.type))
        if problem:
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


@functools.lru_cache(maxsize=1024)
def attribute_of(kind: Any, name: str) -> str:
    """A field goes by its Python name or its JSON name."""
    if issubclass(kind, msgspec.Struct):
        known = dict(zip(kind.__struct_encode_fields__, kind.__struct_fields__, strict=True))
    elif hasattr(kind, "model_fields"):
        known = {field.alias or own: own for own, field in kind.model_fields.items()}
    else:  # a dataclass or a TypedDict
        known = {own: own for own in getattr(kind, "__dataclass_fields__", None) or kind.__annotations__}
    if name not in known and name not in known.values():
        raise InvalidInput(f'{kind.__name__} has no field "{name}". It has: {", ".join(known)}.')
    return str(known.get(name, name))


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
        after: tuple[str, T] | None = None,
    ) -> dict[str, T]:
        """The rows that meet every condition, in the order of a field or else of the keys.

        For the next page, give the last key and row of this one as `after`.
        """


class Stores(Protocol):
    def open(self, turn: Turn, collection: Collection[T]) -> Store[T]:
        """Costs nothing. Open a collection with the `turn` that your own function was given."""
