"""What Pydantic will make of an argument, foreseen in a process that has only the tool's schema."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from quiesce.shared.schemas import Schema, parts, types_of

__all__ = ["Unforeseen", "coerced", "is_foreseeable"]

_TRUTHS = {
    **dict.fromkeys(("1", "on", "t", "true", "y", "yes"), True),
    **dict.fromkeys(("0", "off", "f", "false", "n", "no"), False),
}
_INTEGER = re.compile(r"([+-]?[0-9_]+)(\.0*)?")
_KINDS = {bool: "boolean", int: "integer", float: "number", str: "string"}

# The parts of Pydantic's own schemas that take nothing but what their JSON Schema says, and what `coerced` mends.
_FORESEEABLE = {
    "any", "bool", "default", "definition-ref", "definitions", "dict", "float", "int", "list", "model", "model-field",
    "model-fields", "none", "nullable", "str", "typed-dict", "typed-dict-field",
}  # fmt: skip
_HARMLESS_CONFIG = {"title", "extra_fields_behavior"}
_INNER = ("schema", "items_schema", "keys_schema", "values_schema", "extras_schema")


class Unforeseen(Exception):
    """Only the tool's own type can say what becomes of the value."""


def is_foreseeable(kind: Any) -> bool:
    """Not if it has a validator, an alias or a setting of its own, or a type that Pydantic reads in further ways."""
    from pydantic import TypeAdapter

    return all(map(_is_plain, _nodes(TypeAdapter(kind).core_schema)))


def _nodes(node: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    yield node
    fields = node.get("fields")
    inner = [*(node[key] for key in _INNER if key in node), *node.get("definitions", ())]
    for each in [*inner, *(fields.values() if isinstance(fields, dict) else ())]:
        yield from _nodes(each)


def _is_plain(node: Mapping[str, Any]) -> bool:
    if any(node.get(key) for key in ("validation_alias", "custom_init", "strip_whitespace", "coerce_numbers_to_str")):
        return False
    if node["type"] == "literal":
        return all(type(each) is str for each in node["expected"])
    return node["type"] in _FORESEEABLE and "on_error" not in node and {*node.get("config", ())} <= _HARMLESS_CONFIG


def coerced(root: Schema, schemas: list[Any], value: Any) -> Any:
    """With a number or a truth value wherever one is wanted, and Pydantic takes what is there for one."""
    shapes = [part for schema in schemas for part in parts(root, schema)]
    if isinstance(value, dict):
        return {key: coerced(root, [_member(each, key) for each in shapes], item) for key, item in value.items()}
    if isinstance(value, list):
        return [coerced(root, [_item(each, at) for each in shapes], item) for at, item in enumerate(value)]
    kinds = {kind for shape in shapes for kind in types_of(shape)}
    if type(value) not in _KINDS or _KINDS[type(value)] in kinds:
        return value
    is_numeric = not kinds.isdisjoint(("integer", "number"))
    if is_numeric and "boolean" in kinds and isinstance(value, str):
        raise Unforeseen
    if is_numeric:
        return _number(value, may_be_float="number" in kinds)
    if "boolean" in kinds:
        return _TRUTHS.get(value.lower() if isinstance(value, str) else {0: "0", 1: "1"}.get(value, ""), value)
    return value


def _member(schema: Schema, key: str) -> Any:
    return schema.get("properties", {}).get(key, schema.get("additionalProperties"))


def _item(schema: Schema, at: int) -> Any:
    return [*schema.get("prefixItems", ())[at:], schema.get("items")][0]


def _number(value: Any, *, may_be_float: bool) -> Any:
    if isinstance(value, bool):
        return int(value)
    if not isinstance(value, str):
        return value
    with suppress(ValueError):
        whole = _INTEGER.fullmatch(value.strip())
        if whole:
            return int(whole[1])
        if may_be_float and math.isfinite(float(value)):
            return float(value)
    if re.search(r"[0-9]|inf|nan", value, re.IGNORECASE):  # Pydantic has a few spellings of its own
        raise Unforeseen
    return value
