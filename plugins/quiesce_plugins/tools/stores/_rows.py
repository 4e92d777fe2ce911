"""One collection, read and written through a turn's state."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar, cast

import msgspec

from quiesce import InvalidInput, Permanent, Turn
from quiesce.contracts.keys import scope_prefix, segment
from quiesce.contracts.stores import Collection, Filter

from . import _codec
from ._query import select

T = TypeVar("T")


class _Row(msgspec.Struct):
    version: int
    key: str  # the ledger's key may hold only a digest of it
    value: msgspec.Raw


class Rows(Generic[T]):
    def __init__(self, turn: Turn, collection: Collection[T], area: str = "stores") -> None:
        if collection.scoped and turn.scope is None:
            raise InvalidInput(
                f'collection "{collection.name}" is scoped, and this turn has no scope: '
                "set `scope` on its trigger, or where the message is sent"
            )
        self.collection = collection
        self._state = turn.state
        self._prefix = f"{scope_prefix(turn.scope if collection.scoped else None)}{area}/{collection.name}/"

    async def get(self, key: str) -> T | None:
        row = await self._state.get(self._locate(key), type=_Row)
        return None if row is None else self._read(row)

    def put(self, key: str, value: T) -> None:
        where, kind = self._locate(key), self.collection.type
        if not isinstance(value, dict if issubclass(kind, dict) else kind):
            raise InvalidInput(f"{self._name(key)} must be of type {kind.__name__}, not {type(value).__name__}")
        try:
            # Structs do not check their fields when built, and one unreadable row would fail every later scan.
            data = _codec.encode(value, kind)
            _codec.decode(data, kind)
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidInput(f"{self._name(key)} does not fit {kind.__name__}: {error}") from None
        self._state.put(where, _Row(self.collection.version, key, msgspec.Raw(data)))

    def delete(self, key: str) -> None:
        self._state.delete(self._locate(key))

    async def scan(self) -> dict[str, T]:
        rows = await self._state.scan(self._prefix, type=_Row)
        return {row.key: self._read(row) for row in sorted(rows.values(), key=lambda row: row.key)}

    async def query(
        self,
        *where: Filter | Callable[[T], bool],
        order_by: str | None = None,
        descending: bool = False,
        limit: int | None = None,
    ) -> dict[str, T]:
        if limit is not None and limit < 0:
            raise InvalidInput(f"limit must be 0 or more, not {limit}")
        return dict(select(self.collection, await self.scan(), where, order_by, descending)[:limit])

    def _locate(self, key: str) -> str:
        if not isinstance(key, str):
            raise InvalidInput(f'a key of collection "{self.collection.name}" must be text, not {key!r:.80}')
        return self._prefix + segment(key)

    def _name(self, key: str) -> str:
        return f'the row {key!r:.80} of collection "{self.collection.name}"'

    def _read(self, row: _Row) -> T:
        """Upgrades are not written back, so that reading never conflicts with another reader."""
        version, kind = self.collection.version, self.collection.type
        if row.version > version:
            raise Permanent(
                f"{self._name(row.key)} is at version {row.version}, and this code reads up to {version}: "
                "run the newer plugin that wrote it"
            )
        data = row.value if row.version == version else self._upgrade(row)
        try:
            return cast(T, _codec.decode(data, kind))
        except ValueError as error:
            fix = "raise its version and add an upgrade" if row.version == version else "check its upgrades"
            raise Permanent(f"{self._name(row.key)} does not fit {kind.__name__} ({error}): {fix}") from None

    def _upgrade(self, row: _Row) -> bytes:
        value: Any = msgspec.json.decode(row.value)
        for old in range(row.version, self.collection.version):
            if old not in self.collection.upgrades:
                raise Permanent(f"{self._name(row.key)} is at version {row.version}: add upgrades[{old}] to read it")
            try:
                value = _codec.json_form(self.collection.upgrades[old](value))
            except Exception as error:
                cause = f"{type(error).__name__}: {error}"
                raise Permanent(f"upgrades[{old}] failed on {self._name(row.key)}: {cause}") from error
        return msgspec.json.encode(value)
