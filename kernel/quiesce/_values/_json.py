"""Values cross every boundary of the kernel as JSON, within fixed limits."""

import hashlib
import re
import sys
from collections.abc import Callable
from typing import Any

import msgspec

from ._errors import InvalidInput
from ._round_trip import (
    MASK,
    as_input,
    check_no_mask,
    check_whole,
    has_one_way_aliases,
    is_pydantic_dataclass,
    to_readable,
)
from ._types import adapter, from_plain, is_foreign, to_plain, validated

MAX_BYTES = 8 << 20
MAX_NESTING = 64
MAX_NAME = 512

_CONTROL = re.compile(r"[\x00-\x1f\x7f\ud800-\udfff]")
_SHALLOW = 2 * MAX_NESTING  # bytes, which are too few to nest too deep
LARGE = 2000  # bytes, from which it pays to look at a value before its JSON is searched
_FEW = 32
_SCALARS = frozenset((str, int, float, bool))
_NO_DATACLASSES = (str, dict, msgspec.Struct)
_TOO_DEEP = f"is nested more than {MAX_NESTING} levels deep"


dumps = msgspec.json.Encoder(enc_hook=to_plain).encode
canonical = msgspec.json.Encoder(enc_hook=to_plain, order="sorted").encode
_dumps_readably = msgspec.json.Encoder(enc_hook=to_readable).encode
_loads = msgspec.json.Decoder().decode


def encode(value: Any, what: str = "the value") -> bytes:
    """Turn a value into JSON, or refuse it if it would not come back the same, or is past the limits."""
    return write_and_read(value, what)[0]


def copy(value: Any, what: str) -> Any:
    """A value as it would be read back, refused as by `encode`."""
    return write_and_read(value, what)[1]


def write_and_read(value: Any, what: str, as_view: bool = False) -> tuple[bytes, Any]:
    """Both `encode` and `copy`. A turn comes here dozens of times, so each rare check stands behind a cheap test.

    `as_view` is for a tool's result, which shows what its type chooses to: no secret, and no excluded field.
    """
    may_hold_dataclass = "pydantic.dataclasses" in sys.modules and not as_view
    try:
        if as_view:
            data = dumps(value)
        elif may_hold_dataclass and not isinstance(value, _NO_DATACLASSES) and is_pydantic_dataclass(value):
            # msgspec would take it for a plain one
            data = _dumps_readably(to_readable(value))
        else:
            data = _dumps_readably(value)
    except RecursionError:
        raise InvalidInput(f"{what} {_TOO_DEEP}") from None
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidInput(f"{what} cannot be stored as JSON: {error}") from None
    size = len(data)
    if size > MAX_BYTES:
        raise InvalidInput(f"{what} takes {size:,} bytes; the limit is {MAX_BYTES >> 20} MiB")
    if type(value) is str:
        return data, value
    try:  # a huge number, or a malformed `Raw`, is written without complaint
        read_back = _loads(data)
    except RecursionError:
        raise InvalidInput(f"{what} {_TOO_DEEP}") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InvalidInput(f"{what} cannot be stored, since it could not be read back: {error}") from None
    if size > LARGE and is_flat(read_back) and (is_flat(value) or not may_hold_dataclass):
        return data, read_back
    if size > _SHALLOW and data.count(b"[") + data.count(b"{") > MAX_NESTING and is_too_deep(read_back):
        raise InvalidInput(f"{what} {_TOO_DEEP}")
    has_null = data.find(b"null") >= 0  # `in` is slower: it first tries the needle as a number
    if has_null or may_hold_dataclass:
        try:
            check_whole(value, read_back, has_null=has_null, may_hold_dataclass=may_hold_dataclass)
        except ValueError as error:
            raise InvalidInput(f"{what} cannot be stored as JSON: {error}") from None
    return data, read_back


def is_flat(value: Any) -> bool:
    """Whether it is a scalar or an object of a few, with no null. A large one is then mostly text."""
    if type(value) is dict:
        return len(value) <= _FEW and _SCALARS.issuperset(map(type, value.values()))
    return type(value) in _SCALARS


def is_too_deep(value: Any, levels: int = MAX_NESTING) -> bool:
    """Whether its lists and objects nest more than so many levels."""
    level = [value] if isinstance(value, (dict, list)) else []
    for _ in range(levels):
        children = (child for item in level for child in (item.values() if isinstance(item, dict) else item))
        level = [child for child in children if isinstance(child, (dict, list))]
        if not level:
            return False
    return True


def decode(data: bytes | str | msgspec.Raw, kind: Any = Any, what: str = "the value") -> Any:
    try:
        if kind is Any:
            return _loads(data)
        pydantic = adapter(kind)
        if pydantic:
            return _decode_foreign(data, kind, pydantic.validate_json)
        return msgspec.json.decode(data, type=kind, dec_hook=_build_foreign)
    except RecursionError:
        raise InvalidInput(f"{what} {_TOO_DEEP}") from None
    except (msgspec.ValidationError, InvalidInput) as error:
        raise InvalidInput(f"{what} does not fit its type: {error}") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InvalidInput(f"{what} is not valid JSON: {error}") from None


def _decode_foreign(data: bytes | str | msgspec.Raw, kind: Any, validate: Callable[[Any], Any]) -> Any:
    """A tool's result, or what an earlier release stored, may have other aliases than the type reads, or asterisks."""
    text = data.encode() if isinstance(data, str) else bytes(data)
    if has_one_way_aliases(kind):
        text = dumps(as_input(kind, msgspec.json.decode(text)))
    value = validated(validate, text)
    if MASK in text:
        check_no_mask(value)
    return value


def _build_foreign(kind: Any, value: Any) -> Any:
    if is_foreign(kind):
        return _decode_foreign(dumps(value), kind, adapter(kind).validate_json)
    return from_plain(kind, value)


def copy_object(value: Any, what: str) -> dict[str, Any]:
    """A JSON object, as it would be read back."""
    data, read_back = write_and_read(value, what)
    copied: dict[str, Any] = read_back if type(value) is dict else decode(data, dict[str, Any], what)
    return copied


def convert(value: Any, kind: Any) -> Any:
    """Check plain data against a type (a struct, dataclass, TypedDict, Pydantic model...) and build it."""
    pydantic = adapter(kind)
    if pydantic:
        return validated(pydantic.validate_json, encode(value))
    try:
        return msgspec.convert(value, kind, dec_hook=from_plain, str_keys=True)
    except msgspec.ValidationError as error:
        raise InvalidInput(str(error)) from None


def digest(data: bytes | None) -> str:
    return "" if data is None else hashlib.blake2b(data, digest_size=10).hexdigest()


def check_name(name: str, what: str) -> str:
    """Refuse a key, id, scope or session name that no ledger could store."""
    if not (isinstance(name, str) and 0 < len(name) <= MAX_NAME and (name.isprintable() or not _CONTROL.search(name))):
        raise InvalidInput(f"{what} must be text of 1 to {MAX_NAME} characters, none a control code: {name!r:.80}")
    return name
