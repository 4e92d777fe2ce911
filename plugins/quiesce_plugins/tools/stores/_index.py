"""A collection's indexes, and what keeps them true.

An entry is the key `stores/COLLECTION+FIELD/CODE/ROW`, which holds its row's key. A put stages its entries, and the
edge removes those of the row that it replaces. The key `stores/COLLECTION+` says what every writer must keep up. One
that does not deletes it, as the kernel does for a write from outside any turn, and the next query builds the indexes
again. An entry too many does no harm, since its row is tested. A query only notes it, and the next writer removes it.
"""

import asyncio
import hashlib
import secrets
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from itertools import islice
from typing import Any, Generic, TypeVar

import anyio
import anyio.lowlevel
import msgspec

from quiesce import InvalidInput, Kernel, Permanent, Transaction, Turn
from quiesce.contracts.keys import segment
from quiesce.contracts.stores import Collection
from quiesce.lowlevel import index_key

from ._codes import code_of, key_code
from ._query import reader
from ._stored import Row, read_row

T = TypeVar("T")

_AT_ONCE = 200
_REMEMBERED = 10_000


class Promise(msgspec.Struct, frozen=True):
    version: int
    fields: tuple[str, ...]
    build: str  # the indexes are whole once the key `stores/COLLECTION+built` holds this too

    def is_kept_by(self, collection: Collection[Any]) -> bool:
        return self.version == collection.version and {*self.fields} <= {*collection.indexes}


class Index(Generic[T]):
    """The indexes of one scope's rows of a collection."""

    def __init__(self, scope_prefix: str, collection: Collection[T]) -> None:
        self.collection = collection
        self.rows = f"{scope_prefix}stores/{collection.name}/"
        self.promise = f"{scope_prefix}stores/{collection.name}+"
        self.built = self.promise + "built"

    def of(self, field: str) -> str:
        return f"{self.promise}{_field_code(field)}/"

    def entry(self, field: str, key: str, row: T) -> str:
        return f"{self.of(field)}{code_of(reader(self.collection, field)(row))}/{key_code(key)}"

    def entries(self, stored: Row | None) -> set[str]:
        """None of a row that cannot be read, which must not keep it from being replaced."""
        with suppress(Permanent):
            if stored:
                row = read_row(self.collection, stored)
                return {self.entry(field, stored.key, row) for field in self.collection.indexes}
        return set()


