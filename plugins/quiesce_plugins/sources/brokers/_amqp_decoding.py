"""Reading the properties that RabbitMQ passes on and its client cannot decode.

The client ends its connection at a timestamp in microseconds, or an id that is not UTF-8. The message then comes first
on the next connection too, and blocks its queue for good. The client has no setting for this, so three of its decoders
are wrapped, for the whole process. Each differs only where it would have raised.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from pamqp import decode

UNREADABLE_HEADERS = "Quiesce-Unreadable-Headers"  # stands in their place

_Decoder = Callable[[bytes], tuple[int, Any]]  # gives the number of bytes that it took, and their value


def _no_timestamp(data: bytes) -> tuple[int, None]:
    return 8, None


def _escaped_text(data: bytes) -> tuple[int, str]:
    end = 1 + data[0]
    return end, data[1:end].decode(errors="surrogateescape")


def _marked_table(data: bytes) -> tuple[int, dict[str, str]]:
    end = 4 + int.from_bytes(data[:4])
    return end, {UNREADABLE_HEADERS: data[4:end].decode(errors="backslashreplace")}


def _either(strict: _Decoder, lenient: _Decoder, data: bytes) -> tuple[int, Any]:
    try:
        return strict(data)
    except (ValueError, ArithmeticError, OSError, RecursionError):
        return lenient(data)


def decode_leniently() -> None:
    decode.METHODS["timestamp"] = partial(_either, decode.timestamp, _no_timestamp)
    decode.METHODS["shortstr"] = partial(_either, decode.short_str, _escaped_text)
    decode.METHODS["table"] = partial(_either, decode.field_table, _marked_table)
