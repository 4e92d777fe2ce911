"""A row's JSON. A Pydantic row is stored by its fields' own names, which hold whatever aliases it has or gains."""

import functools
from typing import Any

import msgspec

from quiesce import convert


def encode(value: Any, kind: Any) -> bytes:
    if not _is_pydantic(kind):
        return msgspec.json.encode(value, enc_hook=_plain)
    data: bytes = _adapter(kind).dump_json(value, by_alias=False, round_trip=True, warnings=False)
    return data


def decode(data: bytes | msgspec.Raw, kind: Any) -> Any:
    """Raises `ValueError` if it does not fit."""
    if _is_pydantic(kind):
        return _adapter(kind).validate_json(bytes(data), by_alias=False, by_name=True)
    if issubclass(kind, msgspec.Struct):
        return msgspec.json.decode(data, type=kind, dec_hook=_build)
    return convert(msgspec.json.decode(data), kind)


def json_form(value: Any) -> Any:
    return msgspec.json.decode(msgspec.json.encode(value, enc_hook=_plain))


def _is_pydantic(kind: Any) -> bool:
    return hasattr(kind, "__pydantic_validator__")


@functools.lru_cache(256)
def _adapter(kind: Any) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(kind)


def _plain(value: Any) -> Any:
    from pydantic_core import to_jsonable_python

    return to_jsonable_python(value, by_alias=True, round_trip=True)


def _build(kind: Any, value: Any) -> Any:
    return convert(value, kind)