class Keeper:
    def __init__(self, kernel: Kernel, opened: Mapping[str, Collection[Any]]) -> None:
        self._opened = opened
        self._kernel = kernel
        self._whole: dict[str, Promise] = {}
        self._stale: dict[str, dict[str, str]] = {}  # by promise: the entries that queries found to be too many
        self._building = anyio.Lock()

    def before_edge(self, turn: Turn, keys: Sequence[str]) -> Awaitable[None] | None:
        written: dict[tuple[str, str], list[str]] = {}
        for key in keys:
            promise = index_key(key)
            if promise:
                scope, _, name = promise.removesuffix("+").rpartition("stores/")
                written.setdefault((scope, name), []).append(key)
        return self._keep_up(turn, written, keys) if written else None

    async def _keep_up(self, turn: Turn, written: dict[tuple[str, str], list[str]], keys: Sequence[str]) -> None:
        staged = set(keys)
        for (scope, name), rows in written.items():
            where = f"{scope}stores/{name}+"
            collection = self._opened.get(name)
            promise = await turn.state.get(where, type=Promise)
            is_kept = False
            if collection and collection.indexes:
                index = Index(scope, collection)
                is_kept = await self._replace_entries(turn, index, rows, staged)
                if promise and _serves(promise, collection):
                    await self._remove_stale(index, staged)
            if promise and not (collection and is_kept and promise.is_kept_by(collection)):
                turn.state.delete(where)

    async def _replace_entries(self, turn: Turn, index: Index[Any], rows: list[str], staged: set[str]) -> bool:
        """False if a row was written past the index. The old rows are not the turn's reads, so a put stays blind."""
        try:
            old = await each_of(lambda key: self._kernel.get(key, type=Row), rows)
            new = [await turn.state.get(key, type=Row) for key in rows]
        except InvalidInput:  # something else has been put where a row belongs
            return False
        wanted = {entry for row in new for entry in index.entries(row)}
        earlier = {entry for row in old for entry in index.entries(row)}
        fields = tuple(map(index.of, index.collection.indexes))
        own = {entry for entry in staged if entry.startswith(fields)}
        for entry in sorted((earlier | own) - wanted):
            turn.state.delete(entry)
        return wanted <= staged

    def note_stale(self, index: Index[Any], entries: dict[str, str]) -> None:
        if entries:
            if len(self._stale) > _AT_ONCE:
                self._stale.clear()
            self._stale[index.promise] = dict(islice(entries.items(), _AT_ONCE))

    async def _remove_stale(self, index: Index[Any], staged: set[str]) -> None:
        """In a commit of its own, which holds only if no row has been put back meanwhile."""
        entries = self._stale.pop(index.promise, {})

        async def remove(keys: Transaction) -> None:
            for entry in sorted(entries.keys() - staged):
                row = await keys.get(index.rows + segment(entries[entry]), type=Row)
                own = index.entries(row)
                if row is None or (own and entry not in own):
                    keys.delete(entry)

        if entries:
            with suppress(InvalidInput):  # something else has been put where a row belongs
                await self._kernel.transact(remove)

    async def is_whole(self, turn: Turn, index: Index[Any]) -> bool:
        """Build the indexes if need be. The turn then conflicts with any write that passes them by."""
        known = self._whole.get(index.promise)
        if known is None or not _serves(known, index.collection):
            async with self._building:
                known = await self._build(index)
        if await turn.state.get(index.promise, type=Promise) == known:
            if len(self._whole) > _REMEMBERED:
                self._whole.clear()
            self._whole[index.promise] = known
            return True
        self._whole.pop(index.promise, None)
        return False

    async def any_row(self, index: Index[T]) -> dict[str, T]:
        """It is not among the turn's reads."""
        found = await self._kernel.scan(index.rows, type=Row, limit=1)
        return {row.key: read_row(index.collection, row) for row in found.values()}

    async def _build(self, index: Index[Any]) -> Promise:
        kernel = self._kernel
        collection = index.collection
        promise: Promise | None = await kernel.get(index.promise, type=Promise)
        if promise and _serves(promise, collection) and await kernel.get(index.built) == promise.build:
            return promise
        if not (promise and _serves(promise, collection)):
            promise = Promise(collection.version, tuple(collection.indexes), secrets.token_hex(8))
            await kernel.put(index.promise, promise)
        await self._add_missing_entries(index)
        await kernel.put(index.built, promise.build)
        return promise

    async def _add_missing_entries(self, index: Index[Any]) -> None:
        kernel = self._kernel
        present = set[str]()
        stored = list((await kernel.scan(index.rows, type=Row)).values())
        for field in index.collection.indexes:
            await anyio.lowlevel.checkpoint()
            present.update(await kernel.scan(index.of(field)))
        for start in range(0, len(stored), _AT_ONCE):
            await anyio.lowlevel.checkpoint()  # other turns and the leases must not wait for a large collection
            rows = {row.key: read_row(index.collection, row) for row in stored[start : start + _AT_ONCE]}
            entries = {index.entry(field, key, rows[key]): key for key in rows for field in index.collection.indexes}
            missing = [(entry, key) for entry, key in entries.items() if entry not in present]
            for at in range(0, len(missing), _AT_ONCE):
                await kernel.transact(partial(_put_each, missing[at : at + _AT_ONCE]))


async def _put_each(entries: list[tuple[str, str]], keys: Transaction) -> None:
    for entry, key in entries:
        keys.put(entry, key)


@lru_cache(1024)
def _field_code(field: str) -> str:
    return hashlib.sha256(field.encode()).hexdigest()[:12]


def _serves(promise: Promise, collection: Collection[Any]) -> bool:
    return promise.version == collection.version and {*promise.fields} == {*collection.indexes}


async def each_of(function: Callable[[Any], Awaitable[T]], items: Iterable[Any]) -> list[T]:
    results = list[T]()
    rest = iter(items)
    while some := list(islice(rest, _AT_ONCE)):
        results += await asyncio.gather(*map(function, some)) if len(some) > 1 else [await function(some[0])]
    return results
