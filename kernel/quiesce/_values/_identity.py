"""What a call is known by: its arguments, in a form that is the same in every process."""

import dataclasses
from collections import deque
from collections.abc import Mapping
from typing import Any

import msgspec

from . import _json


def identities(given: Any, plain: Any) -> list[bytes]:
    """From the arguments as they were given and as JSON.

    A set is written in an order that differs from one process to the next, so it is sorted. A journal of format 1 has
    it as it was written, which is the second identity.
    """
    as_written = _json.canonical(plain)
    if _is_plain(given, plain):
        return [as_written]
    return [_json.canonical(with_sets_sorted(given, plain)), as_written]


def _is_plain(given: Any, plain: Any) -> bool:
    try:
        return bool(given == plain)
    except (TypeError, ValueError):  # an array has no one answer
        return False


def with_sets_sorted(given: Any, plain: Any) -> Any:
    if not isinstance(plain, (list, dict)):
        return plain
    parts = _parts_of(given)
    if isinstance(plain, dict):
        if not isinstance(parts, Mapping):
            return plain
        if len(parts) == len(plain) and parts.keys() != plain.keys():  # JSON has turned its keys into text
            parts = dict(zip(plain, parts.values(), strict=True))
        return {name: with_sets_sorted(parts.get(name), each) for name, each in plain.items()}
    if isinstance(parts, dict):  # a struct that is written as an array
        parts = [*parts.values()]
    if not isinstance(parts, (list, tuple, set, frozenset, deque)) or len(parts) != len(plain):
        return plain
    items = [with_sets_sorted(*pair) for pair in zip(parts, plain, strict=True)]
    return sorted(items, key=_json.canonical) if isinstance(parts, (set, frozenset)) else items


def _parts_of(value: Any) -> Any:
    """One level of a typed value, under the names that JSON gives its fields."""
    if isinstance(value, msgspec.Struct):
        return dict(zip(value.__struct_encode_fields__, msgspec.structs.astuple(value), strict=True))
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if getattr(value, "__pydantic_root_model__", False):
        return value.root
    fields = getattr(type(value), "model_fields", None)
    if fields is None:
        return value
    parts = {name: getattr(value, name) for name in fields}
    for name, field in fields.items():
        for alias in (field.serialization_alias, field.validation_alias):
            if isinstance(alias, str):
                parts[alias] = parts[name]
    return parts
