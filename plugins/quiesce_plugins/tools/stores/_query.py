"""Filtering and ordering rows."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import is_dataclass
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from typing import Any, TypeVar
from uuid import UUID

import msgspec

from quiesce import InvalidInput
from quiesce.contracts.stores import Collection, Filter

from ._codec import json_form

T = TypeVar("T")

_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_OPS = ["==", "!=", *_ORDERINGS, "in", "contains"]
_LISTS = (list, tuple, set, frozenset)
_WRITTEN_AS_TEXT = (date, time, timedelta, Decimal, UUID)


def select(
    collection: Collection[T],
    rows: Mapping[str, T],
    where: Sequence[Filter | Callable[[T], bool]],
    order_by: str | None,
    descending: bool,
) -> list[tuple[str, T]]:
    tests = [_test(collection, condition) for condition in where]
    found = [(key, row) for key, row in rows.items() if all(test(row) for test in tests)]
    if order_by is None:
        return found[::-1] if descending else found
    read = _reader(collection, order_by)
    try:
        ranked = sorted(
            (item for item in found if read(item[1]) is not None), key=lambda item: read(item[1]), reverse=descending
        )
    except TypeError as error:
        raise InvalidInput(f'collection "{collection.name}" cannot be ordered by "{order_by}": {error}') from None
    return ranked + [item for item in found if read(item[1]) is None]


def _test(collection: Collection[T], condition: Filter | Callable[[T], bool]) -> Callable[[T], bool]:
    if callable(condition):
        return condition
    if not isinstance(condition, Filter):
        raise InvalidInput(f'a condition is a function or a Filter, as in Filter("id", "==", 1): {condition!r:.80}')
    if condition.op not in _OPS:
        raise InvalidInput(f'a filter has no op "{condition.op}". Use one of: {", ".join(_OPS)}.')
    if condition.op == "in" and not isinstance(condition.value, _LISTS):
        raise InvalidInput(f'"{condition.field}" in ... needs a list of values')
    read = _reader(collection, condition.field)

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
    return bool(_ORDERINGS[op](found, _like(found, wanted)))


def _equal(found: Any, wanted: Any) -> bool:
    if (_is_record(found) or isinstance(found, _LISTS)) and isinstance(wanted, (dict, list)):
        return bool(json_form(found) == json_form(wanted))
    if isinstance(wanted, str) and not isinstance(found, _WRITTEN_AS_TEXT):  # such as a URL or a path
        return bool((found if isinstance(found, str) else json_form(found)) == _plain(wanted))
    return bool(_plain(found) == _like(found, wanted))


def _is_record(value: Any) -> bool:
    return isinstance(value, msgspec.Struct) or hasattr(type(value), "model_fields") or is_dataclass(value)


def _plain(value: Any) -> Any:
    return value.value if isinstance(value, Enum) else value


def _like(found: Any, wanted: Any) -> Any:
    """A model can only write a date as text, and dates in different zones do not compare as text."""
    if isinstance(found, _WRITTEN_AS_TEXT) and isinstance(wanted, (str, float)):
        return msgspec.convert(wanted, type(found))
    return _plain(wanted)


def _reader(collection: Collection[T], path: str) -> Callable[[T], Any]:
    """What reads a dotted path from a row. A path that ends early gives None."""
    steps = path.split(".")
    kind: Any = collection.type
    _attribute(kind, steps[0])  # so that a misspelt field is refused in an empty collection too

    def read(row: Any) -> Any:
        for step in steps:
            if _is_record(row):
                record: Any = type(row)
                row = getattr(row, _attribute(record, step))
            else:
                row = row.get(step) if isinstance(row, dict) else None
        return None if row is msgspec.UNSET else _plain(row)

    return read


@functools.lru_cache(maxsize=1024)
def _attribute(kind: Any, name: str) -> str:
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
