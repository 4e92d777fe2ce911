"""Filtering and ordering rows."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import is_dataclass
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from typing import Any, Generic, TypeVar
from uuid import UUID

import msgspec

from quiesce import InvalidInput
from quiesce.contracts.stores import Collection, Filter, attribute_of

from ._codec import json_form

T = TypeVar("T")

ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_OPS = ["==", "!=", *ORDERINGS, "in", "contains"]
_LISTS = (list, tuple, set, frozenset)
_WRITTEN_AS_TEXT = (date, time, timedelta, Decimal, UUID)


class Query(Generic[T]):
    def __init__(
        self,
        collection: Collection[T],
        where: Sequence[Filter | Callable[[T], bool]],
        order_by: str | None,
        descending: bool,
        limit: int | None,
        after: tuple[str, T] | None,
    ) -> None:
        if limit is not None and limit < 0:
            raise InvalidInput(f"limit must be 0 or more, not {limit}")
        if after is not None and not (isinstance(after, tuple) and len(after) == 2 and isinstance(after[0], str)):
            raise InvalidInput(f"after is the last key and row of a page, as page.popitem() gives: {after!r:.80}")
        self.collection = collection
        self.order_by = order_by
        self.descending = descending
        self.limit = limit
        self.after = after
        self.filters = [condition for condition in where if isinstance(condition, Filter)]
        self._tests = [_test(collection, condition) for condition in where]
        self._read = None if order_by is None else reader(collection, order_by)
        self._passed: dict[str, bool] = {}  # a user's function sees each row once

    def is_satisfied_by(self, rows: Mapping[str, T]) -> bool:
        return len(self.select(rows)) == self.limit

    def select(self, rows: Mapping[str, T]) -> dict[str, T]:
        found = [(key, row) for key, row in rows.items() if self._passes(key, row)]
        ordered = self._in_order([*found, self.after] if self.after else found)
        if self.after:  # sorting is stable, so it lands just past its own row
            ordered = ordered[next(at for at, item in enumerate(ordered) if item is self.after) + 1 :]
        return dict(ordered[: self.limit])

    def _passes(self, key: str, row: T) -> bool:
        if key not in self._passed:
            self._passed[key] = all(test(row) for test in self._tests)
        return self._passed[key]

    def _in_order(self, items: list[tuple[str, T]]) -> list[tuple[str, T]]:
        read = self._read
        if read is None:
            return sorted(items, key=lambda item: item[0], reverse=self.descending)
        by_key = sorted(items, key=lambda item: item[0])
        try:
            valued = (item for item in by_key if read(item[1]) is not None)
            ranked = sorted(valued, key=lambda item: read(item[1]), reverse=self.descending)
        except TypeError as error:
            name = self.collection.name
            raise InvalidInput(f'collection "{name}" cannot be ordered by "{self.order_by}": {error}') from None
        return ranked + [item for item in by_key if read(item[1]) is None]


def _test(collection: Collection[T], condition: Filter | Callable[[T], bool]) -> Callable[[T], bool]:
    if callable(condition):
        return condition
    if not isinstance(condition, Filter):
        raise InvalidInput(f'a condition is a function or a Filter, as in Filter("id", "==", 1): {condition!r:.80}')
    if condition.op not in _OPS:
        raise InvalidInput(f'a filter has no op "{condition.op}". Use one of: {", ".join(_OPS)}.')
    if condition.op == "in" and not isinstance(condition.value, _LISTS):
        raise InvalidInput(f'"{condition.field}" in ... needs a list of values')
    read = reader(collection, condition.field)

    def test(row: T) -> bool:
        found = read(row)
        try:
            return _holds(found, condition.op, condition.value)
        except (TypeError, msgspec.ValidationError):
            raise InvalidInput(
                f'"{condition.field}" is of type {type(found).__name__}, '
                f"so it cannot be tested with {condition.op} {condition.value!r:.80}"
            ) from None

    return test


def _holds(found: Any, op: str, wanted: Any) -> bool:
    if op in ("==", "!="):
        return _equal(found, wanted) == (op == "==")
    if op == "in":
        return any(_equal(found, option) for option in wanted)
    if found is None:
        return False
    if op == "contains":
        return any(_equal(item, wanted) for item in found) if isinstance(found, _LISTS) else wanted in found
    return bool(ORDERINGS[op](found, _like(found, wanted)))


def _equal(found: Any, wanted: Any) -> bool:
    if (_is_record(found) or isinstance(found, _LISTS)) and isinstance(wanted, (dict, list)):
        return bool(json_form(found) == json_form(wanted))
    if isinstance(wanted, str) and not isinstance(found, _WRITTEN_AS_TEXT):  # such as a URL or a path
        return bool((found if isinstance(found, str) else json_form(found)) == plain(wanted))
    return bool(plain(found) == _like(found, wanted))


def _is_record(value: Any) -> bool:
    return isinstance(value, msgspec.Struct) or hasattr(type(value), "model_fields") or is_dataclass(value)


def plain(value: Any) -> Any:
    return value.value if isinstance(value, Enum) else value


def _like(found: Any, wanted: Any) -> Any:
    """A model can only write a date as text, and dates in different zones do not compare as text."""
    if isinstance(found, _WRITTEN_AS_TEXT) and isinstance(wanted, (str, float)):
        return msgspec.convert(wanted, type(found))
    return plain(wanted)


def reader(collection: Collection[T], path: str) -> Callable[[T], Any]:
    """What reads a dotted path from a row. A path that ends early gives None."""
    steps = path.split(".")
    kind: Any = collection.type
    attribute_of(kind, steps[0])  # so that a misspelt field is refused in an empty collection too

    def read(row: Any) -> Any:
        for step in steps:
            if _is_record(row):
                record: Any = type(row)
                row = getattr(row, attribute_of(record, step))
            else:
                row = row.get(step) if isinstance(row, dict) else None
        return None if row is msgspec.UNSET else plain(row)

    return read
