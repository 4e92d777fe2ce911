"""Values as text that sorts as they do, for the keys of an index.

A code starts with a letter for its kind. One that ends in `INEXACT` stands for several values, which lie just past the
code without it. An index only narrows what is read: the rows themselves are then tested and ordered.
"""

import hashlib
import math
import re
import struct
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

import msgspec

from ._codec import json_form

NONE = "z"  # it is last in every order
OTHER = "y" + (INEXACT := "z")
_TEXT_BYTES, _KEY_LENGTH = 40, 140  # so that they fit in one of the ledger's keys, beside a scope and a name
_MICROSECOND = timedelta(microseconds=1)
_WRITTEN_AS_TEXT = (datetime, date, time, timedelta, Decimal, UUID)


def code_of(value: Any) -> str:
    if value is None:
        return NONE
    if isinstance(value, str):
        data = value.encode(errors="surrogatepass")
        return "s" + data[:_TEXT_BYTES].hex() + (INEXACT if len(data) > _TEXT_BYTES else "")
    if isinstance(value, (int, float, Decimal)):
        return "n" + _number(value)
    if isinstance(value, datetime):
        return "t" + _number((value - datetime(1970, 1, 1, tzinfo=value.tzinfo and UTC)) // _MICROSECOND)
    if isinstance(value, date):
        return "d" + _number(value.toordinal())
    if isinstance(value, time):
        return "c" + code_of(datetime.combine(date(1970, 1, 1), value))[1:]
    if isinstance(value, timedelta):
        return "l" + _number(value // _MICROSECOND)
    if isinstance(value, UUID):
        return "u" + value.hex
    plain = json_form(value)
    return code_of(plain) if isinstance(plain, str) else OTHER  # a URL or a path is found by its text


def keeps_order(value: Any) -> bool:
    """False for bytes, paths, addresses and the like. They are found by their text, which sorts in another way."""
    return isinstance(value, str) or not code_of(value).startswith("s")


def readings(wanted: Any) -> list[str]:
    """The code of each value that a filter's may stand for, since a model can only write a date as text."""
    codes = {code_of(wanted)}
    for kind in _WRITTEN_AS_TEXT if isinstance(wanted, (str, float)) else ():
        with suppress(msgspec.ValidationError):
            codes.add(code_of(msgspec.convert(wanted, kind)))
    return sorted(codes)


def is_exact(code: str) -> bool:
    return code == NONE or not code.endswith(INEXACT)


def key_code(key: str) -> str:
    """A row's key as one part of a ledger's key. The order is the same, but among long keys that start alike."""
    escaped = _escaped(key)
    if len(escaped) > _KEY_LENGTH:
        return escaped[:_KEY_LENGTH] + hashlib.sha256(key.encode()).hexdigest()[:20]
    return escaped


def is_cut(key: str) -> bool:
    return len(_escaped(key)) > _KEY_LENGTH


def key_bound(key: str, *, reverse: bool) -> str:
    """Where to read on from, so as to miss no key that follows this one."""
    start = _escaped(key)[:_KEY_LENGTH]
    if reverse and is_cut(key):
        return start + "g"  # past every digest
    return start


def _escaped(key: str) -> str:
    return re.sub("[\0-/]", lambda found: "." + chr(ord(found[0]) + 64), re.sub("[~\x7f]", _after_tilde, key)) or "."


def _after_tilde(found: re.Match[str]) -> str:
    return "~0" if found[0] == "~" else "~1"


def _number(value: int | float | Decimal) -> str:
    try:
        near = float(value) + 0.0  # and so not -0.0
    except (OverflowError, ValueError):
        near = math.inf if isinstance(value, int) and value > 0 else -math.inf
    if not math.isnan(near) and near > value:
        near = math.nextafter(near, -math.inf)
    (bits,) = struct.unpack(">Q", struct.pack(">d", near))
    ordered = bits ^ ((1 << 64) - 1) if bits >> 63 else bits | 1 << 63
    return f"{ordered:016x}" + ("" if near == value else INEXACT)
