"""Code changes while turns wait. This tells a call that is only spelt another way from one that differs, and how."""

import dataclasses
from collections import deque
from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any

import msgspec

from .._values import _json
from .._values._records import Entry

_MOST_DEFAULTS = 10  # each doubles the spellings


def identities(given: Any, plain: Any) -> list[bytes]:
    """What a call is known by, from its arguments as they were given and as JSON.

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


def spellings(args: Mapping[str, Any], schema: Mapping[str, Any]) -> Iterator[bytes]:
    """The same arguments, with each default either written out or left out."""
    described = schema.get("properties", {}).items()
    defaults = {name: each["default"] for name, each in described if isinstance(each, dict) and "default" in each}
    free = [name for name, value in defaults.items() if _json.dumps(args.get(name, value)) == _json.dumps(value)]
    free = sorted(free, key=lambda name: name not in args)[:_MOST_DEFAULTS]
    fixed = {name: value for name, value in args.items() if name not in free}
    for written in product((False, True), repeat=len(free)):
        yield _json.canonical(fixed | {name: defaults[name] for name, on in zip(free, written, strict=True) if on})


def sketch(value: Any) -> Any:
    """What a journal keeps of an effect's arguments. Text may be long or secret, so it is kept as a digest."""
    if isinstance(value, dict):
        return {name: sketch(each) for name, each in value.items()}
    return _json.digest(_json.canonical(value))[:8] if isinstance(value, (str, list)) else value


def explain(missing: list[Entry], instead: Entry | None, args: Any) -> str:
    """Why a run diverges that has not repeated the `missing` effects, and now ends or starts another `instead`."""
    if instead is None:
        return f"this run of the turn did not repeat its earlier call to {_named(missing[0])}"
    same = [entry for entry in missing if (entry.name, entry.path) == (instead.name, instead.path)]
    if not same:
        given = f" with {short(args)}" if args else ""
        new = f'this run of the turn makes a new call to "{instead.name}"{given}'
        return f"{_at(instead)}{new}, where it used to call {_named(missing[0])}. Put a new step behind turn.version()"
    changes = [list(_changes(entry.sketch, args, "")) for entry in same if entry.sketch is not None]
    how = "; ".join(min(changes, key=len, default=[])[:5]) or f"they are now {short(args)}"
    departs = f'this run of the turn departs from its earlier call to "{instead.name}" in the arguments'
    return f"{_at(instead)}{departs}: {how}"


def _at(entry: Entry) -> str:
    return f"{entry.line}: " if entry.line else ""


def _named(entry: Entry) -> str:
    return f'"{entry.name}" (at {entry.line})' if entry.line else f'"{entry.name}"'


def _changes(before: Any, now: Any, path: str) -> Iterator[str]:
    if isinstance(before, dict) and isinstance(now, dict):
        for name in {**before, **now}:
            inner = f"{path}.{name}".lstrip(".")
            if name not in before:
                yield f"{inner} is new, and is {short(now[name])}"
            elif name not in now:
                yield f"{inner} is gone"
            else:
                yield from _changes(before[name], now[name], inner)
    elif _json.dumps(before) != _json.dumps(sketch(now)):
        was = "has changed" if isinstance(before, (str, dict)) else f"was {short(before)}"
        yield f"{path or 'the data'} {was}, and is now {short(now)}"


def short(value: Any) -> str:
    text = _json.dumps(value).decode()
    return text if len(text) <= 200 else f"{text[:200]}..."
