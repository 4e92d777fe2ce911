"""One collection, read and written through a turn's state."""

from collections.abc import Callable
from typing import Generic, TypeVar

import msgspec

from quiesce import InvalidInput, Turn
from quiesce.contracts.keys import scope_prefix, segment
from quiesce.contracts.stores import Collection, Filter
from quiesce.lowlevel import check_same

from . import _codec
from ._finding import IndexSearch, OutOfOrder, field_for, first_by_key, note_key
from ._index import Index, Keeper
from ._query import ORDERINGS, Query
from ._stored import Row, name_of, read_row

T = TypeVar("T")


class Rows(Generic[T]):
    def __init__(
        self, turn: Turn, collection: Collection[T], area: str = "stores", keeper: Keeper | None = None
    ) -> None:
        if collection.scoped and turn.scope is None:
            raise InvalidInput(
                f'collection "{collection.name}" is scoped, and this turn has no scope: '
                "set `scope` on its trigger, or where the message is sent"
            )
        self.collection = collection
        self._state = turn.state
        self._turn = turn
        self._keeper = keeper
        scope = scope_prefix(turn.scope if collection.scoped else None)
        self._prefix = f"{scope}{area}/{collection.name}/"
        self._index = Index(scope, collection)

    async def get(self, key: str) -> T | None:
        row = await self._state.get(self._locate(key), type=Row)
        return None if row is None else read_row(self.collection, row)

    def put(self, key: str, value: T) -> None:
        where = self._locate(key)
        kind = self.collection.type
        if not isinstance(value, dict if issubclass(kind, dict) else kind):
            raise InvalidInput(
                f"{name_of(self.collection, key)} must be of type {kind.__name__}, not {type(value).__name__}"
            )
        try:
            # Structs do not check their fields when built, and one unreadable row would fail every later scan.
            data = _codec.encode(value, kind)
            stored = _codec.decode(data, kind)
            check_same(value, stored)
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidInput(f"{name_of(self.collection, key)} does not fit {kind.__name__}: {error}") from None
        entries = [self._index.entry(field, key, stored) for field in self.collection.indexes]
        self._state.put(where, Row(self.collection.version, key, msgspec.Raw(data)))
        note_key(self._turn, self._prefix, key)
        for entry in entries:
            self._state.put(entry, key)

    def delete(self, key: str) -> None:
        self._state.delete(self._locate(key))

    async def scan(self) -> dict[str, T]:
        rows = await self._state.scan(self._prefix, type=Row)
        return {row.key: read_row(self.collection, row) for row in sorted(rows.values(), key=lambda row: row.key)}

    async def query(
        self,
        *where: Filter | Callable[[T], bool],
        order_by: str | None = None,
        descending: bool = False,
        limit: int | None = None,
        after: tuple[str, T] | None = None,
    ) -> dict[str, T]:
        query = Query(self.collection, where, order_by, descending, limit, after)
        return query.select(await self._candidates(query)) if limit != 0 else {}

    async def _candidates(self, query: Query[T]) -> dict[str, T]:
        if self._keeper and (field := field_for(query)) and await self._keeper.is_whole(self._turn, self._index):
            search = IndexSearch(self._turn, self._index, field, query, self.get)
            try:
                found = await search.rows()
            except OutOfOrder:
                return await self.scan()
            self._keeper.note_stale(self._index, search.stale)
            if not found and any(each.op in ORDERINGS for each in query.filters):
                query.select(await self._keeper.any_row(self._index))  # a bound of the wrong type is an error still
            return found
        if query.limit and query.order_by is None:
            first = await first_by_key(self._turn, self._prefix, query)
            if first is not None:
                return first
        return await self.scan()

    def _locate(self, key: str) -> str:
        if not isinstance(key, str):
            raise InvalidInput(f'a key of collection "{self.collection.name}" must be text, not {key!r:.80}')
        return self._prefix + segment(key)
