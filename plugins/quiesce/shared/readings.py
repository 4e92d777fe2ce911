"""A call's arguments as a rule sees them: the values that the tool will get, in the types that CEL has."""

import dataclasses
import math
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from enum import Enum
from numbers import Real
from typing import Any

import msgspec

from quiesce import InvalidInput, Tool
from quiesce.shared.offers import as_foreseen
from quiesce.shared.schemas import parts, types_of

__all__ = ["Readings", "far_reader", "readings"]

Readings = list[dict[str, Any]]


def far_reader(tool: Tool) -> Callable[[dict[str, Any]], Awaitable[Readings]] | None:
    """What gets `readings` from the process that has the tool's own types, if that can be asked."""
    return getattr(tool.run, "far_reader", None)


def readings(tool: Tool, args: dict[str, Any]) -> Readings:
    """So "5" is a number if the tool takes it as one. Where only a schema says that it may, there are two readings.

    There is none if the tool would refuse the arguments, or if only another process can tell what they stand for.
    """
    try:
        return _readings(tool, args)
    except InvalidInput:
        return []


def _readings(tool: Tool, args: dict[str, Any]) -> Readings:
    validated = tool.validate(args)
    if validated is args:  # it runs elsewhere, and builds its values there
        foreseen = as_foreseen(tool, args)
        return [foreseen, _with_numbers(tool.input_schema, [tool.input_schema], foreseen)]
    plain = _plain(validated)
    return [dict(_as_sent(plain, args)) if isinstance(plain, dict) else args]


def _with_numbers(root: Mapping[str, Any], schemas: list[Any], value: Any) -> Any:
    """With a number for each numeral that stands where the schema allows a number or a decimal."""
    shapes = {id(part): part for schema in schemas for part in parts(root, schema)}.values()
    if isinstance(value, dict):
        return {key: _with_numbers(root, [_member(each, key) for each in shapes], item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_numbers(root, [each.get("items") for each in shapes], item) for item in value]
    if isinstance(value, str) and any(map(_is_numeric, shapes)):
        with suppress(InvalidOperation):
            return _number(Decimal(value))
    return value


def _member(schema: Mapping[str, Any], key: str) -> Any:
    return schema.get("properties", {}).get(key, schema.get("additionalProperties"))


def _is_numeric(schema: Mapping[str, Any]) -> bool:
    kinds = types_of(schema)
    return "number" in kinds or "integer" in kinds or schema.get("format") == "decimal"


def _as_sent(validated: Any, sent: Any) -> Any:
    """With just the keys that were sent, since a rule may ask `has(args.limit)`, which a default must not satisfy."""
    if isinstance(validated, dict) and isinstance(sent, dict):
        return {key: _as_sent(validated.get(key, item), item) for key, item in sent.items()}
    if isinstance(validated, list) and isinstance(sent, list) and len(validated) == len(sent):
        return list(map(_as_sent, validated, sent))
    return validated


def _plain(value: Any) -> Any:
    if isinstance(value, Enum):
        return _plain(value.value)
    if value is None or isinstance(value, (str, int)):
        return value
    if isinstance(value, (Decimal, Real)):
        return _number(value)
    if isinstance(value, (list, tuple, set, frozenset, deque)):
        return [_plain(item) for item in value]
    if isinstance(value, Mapping):
        return {str(_plain(key)): _plain(item) for key, item in value.items() if item is not msgspec.UNSET}
    if hasattr(value, "get_secret_value"):
        return _plain(value.get_secret_value())
    fields = _fields(value)
    if fields is not None:
        return _plain(fields)
    return msgspec.to_builtins(value, enc_hook=str)


def _number(value: Any) -> float:
    if value.is_nan() if isinstance(value, Decimal) else math.isnan(value):  # it is neither above a limit nor below
        raise InvalidInput("an argument is not a number")
    number = float(value)
    if number.is_integer() and number != value:  # rounding must not bring 100.000000000000001 within a limit of 100
        return math.nextafter(number, math.inf if value > number else -math.inf)
    return number


def _fields(value: Any) -> Any:
    """A record's fields, by the names that a caller may write."""
    if isinstance(value, msgspec.Struct):
        return {field.encode_name: getattr(value, field.name) for field in msgspec.structs.fields(value)}
    declared = getattr(type(value), "model_fields", None)
    if declared:
        if getattr(value, "__pydantic_root_model__", False):
            return value.root
        aliases = {name: field.validation_alias for name, field in declared.items()}
        return dict(value) | {alias: getattr(value, name) for name, alias in aliases.items() if isinstance(alias, str)}
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None
