"""Reading what a model wrote as the type that a schema asks for, wherever only one reading fits."""

from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from quiesce.shared.schemas import Schema, always, members, types_of

_NAMES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
_ALL = frozenset([*_NAMES.values(), "null"])
_PYTHON_WORDS = {"true": True, "false": False, "none": None, "null": None}
_EXACT = 2**53  # past it, a float no longer says which whole number was meant
_DEEPEST = 32


class SchemaLenience:
    def read(self, schema: Schema, value: Any) -> Any:
        return value if _is_plainly_right(schema, value) else _read(schema, schema, value, 0)


def _is_plainly_right(schema: Schema, value: Any) -> bool:
    """The usual call, kept quick: each argument is a string, number or boolean of just the type that is named."""
    properties = schema.get("properties")
    if not (isinstance(value, dict) and isinstance(properties, dict)):
        return False
    for key, item in value.items():
        wanted = properties.get(key)
        if isinstance(item, (dict, list)) or not isinstance(wanted, dict) or wanted.get("type") != _name(item):
            return False
    return True


def _read(root: Schema, schema: Any, value: Any, depth: int) -> Any:
    if depth > _DEEPEST or not isinstance(schema, Mapping):
        return value
    if schema.get("type") != _name(value):
        allowed = _allowed(root, schema, ())
        if _name(value) not in allowed:
            value = next((each for each in _readings(value) if _name(each) in allowed), value)
    if isinstance(value, dict):
        properties = members(root, schema)[0]
        others = _one_of(root, schema, "object", "additionalProperties")
        read = {key: _read(root, properties.get(key, others), item, depth + 1) for key, item in value.items()}
        return {key: item for key, item in read.items() if not _means_default(root, properties.get(key), item)}
    if isinstance(value, list):
        first = _one_of(root, schema, "array", "prefixItems") or []
        others = _one_of(root, schema, "array", "items")
        return [_read(root, first[at] if at < len(first) else others, item, depth + 1) for at, item in enumerate(value)]
    return value


def _means_default(root: Schema, schema: Any, value: Any) -> bool:
    """Models write null for an argument that they mean to leave out."""
    has_default = isinstance(schema, Mapping) and "default" in schema
    return value is None and has_default and "null" not in _allowed(root, schema, ())


def _name(value: Any) -> str:
    return _NAMES.get(type(value), "null")


def _readings(value: Any) -> Iterator[Any]:
    """The other values that it may stand for."""
    if type(value) is int:
        yield str(value)
    elif isinstance(value, float) and value.is_integer() and abs(value) < _EXACT:
        yield int(value)
    elif isinstance(value, str) and value.strip().lower() in _PYTHON_WORDS:
        yield _PYTHON_WORDS[value.strip().lower()]
    elif isinstance(value, str):
        try:
            inner = msgspec.json.decode(value)
        except (ValueError, RecursionError):
            return
        yield inner
        yield from _readings(inner)  # it may be quoted twice, or be "4.0"


def _allowed(root: Schema, schema: Any, entered: tuple[int, ...]) -> frozenset[str]:
    """The JSON types that a schema leaves open."""
    if not isinstance(schema, Mapping) or id(schema) in entered:
        return _ALL
    entered = (*entered, id(schema))
    allowed = _ALL
    if "type" in schema:
        named = set(types_of(schema))
        allowed &= named | ({"integer"} if "number" in named else set())
    choices = [schema["const"]] if "const" in schema else schema.get("enum")
    if choices:
        allowed &= {_name(choice) for choice in choices}
    for part in always(root, schema):
        allowed &= _allowed(root, part, entered)
    branches = _branches(schema)
    if branches:
        allowed &= {name for branch in branches for name in _allowed(root, branch, entered)}
    return allowed


def _one_of(root: Schema, schema: Any, kind: str, keyword: str, entered: tuple[int, ...] = ()) -> Any:
    """A keyword's value for an object or an array, unless the schema has several shapes of that kind."""
    if not isinstance(schema, Mapping) or id(schema) in entered or "patternProperties" in schema:
        return None
    if keyword in schema:
        return schema[keyword]
    branches = [branch for branch in _branches(schema) if kind in _allowed(root, branch, ())]
    parts = [*always(root, schema), *(branches if len(branches) == 1 else ())]
    return next(filter(None, (_one_of(root, part, kind, keyword, (*entered, id(schema))) for part in parts)), None)


def _branches(schema: Schema) -> list[Any]:
    return [*schema.get("anyOf", ()), *schema.get("oneOf", ())]
